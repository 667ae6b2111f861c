"""The schema as C tables. `replaydb._store.format.plan` decides every offset and checks every limit."""

cimport cython
from libc.stdlib cimport free

from replaydb._kernels.memory.arena cimport grow

from replaydb._images.coder import Form

cnp.import_array()


@cython.final
cdef class Column:
    def __cinit__(self, spec, convert, decode, defaults):
        """`defaults(rows)` stands for the field in a call that leaves it out. None if none may."""
        self.name, self.index, self.dtype = spec.name, spec.index, spec.dtype
        self.ndim = len(spec.shape)
        if self.ndim > MAX_DIMS:
            raise ValueError("too many axes")
        for axis, length in enumerate(spec.shape):
            self.shape[axis] = -1 if length is None else length
            self.ragged_dims += length is None
        self.kind = OBJECT if spec.dtype.hasobject else RAGGED if self.ragged_dims else FIXED
        self.size, self.offset, self.mutable_offset = spec.size, spec.offset, spec.mutable_offset
        self.in_heap, self.is_next, self.is_paired = spec.in_heap, spec.is_next, spec.is_compared
        self.compress, self.family, self.pixel_size = spec.compress, spec.family, spec.pixel_size
        self.frames, self.frame_size, self.outer = spec.frames, spec.size // spec.frames, spec.outer
        self.convert, self.decode, self.defaults, self.group = convert, decode, defaults, spec.group
        self.spec, self.coder = spec, spec.coder
        if self.coder is not None:
            self.form = Form(self.coder.geometry, self.coder.geometry)

    def read_as(self, shown, stored=None):
        """For `gather`: its pictures in another geometry or, with None, as the frames of a lossy field."""
        cdef Column other = Column(self.spec, self.convert, self.decode, self.defaults)
        other.stored, other.form = self.stored or self, Form(stored or self.coder.geometry, shown)
        return other


@cython.final
cdef class Node:
    """One dict of a row. It remembers the last call's keys, which are nearly always the next call's."""

    def __cinit__(self, dict tree, list columns, str name):
        self.name = name
        self.positions = {key: position for position, key in enumerate(tree)}
        self.children = [
            Node(child, columns, f"{name}{key}/") if isinstance(child, dict) else columns[child]
            for key, child in tree.items()
        ]
        self.seen_keys, self.seen_children = list(tree), list(self.children)
        self.has_defaults = any([
            (<Node>child).has_defaults if type(child) is Node else (<Column>child).defaults is not None
            for child in self.children
        ])


cdef Flag flag_of(object spec) except *:
    return Flag(
        spec.column, spec.kind, spec.size, spec.elements, spec.mask, spec.largest, spec.negated, spec.by_member
    )


@cython.final
cdef class Layout:
    def __cinit__(self, plan, list columns):
        cdef Column column
        self.plan, self.columns = plan, columns
        self.root = Node(plan.tree, columns, "")
        self.root.complete, self.root.always_completes = plan.completer, plan.teams.has_presence
        self.width, self.group_widths, self.mutable_width = plan.width, plan.group_widths, sum(plan.group_widths)
        self.carried_bytes = plan.carried_bytes
        self.heap_current, self.heap_following, self.mutable_columns = [], [], []
        grow(&self.copies, 0, len(columns) * sizeof(Copy))
        grow(&self.pairs, 0, len(columns) * sizeof(Pair))
        for column in columns:
            self.has_pairs |= column.is_paired
            if column.mutable_offset >= 0:
                self.mutable_columns.append(column)
            if column.in_heap:
                (self.heap_following if column.is_next else self.heap_current).append(column)
                self.has_heap = True
                self.families = max(self.families, column.family + 1)
                self.most_frames = max(self.most_frames, column.frames)
            elif column.offset >= 0:
                self.copies[self.copy_count] = Copy(column.index, column.offset, column.size)
                self.copy_count += 1
        self.casts = []
        for current, following, dtype in plan.comparisons:
            column = columns[current]
            size = column.size // column.dtype.itemsize * dtype.itemsize
            self.pairs[self.pair_count] = Pair(
                self._as(columns[current], dtype), self._as(columns[following], dtype), self.pair_bytes, size
            )
            self.pair_count += 1
            self.pair_bytes += size
            self.has_pairs = True
        grow(&self.flags, 0, len(plan.teams.row_flags) * sizeof(Flag))
        for flag in plan.teams.row_flags:
            self.flags[self.flag_count] = flag_of(flag)
            self.flag_count += 1

    cdef int _as(self, Column column, dtype) except -1:
        """The position of a column's values in that dtype. Those that need a cast follow the columns."""
        if column.dtype == dtype:
            return column.index
        if (column, dtype) not in self.casts:
            self.casts.append((column, dtype))
        return len(self.columns) + self.casts.index((column, dtype))

    def __dealloc__(self):
        free(self.copies)
        free(self.pairs)
        free(self.flags)
