"""Writing a model as a Hugging Face folder, for other programs."""
