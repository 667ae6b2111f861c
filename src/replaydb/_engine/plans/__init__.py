"""Which steps of which fields a read wants, and the reading of them. A plan is plain data."""
