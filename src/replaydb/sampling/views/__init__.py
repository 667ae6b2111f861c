"""What to build around each drawn row."""
