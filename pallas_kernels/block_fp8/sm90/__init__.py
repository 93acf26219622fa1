"""Products of 8-bit codes on Hopper, and the rounding that feeds them."""
