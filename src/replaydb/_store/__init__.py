"""Bytes and ids: how rows are laid out, and how they reach the disk and come back."""
