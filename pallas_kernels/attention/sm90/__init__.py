"""Paged attention on Hopper."""
