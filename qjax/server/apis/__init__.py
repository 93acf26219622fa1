"""Each API translates a body into `Parameters`, and writes a `Generation` down in its own shape."""
