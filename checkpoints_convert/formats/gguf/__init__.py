"""The GGUF files of llama.cpp."""
