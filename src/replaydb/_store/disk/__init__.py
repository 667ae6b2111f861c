"""A store's folder: its names, its lock, and every operation on its files."""
