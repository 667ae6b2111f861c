"""Lets a peer in another environment take turns with the rest.

Its process, the *side*, prints "ready". Then, for each line of JSON that it is sent, it prints some seconds.
Between requests it is idle.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.harness import Timer

Ask = Callable[..., float]


@contextlib.contextmanager
def started(command: Sequence[str | Path], log: Path, settings: Mapping[str, str]) -> Iterator[Ask]:
    """Starts a side from the repository's root, with these environment variables added."""
    with (
        open(log, "w") as errors,
        subprocess.Popen(
            command,
            cwd=Path(__file__).resolve().parent.parent,
            env={**os.environ, **settings},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        ) as child,
    ):

        def answer() -> str:
            if line := child.stdout.readline():
                return line
            raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{log.read_text()[-2000:]}")

        def ask(**request: object) -> float:
            print(json.dumps(request), file=child.stdin, flush=True)
            return float(answer())

        answer()
        yield ask


def timer(ask: Ask, **request: object) -> Timer:
    """For `Bench.per_call`. The side is also sent `count`, the number of calls to time."""
    return Timer(lambda count: ask(count=count, **request))


def serve(answer: Ask) -> None:
    """The side's half: passes each request to `answer`, until there are no more."""
    print("ready", flush=True)
    for line in sys.stdin:
        print(answer(**json.loads(line)), flush=True)
