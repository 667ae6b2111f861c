"""The per-row loops. Nothing here knows about files; callers hold the table's lock."""

# These mirror native.pxd, and are part of the file format.
ROW_BITS = 46
STEP_BITS = 4
BEGINS = 1
GAP = 2
ENDS = 4
TERMINATED = 8
CONTINUES, LOSES_NEXT, FOLLOWS = 4, 8, 16  # In marks only.
# An origin's step is `step number << ORIGIN_BITS | flags`, as in partition.pxd.
ORIGIN_BITS, HOLE, NEXT_LOST = 2, 1, 2
