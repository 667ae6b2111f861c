"""`make cluster-check`: plays the scenario in namespaces of its own, with which all its processes end."""

import os
import sys
from pathlib import Path

from benchmarks import isolation
from tests.cluster import network, scenario

_SECONDS = 900
_LOG_LINES = 25


def inside():
    isolation.enter()
    if reason := network.unavailable():
        print(f"The cluster check is skipped: {reason}")
        return
    folder = Path(os.environ["RAY_TMPDIR"])
    try:
        scenario.play(folder)
    except Exception:
        for log in sorted(folder.glob("*.log")):
            print(f"--- {log.stem}", *log.read_text().splitlines()[-_LOG_LINES:], sep="\n", flush=True)
        raise
    print("The cluster check passed.")


def outside():
    if reason := isolation.unavailable():
        print(f"The cluster check is skipped: {reason}")
        return 0
    return isolation.run(
        [sys.executable, "-m", "tests.cluster", "inside"], _SECONDS, capture=False
    ).returncode


if __name__ == "__main__":
    sys.exit(inside() if sys.argv[1:] == ["inside"] else outside())
