"""The parts of a block through which tokens see each other."""
