"""Turns requests into tokens: a scheduler of plain lists and integers feeds a runner that owns the device state."""
