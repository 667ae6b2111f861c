"""What the recorders of environments are made of."""
