"""What the operations take: packed matrices, stacks of them, and activations that are yet to be summed."""
