"""Checkpoints in a directory: writing, keeping, loading and salvaging them."""
