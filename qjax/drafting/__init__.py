"""Drafters, which guess the next few tokens for the model to check in one step."""
