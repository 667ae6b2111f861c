"""One process's rows: all that a `Buffer`, a connection's owner and a shard use."""
