"""Scoring texts, and comparing one model with another."""
