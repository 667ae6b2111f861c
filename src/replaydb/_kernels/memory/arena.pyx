"""Where bytes live: private blocks, scratch files and mapped segment files.

A region is freed when its last reference goes, so a checkpoint thread can hold on to bytes that the
buffer has since evicted.
"""

import os

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from libc.errno cimport errno
from libc.stdint cimport int64_t, uintptr_t
from libc.stdlib cimport free, malloc, realloc
from libc.string cimport memset

from replaydb._kernels.native cimport touch
from replaydb._platform.clock cimport nanoseconds
from replaydb._platform.pages cimport (
    ask_for_pages,
    disk_faults,
    load_pages,
    map_file,
    map_temporary_file,
    map_zeros,
    set_read_ahead,
    unmap,
)

cdef enum:
    SMALLEST_BLOCK = 512
    SMALLEST_SHARE = 32 << 10
    SMALLEST_MAPPING = 1 << 20  # Less comes from malloc: a process may hold only so many mappings.
    LARGEST_SCRATCH_BLOCK = 256 << 20
    LARGEST_SCRATCH_PAGE = 4 << 20
    DISK_READ_NANOSECONDS = 25000  # Longer than a few cache misses, shorter than any disk.

cdef long known_faults = 0


cdef class Region:
    """Bytes at a fixed address, seen from Python as a read-only buffer."""

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.size, 1, flags)


@cython.final
@cython.no_gc
cdef class Block(Region):
    def __dealloc__(self):
        if self.page is not None:
            self.page.shared -= self.size
        if self.data == NULL or self.page is not None:
            return
        if self.arena.huge_page.page == <void*>self:
            self.arena.huge_page.page = NULL
        if self.arena.scratch_page.page == <void*>self:
            self.arena.scratch_page.page = NULL
        self.arena.turnover += self.size
        if self.for_log:
            self.arena.log_bytes -= self.size
        elif not self.in_file:
            self.arena.side_bytes -= self.size
        if not self.mapped:
            free(self.allocation)
        elif self.for_log and not self.in_file and self.size <= self.arena.max_block:
            # A full buffer frees a block for each that it needs: reuse saves the page faults.
            if self.arena.spare != NULL:
                unmap(self.arena.spare, self.arena.spare_size)
            self.arena.spare, self.arena.spare_size = self.data, self.size
        else:
            unmap(self.data, self.size)


