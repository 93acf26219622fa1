"""Attention over a paged cache, and over a whole prompt."""
