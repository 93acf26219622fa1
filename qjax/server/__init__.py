"""The OpenAI-compatible server behind `qjax serve`. It needs the `serve` extra."""
