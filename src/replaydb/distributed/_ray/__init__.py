"""One buffer over several Ray actors."""
