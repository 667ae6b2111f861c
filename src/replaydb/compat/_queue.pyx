"""A bounded queue of rows that it has copied, and that nobody changes afterwards.

Each method changes or reads the queue in one step under the GIL. So a thread, a signal handler or a forked
child sees all of a call's rows or none, and there is no lock to wait for.
"""

import copy
import pickle
import random
import sys
import warnings

import numpy as np

cimport cython
cimport numpy as cnp
from cpython.dict cimport PyDict_Next
from cpython.object cimport PyObject
from cpython.sequence cimport PySequence_Fast_GET_SIZE, PySequence_Fast_ITEMS
from libc.string cimport memcmp, memcpy

from replaydb._kernels.native cimport prefetch

cnp.import_array()

cdef enum:
    MAX_DEPTH = 32
    BLOCK_BYTES = 16 << 10

cdef frozenset NUMPY_NUMBERS = frozenset(np.dtype(code).type for code in "?bBhHiIlLqQefdgFDG")
cdef object FLOAT64 = np.float64, FLOAT32 = np.float32


class _TooDeep(Exception):
    pass


cdef inline bint is_flat_numbers(value) noexcept:
    """Whether it is an array that its type number, its shape and one run of bytes describe in full."""
    return type(value) is cnp.ndarray and cnp.PyArray_ISNUMBER(value) and cnp.PyArray_ISCARRAY_RO(value)


cdef inline bint is_common_constant(value) noexcept:
    kind = type(value)
    return (
        kind is float or kind is bool or kind is FLOAT64 or kind is FLOAT32 or kind is int or kind is str
        or value is None
    )


