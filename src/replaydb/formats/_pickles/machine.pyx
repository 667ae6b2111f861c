"""Pickle's stack machine, which allocates only what the file holds and calls only stand-ins.

The standard C unpickler allocates whatever a length or a memo index claims, and lets a file set the state
of anything. The Python one can be restrained, but is several times slower.
"""

import codecs
import os

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_CheckSignals
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport int32_t, uint64_t

from replaydb.formats._pickles.shortcuts cimport Cursor, read_numpy_value

from replaydb.formats._pickles.values import Refusal

cdef extern from "Python.h":
    """
    #if PY_VERSION_HEX < 0x030B0000  /* It became public in 3.11. */
    #define PyFloat_Unpack8(data, little_endian) _PyFloat_Unpack8((const unsigned char*)(data), little_endian)
    #endif
    """
    double PyFloat_Unpack8(const char* data, int little_endian) except? -1

cdef Py_ssize_t CHUNK_BYTES = 1 << 16
cdef Py_ssize_t STATE_PARTS = 32
cdef object SKIPPED = object()


class _SkippedPartNeeded(Exception):
    """The pickle refers to a part of an array that a shortcut did not build."""


@cython.final
cdef class StandIn:
    """What a global is replaced with: a function to `call`, one to make a `new` instance, or a `meaning`."""

    cdef readonly object call, new, meaning

    def __init__(self, call=None, *, new=None, meaning=None):
        self.call, self.new, self.meaning = call, new, meaning


