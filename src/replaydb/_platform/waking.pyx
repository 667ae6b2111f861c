"""Waking another process and waiting for it, in one call.

Python would let go of the GIL three times for that. Beside a busy thread, each costs 5 ms.
"""

import os

from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport EBADF

cdef extern from "waking.h" nogil:
    int rdb_wake_and_listen(int line, int process, int wake, int milliseconds)


def wake_and_listen(int line, int process, bint wake, int milliseconds):
    """Returns whether a call has come. A signal ends the wait, and its handler runs."""
    cdef int heard = -EBADF  # `poll` would pass over a closed socket, and wait for ever.
    if line >= 0:
        with nogil:
            heard = rdb_wake_and_listen(line, process, wake, milliseconds)
    PyErr_CheckSignals()
    if heard < 0:
        raise OSError(-heard, os.strerror(-heard))
    return heard > 0
