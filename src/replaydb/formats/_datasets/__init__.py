"""Published dataset formats."""
