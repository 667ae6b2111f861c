"""The `replaydb` command."""

from replaydb.cli._commands import main

__all__ = ["main"]
