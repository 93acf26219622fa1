"""Finding files, and taking tensors and settings out of them, with no idea of what they mean."""
