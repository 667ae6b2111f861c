"""Sizes that trade memory, files and writes against each other. None is part of the file format."""

MAX_BLOCK_BYTES = 4 << 20
"""The largest block of private memory that a log takes at once."""

SPILL_BYTES = 192 << 20
"""With a path, rows in private memory beyond this are written out and mapped."""

SIDE_BYTES = 128 << 20
"""With a path, mutable fields beyond this live in scratch files. Indexes get 8 times as much."""

JOURNAL_BYTES = 1 << 20
"""Once saved, journals beyond this give up their memory."""

QUEUED_META_BYTES = 64 << 20
"""A checkpoint waits while those before it that are still to be written hold more meta than this."""

MIN_SEGMENT_BYTES = 32 << 20
MAX_SEGMENT_BYTES = 1 << 30
"""Between these, a segment file grows to an eighth of the live data, so that eviction frees whole files."""

SMALL_SEGMENT_BYTES = 256 << 10
"""Smaller segments are merged, as far as the write budget allows."""

MAX_SEGMENTS = 8192
"""Beyond this many, segments are merged whatever it costs: each needs one of about 65,530 mappings."""