@cython.final
cdef class Arena:
    """Hands out and counts one buffer's blocks. Past the limits they are files in `scratch`, if given."""

    def __cinit__(self, max_block, log_limit=0, side_limit=0, scratch=None):
        self.max_block, self.log_limit, self.side_limit = max_block, log_limit, side_limit
        self.alarm = 1 << 62
        if scratch:
            self.scratch_template = os.fsencode(os.path.join(scratch, "scratch-XXXXXX"))

    def __dealloc__(self):
        if self.spare != NULL:
            unmap(self.spare, self.spare_size)

    cdef Block log_block(self, Py_ssize_t held, Py_ssize_t needed):
        """Blocks grow with what the log holds, so that small partitions stay small."""
        cdef bint in_file = self.scratch_template is not None and self.log_bytes > self.log_limit
        cdef Py_ssize_t size = max(held // 8, min(held // 4, SMALLEST_SHARE), SMALLEST_BLOCK)
        if size > SMALLEST_MAPPING:  # Few sizes, so that the spare block fits.
            size -= size % (HUGE_PAGE if size > HUGE_PAGE else SMALLEST_MAPPING)
        size = min(size, LARGEST_SCRATCH_BLOCK if in_file else self.max_block)
        if needed > size // 8:
            size = max(size // needed, 1) * needed
        if needed <= SMALLEST_SHARE <= size < HUGE_PAGE and self.log_bytes > 8 * HUGE_PAGE and not in_file:
            return self._share_of_huge_page(size)
        return self.allocate(size, in_file and size >= SMALLEST_MAPPING, True)

    cdef Block _share_of_huge_page(self, Py_ssize_t size):
        """Many middling partitions on small pages would cost a page walk for every row sampled."""
        if self.huge_page.page == NULL or self.huge_page.cut + SMALLEST_SHARE > HUGE_PAGE:
            page = self.allocate(HUGE_PAGE, False, True)
            self.huge_page = Cutting(<void*>page, 0)
        return cut_share(&self.huge_page, min(size, HUGE_PAGE - self.huge_page.cut))

    cdef Block _share_of_scratch_page(self, Py_ssize_t size, Py_ssize_t page_size):
        """A file for each of many small partitions would use up the process's mappings."""
        if self.scratch_page.page == NULL or self.scratch_page.cut + size > page_size:
            page = self.allocate(page_size, True, False)
            self.scratch_page = Cutting(<void*>page, 0)
        return cut_share(&self.scratch_page, size)

    cdef Block side_block(self, Py_ssize_t size):
        """A block of zeros, aligned to a cache line, for priorities or an index.

        These get more memory than mutable values do: in a file, each scattered write would be a page fault.
        """
        return self._zeros(size, 8 * self.side_limit)

    cdef Block mutable_block(self, Py_ssize_t size):
        return self._zeros(size, self.side_limit)

    cdef Block _zeros(self, Py_ssize_t size, Py_ssize_t limit):
        cdef bint in_file = self.scratch_template is not None and self.side_bytes + size > limit
        cdef Py_ssize_t page_size = min(self.side_limit, LARGEST_SCRATCH_PAGE)
        size = max(size, 1)
        if in_file and size <= page_size // 4:
            return self._share_of_scratch_page(size, page_size)
        cdef Block block = self.allocate(size, in_file, False)
        if not block.mapped:
            memset(block.data, 0, size)
        return block

    cdef Block allocate(self, Py_ssize_t size, bint in_file, bint for_log):
        cdef Block block = Block.__new__(Block)
        cdef void* data = NULL
        block.arena, block.size, block.in_file, block.for_log = self, size, in_file, for_log
        block.mapped = in_file or size >= SMALLEST_MAPPING
        if in_file:
            data = map_scratch_file(self.scratch_template, size)
            self.has_files = True
        elif not block.mapped:
            # Not posix_memalign: glibc's cannot reuse a freed block for one of the same size.
            block.allocation = malloc(size + 63)
            if block.allocation == NULL:
                raise MemoryError
            data = <char*>block.allocation + -<uintptr_t>block.allocation % 64
        elif for_log and self.spare != NULL and self.spare_size == size:
            data, self.spare = self.spare, NULL
        else:
            data = map_huge_pages(size)
        block.data = <char*>data
        self.turnover += size
        if for_log:
            self.log_bytes += size
        elif not in_file:
            self.side_bytes += size
        return block


cdef Block cut_share(Cutting* cutting, Py_ssize_t size):
    cdef Block share = Block.__new__(Block)
    share.page = <Block>cutting.page
    share.data, share.size, share.mapped = share.page.data + cutting.cut, size, True
    share.page.shared += size
    cutting.cut += (size + 63) // 64 * 64
    return share


cdef void* map_huge_pages(Py_ssize_t size) except NULL:
    cdef void* data = map_zeros(size, HUGE_PAGE)
    if data == NULL:
        raise MemoryError(f"no memory for {size:,} more bytes; a buffer with a path can outgrow RAM")
    return data


cdef void* map_scratch_file(bytes template, Py_ssize_t size) except NULL:
    cdef bytearray name = bytearray(template)
    cdef void* data = map_temporary_file(name, size)
    cdef int code = errno
    if data == NULL:
        raise OSError(code, os.strerror(code), os.fsdecode(template))
    return data


@cython.final
@cython.no_gc
cdef class Mapping(Region):
    """A file mapped read-only. Unlike `mmap.mmap` it keeps no descriptor open."""

    def __cinit__(self, int fd, Py_ssize_t size):
        self.data, self.size = <char*>map_file(fd, size), size
        cdef int code = errno
        if self.data == NULL:
            raise OSError(code, os.strerror(code))

    def __dealloc__(self):
        if self.data != NULL:
            unmap(self.data, self.size)

    def load(self, Py_ssize_t offset, Py_ssize_t size, bint read_ahead):
        """Maps a range's pages in. An unreadable sector is an `OSError` and not a signal."""
        if not 0 <= offset <= offset + size <= self.size:
            raise ValueError("range outside the mapping")
        cdef int code
        with nogil:
            if read_ahead:
                set_read_ahead(self.data, self.size, True)
            code = load_pages(self.data + offset, size)
            if read_ahead:
                set_read_ahead(self.data, self.size, False)
        if code:
            raise OSError(code, os.strerror(code))


@cython.final
cdef class Piece(Region):
    """Part of a mapping. With `check_block(number, i)`, each block is checked before it is first used."""

    def __cinit__(
        self, Mapping mapping not None, Py_ssize_t offset, Py_ssize_t size,
        Py_ssize_t block_bytes=1, check_block=None, Py_ssize_t number=0,
    ):
        if not 0 <= offset <= offset + size <= mapping.size or block_bytes < 1:
            raise ValueError("range outside the mapping")
        self.mapping, self.data, self.size = mapping, mapping.data + offset, size
        self.block_bytes, self.check_block, self.number = block_bytes, check_block, number
        if check_block is not None:
            self.unchecked = bytearray(b"\x01") * (size // block_bytes + 1)

    cdef int check(self, const char* start, Py_ssize_t size) except -1:
        cdef Py_ssize_t block, offset = start - self.data
        if self.unchecked is not None and size:
            for block in range(offset // self.block_bytes, (offset + size - 1) // self.block_bytes + 1):
                if self.unchecked[block]:
                    self.check_block(self.number, block)
                    self.unchecked[block] = 0
        return 0


cdef bint waited_for_disk(int64_t* since) noexcept nogil:
    """Whether a page has come from disk since then. Moves `since` to now.

    Asking the disk for a whole batch costs a system call per row, which a warm batch should not pay. So
    readers watch the clock, and only a pause as long as a disk read makes them look further.
    """
    global known_faults
    cdef int64_t before = since[0]
    cdef long faults
    since[0] = nanoseconds()
    if since[0] - before < DISK_READ_NANOSECONDS:
        return False
    faults, known_faults = known_faults, disk_faults()
    return faults != known_faults


cdef void ask_disk_for(const Span* spans, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        if spans[i].size:
            ask_for_pages(spans[i].data, spans[i].size)


cdef void read_ahead(const Span* spans, Py_ssize_t count) noexcept:
    """If any of a batch is on disk, asks for all of it at once."""
    cdef Py_ssize_t i, done = 0, stop
    cdef int64_t since = nanoseconds()
    while done < count:
        stop = next_look(done, count)
        for i in range(done, stop):
            if spans[i].size:
                touch(spans[i].data + spans[i].size // 2)
        if waited_for_disk(&since):
            with nogil:
                ask_disk_for(spans, count)
            return
        done = stop


cdef int grow(void* pointer, Py_ssize_t old_bytes, Py_ssize_t new_bytes) except -1:
    """Reallocates the array that `pointer` points to, and zeroes the new part."""
    cdef char* grown = <char*>realloc((<void**>pointer)[0], max(new_bytes, 1))
    if grown == NULL:
        raise MemoryError
    memset(grown + old_bytes, 0, new_bytes - old_bytes)
    (<void**>pointer)[0] = grown
    return 0
