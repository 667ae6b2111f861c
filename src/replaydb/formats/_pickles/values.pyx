"""Builds the NumPy values that a pickle describes, and weighs the result, trusting nothing that it claims.

NumPy believes the state of a pickled array or dtype: object pointers can be made from raw bytes.
"""

import re

import numpy as np

cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING
from cpython.dict cimport PyDict_Keys, PyDict_Values

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyArray_Scalar(void* data, cnp.dtype descr, void* base)

cdef enum:
    MAX_DEPTH = 64
    MAX_DTYPE_PARTS = 1024
    BYTES_PER_VALUE = 64
    REMEMBERED_BYTES = 4096

cdef object DTYPE_CODE = re.compile(r"[biufcSUOMm][0-9]{1,9}")
EXPANDS = "expands to far more than the file's size"


class Refusal(Exception):
    """Its text completes "its pickle ..."."""


cdef class Dtype:
    """Stands in for a dtype, so that only the byte order and time unit are taken from its pickled state."""

    cdef readonly cnp.dtype dtype
    cdef Py_ssize_t parts

    def __cinit__(self):
        self.dtype, self.parts = np.dtype("V0"), 1

    def __init__(self, code, align=False, copy=True):
        if not (isinstance(code, str) and DTYPE_CODE.fullmatch(code)):
            shown = repr(code[:20]) if isinstance(code, str) else type(code).__name__
            raise Refusal(f"holds NumPy data of type {shown}, which is not a number, time, text or object")
        self.dtype = np.dtype(object if code[0] == "O" else code)

    cdef set_state(self, tuple state):
        for part in state[2:5]:
            if part is not None:
                raise Refusal("holds a structured NumPy dtype")
        if self.dtype.kind in b"Mm":
            unit, count = state[8][1][:2]
            if count < 1:  # NumPy takes 0, and divides by it later.
                raise ValueError("a time's unit has no length")
            spelling = f"{chr(self.dtype.kind)}8[{count:d}{bytes.decode(unit)}]"
            self.dtype = np.dtype(spelling.replace("[1generic]", ""))
        ordered = self.dtype.newbyteorder(state[1])
        if not ordered.isnative:
            self.dtype = ordered


cdef class RecordDtype(Dtype):
    """Stands in for a structured dtype without objects, or a field's subarray. NumPy checks the offsets."""

    cdef object scalar_type

    def __init__(self, scalar_type):
        self.scalar_type = scalar_type

    cdef set_state(self, tuple state):
        _, _, subarray, names, fields, itemsize, alignment, _ = state
        if subarray is not None:
            self.dtype = np.dtype((self.part(subarray[0]), counts(subarray[1])))
        elif names is None:
            self.dtype = np.dtype(f"V{itemsize:d}")
        elif all(type(name) is str for name in names):
            layout = {"names": names, "formats": [self.part(fields[name][0]) for name in names]}
            layout |= {"offsets": counts(tuple(fields[name][1] for name in names)), "itemsize": itemsize}
            self.dtype = np.dtype((self.scalar_type, np.dtype(layout, align=alignment != 1)))

    cdef object part(self, Dtype part):
        if part is None or part.dtype.kind == b"O" or self.parts + part.parts > MAX_DTYPE_PARTS:
            raise Refusal("holds a structured NumPy dtype with objects, or with too many fields")
        self.parts += part.parts
        return part.dtype


