"""Shares jobs that release the GIL between the caller and a few threads."""

import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from replaydb._images.frame import Job
from replaydb._platform.processes import usable_threads

_PIXELS_A_THREAD = 200_000  # Fewer are done before a thread has started.


def run_all(jobs: Iterable[Job], pixels: int) -> None:
    """The threads last for this call alone, so a fork or an exit finds none."""
    waiting, errors, helpers = deque(jobs), list[BaseException](), list[threading.Thread]()

    def work() -> None:
        try:
            while not errors:
                try:
                    job = waiting.popleft()
                except IndexError:
                    return
                job()
        except BaseException as error:
            errors.append(error)

    count = min(len(waiting), pixels // _PIXELS_A_THREAD)
    with suppress(RuntimeError):  # No more threads can start: the caller does the rest.
        while len(helpers) + 1 < count and len(helpers) + 1 < usable_threads():
            helper = threading.Thread(target=work, name="replaydb-frames", daemon=True)
            helper.start()
            helpers.append(helper)
    work()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
