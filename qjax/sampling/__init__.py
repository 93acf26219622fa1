"""Choosing tokens: the options, the one sampler, and the grammars that mask it."""
