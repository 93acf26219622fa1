"""GPTQ, AWQ and auto-round, which share their layouts."""
