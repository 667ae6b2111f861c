"""Which rows to draw."""
