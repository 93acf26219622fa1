"""A `transformers` tokenizer from any checkpoint's files."""
