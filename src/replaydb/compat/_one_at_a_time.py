"""Keeps a buffer's saves and reads apart, whether they come from threads or from signal handlers."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any


@contextmanager
def one_at_a_time(lock: threading.Lock) -> Iterator[None]:
    """Holds `lock`, and runs the handlers of signals that arrive meanwhile once it is released.

    A handler that saves could neither wait for the save that it interrupts nor write to the same store.
    Ctrl-C, unless it has a handler of the user's, still interrupts at once.
    """
    handlers: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():
        handlers = {
            number: handler
            for number in range(1, signal.NSIG)
            if callable(handler := signal.getsignal(number)) and handler is not signal.default_int_handler
        }
    arrived: dict[int, FrameType | None] = {}

    def run_handlers() -> None:
        with ExitStack() as calls:  # So that each runs, even if another raises.
            for number, frame in reversed(arrived.items()):
                calls.callback(handlers[number], number, frame)

    with ExitStack() as stack:
        stack.callback(run_handlers)
        for number, handler in handlers.items():
            stack.callback(signal.signal, number, handler)
            signal.signal(number, arrived.__setitem__)
        with lock:
            yield
