"""fp8 times fp8, each with a scale for every block."""
