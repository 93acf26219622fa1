"""The parts of a block that take each token by itself."""