@cython.final
cdef class Machine:
    """Reads pickles from a seekable file with at most `size` bytes left.

    `builder` has `find(module, name)`, `build(target, state)`, `persistent(id)` and `checked_keys(keys)`.
    `lists` are the types that may be appended to. With `large`, a string of so many bytes or more is not read:
    `builder.span(position, count)` takes its place. What `build` returns, if anything, replaces its target.
    """

    cdef object file, builder, build
    cdef tuple lists
    cdef bytes chunk
    cdef Py_ssize_t at, unread, large
    # The stack is `slots[:height]`, of which the part since the last mark starts at `floor`. The list never
    # shrinks, since that is what takes time. `marks` is (the floor before, the marks before), or None.
    cdef list slots, memo
    cdef Py_ssize_t height, floor
    cdef tuple marks
    cdef dict sparse_memo

    def __init__(self, file, Py_ssize_t size, builder, tuple lists, Py_ssize_t large=0):
        self.file, self.unread, self.builder, self.lists = file, size, builder, lists
        self.build, self.chunk, self.large = builder.build, b"", large

    def load(self):
        """The next pickle's value. The file is left at its end."""
        start, size = self.file.tell(), self.unread
        try:
            return self.read(shortcuts=True)
        except _SkippedPartNeeded:
            self.file.seek(start)
            self.chunk, self.at, self.unread = b"", 0, size
            return self.read(shortcuts=False)

    cdef object read(self, bint shortcuts):
        cdef unsigned char code
        self.slots, self.height, self.floor, self.marks = [], 0, 0, None
        self.memo, self.sparse_memo = [], {}
        while (code := self.take(1)[0]) != b".":
            if not (shortcuts and (code == b"h" or code == b"j") and self.took_shortcut()):
                self.run(code)
        if ahead := len(self.chunk) - self.at:
            self.file.seek(-ahead, os.SEEK_CUR)
            self.chunk, self.at, self.unread = b"", 0, self.unread + ahead
        return self.pop()

    cdef bint took_shortcut(self) except -1:
        cdef const unsigned char* start = <const unsigned char*>PyBytes_AS_STRING(self.chunk)
        cdef Cursor cursor = Cursor(start + self.at - 1, start + len(self.chunk))
        if 0 < self.large < cursor.end - cursor.at:
            cursor.end = cursor.at + self.large
        if self.sparse_memo or (value := read_numpy_value(&cursor, self.memo, SKIPPED)) is None:
            return False
        self.at = cursor.at - start
        self.push(value)
        return True

    cdef int fill(self, uint64_t count, Py_ssize_t at_least) except -1:
        """Makes the chunk start with the next `count` bytes."""
        cdef bytes rest = self.chunk[self.at:]
        PyErr_CheckSignals()
        if count > <uint64_t>(len(rest) + self.unread):
            raise EOFError
        if rest and count > <uint64_t>CHUNK_BYTES:  # Reading a little again is cheaper than joining.
            self.file.seek(-len(rest), os.SEEK_CUR)
            self.unread, rest = self.unread + len(rest), b""
        more = self.file.read(min(max(<Py_ssize_t>count - len(rest), at_least), self.unread))
        self.chunk, self.at, self.unread = rest + more, 0, self.unread - len(more)
        if <uint64_t>len(self.chunk) < count:
            raise EOFError
        return 0

    cdef inline const unsigned char* take(self, uint64_t count) except NULL:
        if count > <uint64_t>(len(self.chunk) - self.at):
            self.fill(count, CHUNK_BYTES)
        self.at += count
        return <const unsigned char*>PyBytes_AS_STRING(self.chunk) + self.at - count

    cdef uint64_t number(self, int width) except? 0xffffffffffffffff:
        cdef const unsigned char* data = self.take(width)
        cdef uint64_t value = 0
        cdef int index
        for index in range(width):
            value |= <uint64_t>data[index] << 8 * index
        return value

    cdef object binary(self, int width):
        cdef uint64_t count = self.number(width)
        cdef Py_ssize_t ahead = len(self.chunk) - self.at
        if not self.large or count < <uint64_t>self.large:
            return self.next_bytes(count)
        if count > <uint64_t>(ahead + self.unread):
            raise EOFError
        position = self.file.tell() - ahead
        self.file.seek(position + count)
        self.chunk, self.at, self.unread = b"", 0, self.unread + ahead - <Py_ssize_t>count
        return self.builder.span(position, count)

    cdef bytes counted(self, int width):
        return self.next_bytes(self.number(width))

    cdef bytes next_bytes(self, uint64_t count):
        cdef const unsigned char* data = self.take(count)
        if count == <uint64_t>len(self.chunk):
            return self.chunk
        return PyBytes_FromStringAndSize(<const char*>data, count)

    cdef str text(self, int width):
        cdef uint64_t count = self.number(width)
        return PyUnicode_DecodeUTF8(<const char*>self.take(count), count, "surrogatepass")

    cdef bytes line(self):
        cdef list parts = []
        cdef Py_ssize_t end
        while (end := self.chunk.find(b"\n", self.at)) < 0:
            parts.append(self.chunk[self.at:])
            self.at = len(self.chunk)
            self.fill(1, CHUNK_BYTES)
        parts.append(self.chunk[self.at:end])
        self.at = end + 1
        return b"".join(parts)

    cdef inline int push(self, value) except -1:
        if self.height < len(self.slots):
            self.slots[self.height] = value
        else:
            self.slots.append(value)
        self.height += 1
        return 0

    cdef inline object top(self):
        if self.height == self.floor:
            raise ValueError("its stack is empty")
        return self.slots[self.height - 1]

    cdef inline object pop(self):
        value = self.top()
        self.height -= 1
        return value

    cdef list marked(self):
        cdef list items = self.slots[self.floor:self.height]
        if self.marks is None:
            raise ValueError("a mark is missing")
        self.height = self.floor
        self.floor, self.marks = self.marks
        return items

    cdef int put(self, uint64_t index) except -1:
        if index < <uint64_t>len(self.memo):
            self.memo[index] = self.top()
        elif index == <uint64_t>len(self.memo) and not self.sparse_memo:
            self.memo.append(self.top())
        else:
            self.sparse_memo[index] = self.top()
        return 0

    cdef object get(self, uint64_t index):
        value = self.memo[index] if index < <uint64_t>len(self.memo) else self.sparse_memo[index]
        if value is SKIPPED:
            raise _SkippedPartNeeded
        return value

    cdef int replace_top(self, value) except -1:
        """In the memo too, where only the parts of its state can have been put since."""
        cdef Py_ssize_t index
        for index in range(max(len(self.memo) - STATE_PARTS, 0), len(self.memo)):
            if self.memo[index] is self.top():
                self.memo[index] = value
        self.pop()
        return self.push(value)

    cdef int append(self, list items) except -1:
        target = self.top()
        if not isinstance(target, self.lists):
            raise ValueError("it appends to something that is not a list")
        target.extend(items)
        return 0

    cdef int set_items(self, list items) except -1:
        target = self.top()
        if not isinstance(target, dict):
            raise ValueError("it sets items of something that is not a dict")
        cdef Py_ssize_t index
        for index in range(0, len(items), 2):
            if type(items[index]) is not str:
                self.builder.checked_keys([items[index]])
            target[items[index]] = items[index + 1]
        return 0

    cdef int run(self, unsigned char code) except -1:
        """The opcodes that work on the stack."""
        cdef list items
        if code == 0x94:  # MEMOIZE
            self.put(len(self.memo) + len(self.sparse_memo))
        elif code == b"q" or code == b"r":  # BINPUT, LONG_BINPUT
            self.put(self.number(1 if code == b"q" else 4))
        elif code == b"p":  # PUT
            self.put(int(self.line()))
        elif code == b"(":  # MARK
            self.marks, self.floor = (self.floor, self.marks), self.height
        elif code == b"b":  # BUILD
            state = self.pop()
            if (replacement := self.build(self.top(), state)) is not None:
                self.replace_top(replacement)
        elif code == b"a":  # APPEND
            self.append([self.pop()])
        elif code == b"e":  # APPENDS
            self.append(self.marked())
        elif code == b"s":  # SETITEM
            item = self.pop()
            self.set_items([self.pop(), item])
        elif code == b"u":  # SETITEMS
            self.set_items(self.marked())
        elif code == b"d":  # DICT
            items = self.marked()
            self.push({})
            self.set_items(items)
        elif code == 0x90:  # ADDITEMS
            items = self.marked()
            if type(self.top()) is not set:
                raise ValueError("it adds to something that is not a set")
            self.top().update(self.builder.checked_keys(items))
        elif code == b"0" and self.height > self.floor:  # POP
            self.pop()
        elif code == b"0" or code == b"1":  # POP_MARK
            self.marked()
        elif code == 0x80:  # PROTO
            if self.number(1) > 5:
                raise ValueError("its protocol is unknown")
        elif code == 0x95:  # FRAME
            if self.number(8) > <uint64_t>(len(self.chunk) - self.at + self.unread):
                raise EOFError
        else:
            self.push(self.value(code))
        return 0

    cdef object value(self, unsigned char code):
        """The opcodes that push one value."""
        cdef StandIn stand_in
        if code == b"h" or code == b"j":  # BINGET, LONG_BINGET
            return self.get(self.number(1 if code == b"h" else 4))
        elif code == b"K" or code == b"M":  # BININT1, BININT2
            return self.number(1 if code == b"K" else 2)
        elif code == b"J":  # BININT
            return <int32_t>self.number(4)
        elif code == b"G":  # BINFLOAT
            return PyFloat_Unpack8(<const char*>self.take(8), 0)
        elif code == 0x8a or code == 0x8b:  # LONG1, LONG4
            return int.from_bytes(self.counted(1 if code == 0x8a else 4), "little", signed=True)
        elif code == b"C" or code == b"B" or code == 0x8e:  # SHORT_BINBYTES, BINBYTES, BINBYTES8
            return self.binary(1 if code == b"C" else 4 if code == b"B" else 8)
        elif code == 0x96:  # BYTEARRAY8
            data = self.binary(8)
            return bytearray(data) if type(data) is bytes else data
        elif code == 0x8c or code == b"X" or code == 0x8d:  # SHORT_BINUNICODE, BINUNICODE, BINUNICODE8
            return self.text(1 if code == 0x8c else 4 if code == b"X" else 8)
        elif code == b"U" or code == b"T":  # SHORT_BINSTRING, BINSTRING
            return self.counted(1 if code == b"U" else 4).decode("ascii")
        elif code == b"N":  # NONE
            return None
        elif code == 0x88 or code == 0x89:  # NEWTRUE, NEWFALSE
            return code == 0x88
        elif code == b")":  # EMPTY_TUPLE
            return ()
        elif code == b"]":  # EMPTY_LIST
            return []
        elif code == b"}":  # EMPTY_DICT
            return {}
        elif code == 0x8f:  # EMPTY_SET
            return set()
        elif code == 0x85:  # TUPLE1
            return (self.pop(),)
        elif code == 0x86:  # TUPLE2
            last = self.pop()
            return self.pop(), last
        elif code == 0x87:  # TUPLE3
            last = self.pop()
            middle = self.pop()
            return self.pop(), middle, last
        elif code == b"t":  # TUPLE
            return tuple(self.marked())
        elif code == b"l":  # LIST
            return self.marked()
        elif code == 0x91:  # FROZENSET
            return frozenset(self.builder.checked_keys(self.marked()))
        elif code == b"2":  # DUP
            return self.top()
        elif code == b"R" or code == 0x81 or code == 0x92:  # REDUCE, NEWOBJ, NEWOBJ_EX
            if code == 0x92 and self.pop():
                self.builder.admit_keywords()
            arguments = self.pop()
            called = self.pop()
            stand_in = <StandIn?>(called if type(called) is StandIn else self.builder.stand_in_for(called))
            if stand_in is None or type(arguments) is not tuple:
                raise ValueError("it makes a call that is not one")
            function = stand_in.call if code == b"R" else stand_in.new
            if function is None:
                raise Refusal("calls a class in a way of its own")
            return function(*<tuple>arguments)
        elif code == 0x93:  # STACK_GLOBAL
            name = self.pop()
            module = self.pop()
            if type(module) is not str or type(name) is not str:
                raise ValueError("a global's name is not text")
            return self.builder.find(module, name)
        elif code == b"Q":  # BINPERSID
            return self.builder.persistent(self.pop())
        return self.spelled_value(code)

    cdef object spelled_value(self, unsigned char code):
        """The opcodes whose argument is a line of text."""
        if code not in b"cigILFVS":
            raise ValueError(f"the opcode {code:#x} is unknown, or refers to data outside the file")
        line = self.line()
        if code == b"c" or code == b"i":  # GLOBAL, INST
            found = self.builder.find(line.decode(), self.line().decode())
            return found if code == b"c" else found.call(*self.marked())
        elif code == b"g":  # GET
            return self.get(int(line))
        elif code == b"I" and line in (b"00", b"01"):  # INT, as a bool
            return line == b"01"
        elif code == b"I" or code == b"L":  # INT, LONG
            return int(line.removesuffix(b"L"))
        elif code == b"F":  # FLOAT
            return float(line)
        elif code == b"V":  # UNICODE
            return line.decode("raw-unicode-escape")
        if len(line) < 2 or line[:1] != line[-1:] or line[:1] not in b"\"'":  # STRING
            raise ValueError("a string lacks its quotes")
        return codecs.escape_decode(line[1:-1])[0].decode("ascii")
