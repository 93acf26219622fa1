"""The server behind `qjax serve`, which speaks OpenAI's APIs and Anthropic's. It needs the `serve` extra."""
