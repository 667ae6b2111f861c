"""Which ids to read (samplers, partitions, mixes), and what to build around them (views)."""
