"""replaydb beside other replay buffers and hand-written NumPy. Run `python -m benchmarks --help`."""
