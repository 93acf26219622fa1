"""The matmul of each token with the experts chosen for it."""
