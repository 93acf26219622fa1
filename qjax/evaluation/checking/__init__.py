"""Whether a checkpoint was read rightly, by comparing it with another implementation."""
