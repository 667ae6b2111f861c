"""The read pipeline, which serves every kind of buffer: a request, a draw, a read and a finish."""