@cython.final
cdef class Allocator:
    """Copies arrays. With `pooled`, small arrays are cut from shared blocks, which is quicker."""

    cdef bint pooled
    cdef cnp.ndarray block
    cdef Py_ssize_t room

    cdef cnp.ndarray array(self, cnp.ndarray source):
        cdef Py_ssize_t size = cnp.PyArray_NBYTES(source), taken = (size // 16 + 1) * 16
        cdef int ndim = cnp.PyArray_NDIM(source), dtype = cnp.PyArray_TYPE(source)
        cdef cnp.ndarray array
        if self.pooled and taken <= BLOCK_BYTES // 4:
            if taken > self.room:
                self.block, self.room = np.empty(BLOCK_BYTES, np.uint8), BLOCK_BYTES
            self.room -= taken
            data = cnp.PyArray_BYTES(self.block) + self.room
            array = cnp.PyArray_SimpleNewFromData(ndim, cnp.PyArray_DIMS(source), dtype, data)
            cnp.set_array_base(array, self.block)
        else:
            array = cnp.PyArray_SimpleNew(ndim, cnp.PyArray_DIMS(source), dtype)
        memcpy(cnp.PyArray_DATA(array), cnp.PyArray_DATA(source), size)
        return array


cdef Allocator INCOMING = Allocator()  # For rows on their way in, each of which is freed alone.
cdef set NAMED_TUPLES_SEEN = set()


cdef object copy_of(value, int depth, Allocator allocator):
    cdef list items
    cdef dict entries
    cdef Py_ssize_t index
    kind = type(value)
    if is_flat_numbers(value):
        return allocator.array(value)
    if is_common_constant(value):
        return value
    if depth > MAX_DEPTH:
        raise _TooDeep
    if kind is list:
        items = (<list>value)[:]
        for index in range(len(items)):
            items[index] = copy_of(items[index], depth + 1, allocator)
        return items
    if kind is dict:
        entries = (<dict>value).copy()
        for key, item in entries.items():
            if not is_common_constant(item):
                entries[key] = copy_of(item, depth + 1, allocator)
        return entries
    if kind is tuple:
        return tuple([copy_of(item, depth + 1, allocator) for item in <tuple>value])
    if kind in NUMPY_NUMBERS:
        return value
    if kind is cnp.ndarray and not value.dtype.hasobject:
        return value.copy("K")
    if isinstance(value, tuple) and hasattr(kind, "_fields") and not hasattr(value, "__dict__"):
        if kind not in NAMED_TUPLES_SEEN:
            warn_unless_savable(kind)
            NAMED_TUPLES_SEEN.add(kind)
        return tuple.__new__(kind, [copy_of(item, depth + 1, allocator) for item in value])
    if kind is getattr(sys.modules.get("torch"), "Tensor", None):
        # deepcopy refuses a network's output, and copies all of the tensor that a view was cut from.
        return value.detach().clone().requires_grad_(value.requires_grad)
    return deep_copy(value, allocator)


cdef object deep_copy(value, Allocator allocator):
    try:
        made = copy.deepcopy(value)
    except (TypeError, RuntimeError, copy.Error):  # Pickle takes an object that holds a network's output.
        return copy_by_pickle(value)
    if allocator is INCOMING:
        warn_unless_savable(made)
    return made


cdef warn_unless_savable(value):
    """The originals take such rows, which do no harm to a run that never saves."""
    try:
        pickle.dumps(value, 4)
    except Exception:
        name = (value if isinstance(value, type) else type(value)).__name__
        warnings.warn(
            f"A row holds a {name} that cannot be pickled, so saving will fail while that row is held. "
            "Define its classes and functions at the top level of a module, or leave that part out."
        )


cdef object copy_by_pickle(value):
    try:
        return pickle.loads(pickle.dumps(value, 4))
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise TypeError(
            f"A row cannot be pickled or copied ({error}), so none was added. Leave that part out."
        ) from error


cpdef object copied(row, Allocator allocator=INCOMING):
    """A deep copy."""
    try:
        return copy_of(row, 0, allocator)
    except _TooDeep:  # It may contain itself.
        return deep_copy(row, allocator)


cdef object copied_after(row, previous):
    """The same, but sharing arrays that the previous row has too, as a state and the last next state are."""
    if type(row) is not type(previous) or not (type(row) is list or type(row) is tuple):
        return copied(row)
    cdef list items = list(row)
    cdef Py_ssize_t index
    try:
        for index in range(len(items)):
            item = items[index]
            twin = twin_among(item, previous) if is_flat_numbers(item) else None
            items[index] = copy_of(item, 1, INCOMING) if twin is None else twin
    except _TooDeep:
        return deep_copy(row, INCOMING)
    return items if type(row) is list else tuple(items)


cdef object twin_among(cnp.ndarray array, others):
    for other in others:
        if (
            is_flat_numbers(other)
            and cnp.PyArray_TYPE(other) == cnp.PyArray_TYPE(array)
            and cnp.PyArray_SAMESHAPE(other, array)
            and not memcmp(cnp.PyArray_DATA(other), cnp.PyArray_DATA(array), cnp.PyArray_NBYTES(array))
        ):
            return other
    return None


@cython.final
cdef class Queue:
    """The newest `capacity` rows, or all with None. `added` counts every row that it was ever given."""

    cdef list slots
    cdef Py_ssize_t limit, oldest
    cdef readonly Py_ssize_t added

    def __cinit__(self, capacity):
        self.limit, self.slots = sys.maxsize if capacity is None else capacity, []

    def __len__(self):
        return len(self.slots)

    def append(self, row):
        self.adopt([copied_after(row, self.newest())])

    def extend(self, rows):
        """Adds copies: all or none. Each is made before the next row is asked for."""
        cdef list copies = []
        previous = self.newest()
        for row in rows:
            previous = copied_after(row, previous)
            copies.append(previous)
        self.adopt(copies)

    cpdef adopt(self, list rows):
        """Adds rows that nobody will change, without copying them."""
        cdef list evicted = []  # Freeing a row can run code, so that waits until the queue is whole again.
        for row in rows:
            if len(self.slots) < self.limit:
                self.slots.append(row)
            elif self.limit > 0:
                evicted.append(self.slots[self.oldest])
                self.slots[self.oldest] = row
                self.oldest = (self.oldest + 1) % self.limit
        self.added += len(rows)

    cdef object newest(self):
        return self.row(len(self.slots) - 1) if self.slots else None

    cdef inline object row(self, Py_ssize_t position):
        if not 0 <= position < len(self.slots):
            raise IndexError(f"there is no row {position}")
        position += self.oldest
        return self.slots[position - len(self.slots) if position >= len(self.slots) else position]

    def __getitem__(self, Py_ssize_t position):
        """The row itself, where 0 is the oldest."""
        return self.row(position)

    def since(self, Py_ssize_t added):
        """The count of added rows, and the rows themselves that came after it was `added` and are held."""
        cdef list rows = []
        cdef Py_ssize_t position, now = self.added, size = len(self.slots)
        for position in range(max(size - (now - added), 0), size):
            rows.append(self.row(position))
        return now, rows

    def at(self, list positions not None):
        """The rows themselves."""
        return [self.row(position) for position in positions]

    def drawn(self, count):
        """The rows themselves that `random.sample` would choose, leaving `random` in the same state."""
        cdef Py_ssize_t size = len(self.slots)
        if type(count) is not int or count < 0 or size <= 21 + 12 * count:
            return self.at(random.sample(range(size), count))
        # From this many rows it draws until it has enough distinct positions, which is faster done here.
        cdef dict positions = {}
        bits, draw = int(size).bit_length(), random.getrandbits
        while len(positions) < <Py_ssize_t>count:
            position = draw(bits)
            if <Py_ssize_t>position < size:
                positions[position] = None
        return self.at(list(positions))


def copies(list rows not None):
    """A deep copy of each."""
    cdef list made = [], group
    cdef Py_ssize_t start
    cdef Allocator allocator = Allocator()
    allocator.pooled = True
    for start in range(0, len(rows), 32):
        group = rows[start:start + 32]
        prefetch_rows(group)
        for row in group:
            made.append(copied(row, allocator))
    return made


cdef void prefetch_rows(list rows) noexcept:
    """Rows' parts lie all over the heap. Asking for a level of them at a time overlaps the cache misses."""
    cdef PyObject** items
    cdef PyObject* value
    cdef Py_ssize_t level, index, at
    for level in range(4):
        for row in rows:
            if type(row) is not list and type(row) is not tuple:
                continue
            items = PySequence_Fast_ITEMS(row)
            if level == 0:
                prefetch(items)
                continue
            for index in range(min(PySequence_Fast_GET_SIZE(row), 8)):
                if level == 1:
                    prefetch(items[index])
                    prefetch(<char*>items[index] + 64)
                elif level == 2 and type(<object>items[index]) is cnp.ndarray:
                    prefetch(cnp.PyArray_DIMS(<object>items[index]))
                    prefetch(cnp.PyArray_DATA(<object>items[index]))
                elif level == 3 and type(<object>items[index]) is dict:
                    at = 0
                    while at < 8 and PyDict_Next(<object>items[index], &at, NULL, &value):
                        prefetch(value)


def stacked_floats(list rows not None, Py_ssize_t index):
    """`np.array([row[index] for row in rows], np.float64)`."""
    cdef list values = [row[index] for row in rows]
    cdef Py_ssize_t at, size
    cdef double* target
    if not values or not is_flat_numbers(values[0]):
        return np.array(values, np.float64)
    cdef cnp.ndarray first = values[0]
    cdef cnp.ndarray stacked = np.empty((len(values), *(<object>first).shape))
    size, target = cnp.PyArray_SIZE(first), <double*>cnp.PyArray_DATA(stacked)
    for value in values:
        if not is_flat_numbers(value) or not cnp.PyArray_SAMESHAPE(value, first):
            return np.array(values, np.float64)
        if cnp.PyArray_TYPE(value) == cnp.NPY_FLOAT64:
            memcpy(target, cnp.PyArray_DATA(value), size * sizeof(double))
        elif cnp.PyArray_TYPE(value) == cnp.NPY_FLOAT32:
            for at in range(size):
                target[at] = (<float*>cnp.PyArray_DATA(value))[at]
        else:
            return np.array(values, np.float64)
        target += size
    return stacked


def all_numbers(tuple row not None):
    """Whether each value is a number or an array of numbers."""
    for value in row:
        kind = type(value)
        if kind is cnp.ndarray:
            if not cnp.PyArray_ISNUMBER(value):
                return False
        elif not (kind is float or kind is bool or kind is int or kind in NUMPY_NUMBERS):
            return False
    return True
