"""From messages to a prompt, and from the model's text to reasoning, an answer and tool calls."""
