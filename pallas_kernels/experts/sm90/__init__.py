"""The grouped matmul on Hopper."""
