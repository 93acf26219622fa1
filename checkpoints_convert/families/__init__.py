"""What sets each family of models apart."""
