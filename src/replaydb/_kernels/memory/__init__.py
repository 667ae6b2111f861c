"""Where bytes live: blocks, logs and rings, and how a row is laid out in them."""
