"""Layers that keep a state of one size, however long the sequence: the gated delta rule."""
