"""A re-entrant lock that costs a few nanoseconds when nobody else wants it.

The GIL guards its fields; the operating system is involved only when a thread has to wait.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.pythread cimport (
    NOWAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_get_thread_ident,
    PyThread_release_lock,
)

from replaydb._platform.clock cimport sleep_microseconds

from replaydb._platform.processes import after_fork
from replaydb.errors import StateError

cdef extern from "pythread.h" nogil:
    int PY_LOCK_ACQUIRED
    int PyThread_acquire_lock_timed(PyThread_type_lock lock, long long microseconds, int interruptible)

cdef int forks = 0


def _count_fork():
    global forks
    forks += 1


after_fork(_count_fork)


@cython.final
cdef class Lock:
    """Every call passes through here, so it is also where a closed or inherited buffer is refused."""

    def __cinit__(self):
        self.gate = PyThread_allocate_lock()
        if self.gate == NULL:
            raise MemoryError
        PyThread_acquire_lock(self.gate, NOWAIT_LOCK)
        self.forks = forks

    def __dealloc__(self):
        if self.gate != NULL:
            PyThread_free_lock(self.gate)

    def __enter__(self):
        self.acquire()

    def __exit__(self, kind, error, traceback):
        if self.depth:
            self.release()

    cdef int acquire(self) except -1:
        cdef unsigned long me = PyThread_get_thread_ident()
        if self.forks != forks:
            self._notice_fork()
        if self.handed_over or (self.depth and self.owner != me):
            self._wait()
        self.owner = me
        self.depth += 1
        if self.refusal is not None:
            self.release()
            raise StateError(self.refusal)
        return 0

    cdef void release(self) noexcept:
        self.depth -= 1
        if self.depth == 0 and self.waiting:
            # Always handing over would cost a thread switch per call; never doing so starves waiters.
            self.handed_over = self.overtaken > 0
            if not self.gate_open:
                self.gate_open = True
                PyThread_release_lock(self.gate)

    cdef int _wait(self) except -1:
        cdef int outcome
        cdef bint was_overtaken = False
        self.waiting += 1
        try:
            while True:
                with nogil:
                    outcome = PyThread_acquire_lock_timed(self.gate, -1, 1)
                if outcome != PY_LOCK_ACQUIRED:
                    # A handler may want the lock too, and nobody must hold back for a thread that is in one.
                    self.overtaken -= was_overtaken
                    was_overtaken = False
                    PyErr_CheckSignals()
                    continue
                if self.handed_over and self.overtaken and not was_overtaken:
                    PyThread_release_lock(self.gate)  # It was opened for someone who has waited longer.
                    with nogil:
                        sleep_microseconds(50)
                    continue
                self.gate_open = False
                if self.depth == 0:
                    self.handed_over = False
                    return 0
                if not was_overtaken:
                    was_overtaken = True
                    self.overtaken += 1
        finally:
            self.waiting -= 1
            self.overtaken -= was_overtaken
            if self.waiting == 0:
                self.handed_over = False

    cdef int _notice_fork(self) except -1:
        # The threads that held or wanted the lock do not exist in this process.
        self.forks = forks
        self.depth = self.waiting = self.overtaken = 0
        self.handed_over = self.gate_open = False
        PyThread_acquire_lock(self.gate, NOWAIT_LOCK)
        if self.refusal is None:
            self.refusal = self.refusal_after_fork
        return 0
