"""What all kernels for Hopper share."""
