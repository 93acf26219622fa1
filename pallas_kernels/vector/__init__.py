"""The matmul for a single token, which also does the small steps on either side of it."""
