"""The kernels for linear layers that only Hopper runs."""
