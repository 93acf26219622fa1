"""What families are made from: Llama as each format spells it, and ways to differ from it."""
