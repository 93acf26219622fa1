"""Activations times packed or float weights."""
