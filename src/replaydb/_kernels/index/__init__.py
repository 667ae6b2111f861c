"""What is derived from the rows when a draw first needs it. None of it is saved."""
