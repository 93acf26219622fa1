"""Linear layers on Hopper: the layouts of their weights, and the kernels that read them."""
