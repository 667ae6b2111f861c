"""Real Ray on four hosts in namespaces. It is not part of `make test`: see `__main__.py`."""