cdef class Builder:
    """One pickle's values. `made` has, by id, (value, its own bytes, its parts) for any of another kind."""

    cdef Py_ssize_t budget, limit
    cdef dict blank_arrays, weights
    cdef tuple containers
    cdef readonly dict made

    def __init__(self, Py_ssize_t budget, Py_ssize_t limit, tuple containers):
        self.budget, self.limit, self.containers = budget, limit, containers
        self.blank_arrays, self.weights, self.made = {}, {}, {}

    cpdef spend(self, data, kind, other_kind=None):
        """Charges for copying `data`, so that one memoised value cannot be copied without end."""
        if type(data) is not kind and type(data) is not other_kind:
            raise ValueError(f"found {type(data).__name__} where {kind.__name__} belongs")
        self.budget -= len(data)
        if self.budget < 0:
            raise Refusal(EXPANDS)
        return data

    def scalar(self, Dtype dtype not None, data):
        cdef cnp.dtype descr = dtype.dtype
        if descr.kind in b"SU" and descr.itemsize == 0:
            return (<object>descr).type()
        if descr.kind in b"biufc" and type(data) is bytes and len(<bytes>data) == descr.itemsize:
            if cnp.PyArray_ISNBO(descr.byteorder):
                return PyArray_Scalar(PyBytes_AS_STRING(data), descr, NULL)
        return self.from_buffer(data, dtype, (), "C")[()]

    def from_buffer(self, data, Dtype dtype not None, shape, order, axes=None):
        if dtype.dtype.kind == b"O":
            raise Refusal("makes Python objects from raw bytes")
        check_size(shape, dtype.dtype.itemsize, len(self.spend(data, bytes, bytearray)))
        flat = np.frombuffer(data, dtype.dtype)
        if not cnp.PyArray_ISNBO(dtype.dtype.byteorder):
            flat = flat.astype(dtype.dtype.newbyteorder("="))
        return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)

    def blank_array(self, kind, shape, code):
        cdef cnp.npy_intp length = 0
        return self.to_be_filled(cnp.PyArray_SimpleNew(1, &length, cnp.NPY_INT8))

    cpdef to_be_filled(self, cnp.ndarray array):
        """Lets the pickle set the state of a new array, once."""
        self.blank_arrays[address(array)] = array
        return array

    def build(self, target, state):
        if type(state) is tuple and address(target) in self.blank_arrays:
            self.fill_array(target, state)
        elif type(state) is tuple and isinstance(target, Dtype):
            (<Dtype>target).set_state(state)
        else:
            self.build_other(target, state)

    def build_other(self, target, state):
        raise ValueError("it sets the state of something that is not a new array or dtype")

    def stand_in_for(self, called):
        """For something other than a global that the pickle calls; None if it may not."""

    def admit_keywords(self):
        raise Refusal("calls a class in a way of its own")

    cdef fill_array(self, array, tuple state):
        shape, stand_in, fortran, data = state[1], state[2], state[3], state[4]
        if not isinstance(stand_in, Dtype):
            raise ValueError("an array has no dtype")
        cdef cnp.dtype dtype = (<Dtype>stand_in).dtype
        if dtype.kind == b"O":
            if type(data) is not list:
                raise Refusal("makes Python objects from raw bytes")
            check_size(shape, 1, len(self.spend(data, list)))
            for item in <list>data:  # NumPy frees nested object arrays by unbounded recursion.
                if cnp.PyArray_Check(item) and (item.dtype.hasobject or address(item) in self.blank_arrays):
                    raise Refusal("nests object arrays")
        else:
            check_size(shape, dtype.itemsize, len(self.spend(data, bytes)))
        cdef tuple checked = (1, shape, dtype, fortran is True, data)
        if len(state) > 5:  # A masked array's mask and fill value.
            self.spend(state[5], bytes)
            if dtype.kind == b"O" or not (state[6] is None or isinstance(state[6], (cnp.ndarray, cnp.generic))):
                raise Refusal("holds a masked array of objects")
            checked += state[5:]
        array.__setstate__(checked)
        del self.blank_arrays[address(array)]

    def checked_keys(self, list keys not None):
        """Returns `keys` if they are cheap to hash: a nested tuple is hashed by unbounded recursion."""
        cdef list parts
        for key in keys:
            parts = [key]
            for part in parts:
                if isinstance(part, (tuple, frozenset)):
                    parts.extend(part)
                elif address(part) in self.made and self.made[address(part)][2] is not None:
                    raise Refusal("has an instance of a class as a dict key or set member")
                if len(parts) > 256:
                    raise Refusal("has a dict key or set member of more than 256 parts")
        return keys

    def weigh(self, value):
        """Refuses a value that is too deep, or too large with every shared reference copied."""
        cdef int levels
        if (weight := self.weight(value, 0, &levels)) > self.limit:
            raise Refusal(EXPANDS)
        return weight

    cdef Py_ssize_t weight(self, value, int depth, int* levels) except -1:
        cdef Py_ssize_t weight = BYTES_PER_VALUE
        cdef int child_levels = 0
        kind, levels[0] = type(value), 0
        if kind is not list and kind is not tuple and kind is not dict:
            if value is None or isinstance(value, int) or kind is float:
                return weight
            if isinstance(value, (str, bytes)) or kind is bytearray:
                return weight + len(value)
            if cnp.PyArray_Check(value) and cnp.PyArray_TYPE(value) != cnp.NPY_OBJECT:
                return weight + min(cnp.PyArray_NBYTES(value), self.limit)
            if isinstance(value, cnp.generic) or kind is complex:
                return weight
        if self.weights and (known := self.weights.get(address(value))) is not None:
            weight, levels[0] = known
        elif depth < MAX_DEPTH:
            made = self.made.get(address(value)) if self.made else None
            if isinstance(value, dict):
                children = PyDict_Keys(value) + PyDict_Values(value)
            elif kind in self.containers or (made is not None and isinstance(value, list)):
                children = value
            elif cnp.PyArray_Check(value):
                children = value.flat
            elif made is not None:
                children = ()
            else:
                raise Refusal("holds a class, a function or a dtype as a value")
            if made is not None:
                weight, children = weight + <Py_ssize_t>min(made[1], self.limit), (*children, *(made[2] or ()))
            for child in children:
                weight += self.weight(child, depth + 1, &child_levels)
                levels[0] = max(levels[0], child_levels)
                if weight > self.limit:
                    raise Refusal(EXPANDS)
            levels[0] += 1
            if weight > REMEMBERED_BYTES:  # Weighing a light value again is quicker than looking it up.
                self.weights[address(value)] = weight, levels[0]
        if depth + max(levels[0], 1) > MAX_DEPTH:
            raise Refusal(f"nests more than {MAX_DEPTH} levels deep, or contains itself")
        return weight


cdef inline size_t address(value) noexcept:
    """The same as `id`."""
    return <size_t><void*>value


cdef tuple counts(shape):
    if type(shape) is not tuple:
        raise ValueError("an array's shape is not a tuple of counts")
    for count in <tuple>shape:
        if type(count) is not int or <Py_ssize_t>count < 0:
            raise ValueError("an array's shape is not a tuple of counts")
    return shape


cpdef int check_size(shape, Py_ssize_t itemsize, Py_ssize_t length) except -1:
    cdef double items = 1, count  # Exact as far as any real size, and it cannot wrap around.
    cdef bint empty = False
    if len(counts(shape)) > 32:
        raise ValueError("an array has too many axes")
    for count in <tuple>shape:
        items, empty = items * max(count, 1), empty or count == 0
    if itemsize == 0 or (0 if empty else items * itemsize) != length:
        raise ValueError("an array's shape does not match its data")
    if empty and items > 2.0**31:
        raise ValueError("an empty array claims a huge shape")
    return 0
