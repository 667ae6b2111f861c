"""`python -m replaydb` is the `replaydb` command."""

from replaydb.cli import main

if __name__ == "__main__":
    main(prog_name="replaydb")
