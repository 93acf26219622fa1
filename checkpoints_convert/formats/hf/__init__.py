"""Folders in the Hugging Face layout: `config.json` and safetensors, with one module for each quantized format."""
