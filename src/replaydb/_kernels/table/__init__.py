"""The live rows: partitions, their streams and heaps, and their priorities."""
