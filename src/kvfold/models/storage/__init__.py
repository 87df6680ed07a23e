"""Weights that are still in their files: mapping them, reading their rows, and noticing when they change."""
