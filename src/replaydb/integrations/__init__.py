"""Adapters for other libraries: `gymnasium`, `sb3` and `torch`. Each imports its library only when used."""
