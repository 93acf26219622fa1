"""The files of llm-compressor and SparseML."""
