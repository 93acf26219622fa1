"""Activations times packed weights."""
