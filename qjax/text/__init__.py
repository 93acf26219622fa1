"""From messages and text to prompts, and from tokens to text, reasoning and tool calls."""
