"""What the bytes mean. docs/format.md describes it."""
