"""The Ape-X example, run as a user would."""

import os
import re
import subprocess
import sys
from pathlib import Path

import replaydb as rdb

SCRIPT = Path(__file__).parents[2] / "examples" / "apex.py"
SHORTEST_PATH = 14


def test_it_is_killed_and_resumed_and_solves_the_maze(tmp_path):
    command = [sys.executable, SCRIPT, tmp_path]
    options = {"env": os.environ | {"OMP_NUM_THREADS": "1"}, "text": True}
    with subprocess.Popen([*command, "--updates=1000000"], stdout=subprocess.PIPE, **options) as first:
        try:
            assert first.stdout.readline().startswith("Update 500: ")
        finally:
            first.kill()
        first.communicate(timeout=60)  # The pipe closes only once the orphaned actors have stopped too.

    def resume(updates):
        return subprocess.run(
            [*command, f"--updates={updates}"], capture_output=True, check=True, **options
        ).stdout

    resumed = resume(2_000)
    assert resumed.startswith("Resuming at update ")
    with rdb.open(tmp_path, readonly=True) as buf:
        assert buf.meta["updates"] == 2_000
        assert abs(buf.stats()["added"] - 2_000 * 64 / 4) < 1_100

    # The actors cannot be seeded, and about one policy in a hundred has a passing loop in it.
    for updates in (3_000, 4_000):
        if "misses the goal" in resumed:
            resumed = resume(updates)
    assert (
        SHORTEST_PATH <= int(re.search(r"reaches the goal in (\d+) steps", resumed)[1]) <= SHORTEST_PATH + 6
    )
