cimport cython
from libc.stdint cimport uint64_t

from replaydb._kernels.memory.layout cimport Flag, Layout, Value


# One column's bytes in a row. Those of a ragged value begin with its lengths.
cdef struct Source:
    int column
    bint is_variable, is_lossy, has_axis, has_ragged_axis
    Py_ssize_t header


cdef struct Squad:
    Py_ssize_t size, hashes
    int presence, flag_count, part_count
    Flag* flags
    Source* current
    Source* following


# What a row's flags and presences say of its agents.
cdef struct Census:
    Py_ssize_t members, present, running, terminated, beginning
    int kinds


@cython.final
cdef class Boundaries:
    cdef Squad* squads  # The last has the values that are no agent's.
    cdef Source* episode
    cdef Flag* first_flags
    cdef int squad_count, episode_count, first_count, row_kinds
    cdef bint compares, may_vanish
    cdef public bint were_apart

    cdef int judge(self, Layout layout, char* carried, const Value* values, Py_ssize_t i, bint differs) noexcept
    cdef bint is_ordinary(self, const char* carried, const Value* values, Py_ssize_t i) noexcept
    cdef int ending(self, Layout layout, const Value* values, Py_ssize_t i) noexcept
