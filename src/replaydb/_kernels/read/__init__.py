"""Drawing ids, and copying rows out."""
