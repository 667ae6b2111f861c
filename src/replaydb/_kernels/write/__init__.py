"""Adding and updating rows."""
