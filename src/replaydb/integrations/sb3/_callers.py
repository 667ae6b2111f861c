"""What Stable-Baselines3 does not tell a buffer, read from the calls that led to it.

It passes a custom buffer neither its model nor the model's `gamma`, and `pickle` does not say which file it
is writing. Nothing here changes a caller, and finding nothing is always safe.
"""

import inspect
import io
import itertools
from collections.abc import Iterator
from types import FrameType
from typing import BinaryIO

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

_MOST_CALLS = 8  # Room for a subclass and a wrapper between the algorithm and the adapter.
_PICKLE_HOOKS = ("__getstate__", "__reduce__", "__reduce_ex__")


def _outside_frames() -> Iterator[FrameType]:
    """The running calls outside this package, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__package__") != __package__:
            yield frame
        frame = frame.f_back


def calling_model() -> OffPolicyAlgorithm | None:
    for frame in itertools.islice(_outside_frames(), _MOST_CALLS):
        code = frame.f_code
        if code.co_argcount and code.co_varnames[0] == "self":
            caller = frame.f_locals.get("self")
            if isinstance(caller, OffPolicyAlgorithm) and hasattr(caller, "n_steps"):  # Else half made.
                return caller
    return None


def file_being_pickled_to() -> BinaryIO | None:
    """The one empty file that the caller of `pickle.dump` is writing, as in `save_replay_buffer`."""
    frame = next((each for each in _outside_frames() if each.f_code.co_name not in _PICKLE_HOOKS), None)
    if frame is None or "dump" not in frame.f_code.co_names or "dumps" in frame.f_code.co_names:
        return None
    streams = {value for value in list(frame.f_locals.values()) if issubclass(type(value), io.BufferedIOBase)}
    writing = [stream for stream in streams if not stream.closed and stream.writable()]
    if len(writing) != 1 or not isinstance(file := writing[0], io.BufferedWriter | io.BufferedRandom):
        return None
    return file if isinstance(file.name, str) and file.seekable() and file.tell() == 0 else None
