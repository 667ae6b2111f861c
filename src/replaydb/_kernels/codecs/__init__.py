"""Compressing and restoring one frame."""
