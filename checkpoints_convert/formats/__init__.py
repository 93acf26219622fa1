"""The ways in which weights are stored, each with its reader and any writer."""
