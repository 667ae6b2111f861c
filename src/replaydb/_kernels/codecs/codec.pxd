# A heap blob is 8-aligned: u32 payload size, u32 `argument << CODEC_BITS | codec`, the payload.
cdef enum:
    HEADER = 8
    CODEC_BITS = 4
    MAX_ARGUMENT = (1 << 28) - 1
    MAX_VALUE = 1 << 30

cdef enum Codec:
    RAW = 0
    SPARSE = 1  # The words that differ from a raw key frame, `argument` words back.
    ZSTD = 2
    ZSTD_PLANES = 3  # Zstandard of byte planes `argument` apart, each as differences.
    ZSTD_KEYED = 4  # Zstandard with a key frame, `argument` words back, as its dictionary.
    FRAME = 5  # Of a lossy field: a `Frame`'s identity, and then its payload.
    FRAME_KEYED = 6  # The same, with its key `argument` words back.

cdef enum:
    IDENTITY_BYTES = 8

cdef inline bint has_key(int codec) noexcept nogil:
    return codec == SPARSE or codec == ZSTD_KEYED or codec == FRAME_KEYED

cdef Py_ssize_t encode_sparse(
    char* target, const char* frame, const char* key, Py_ssize_t size, Py_ssize_t budget
) noexcept nogil
cdef bint patch_sparse(char* frame, Py_ssize_t size, const char* patch, Py_ssize_t patch_size) noexcept nogil
cdef void to_planes(char* target, const char* source, Py_ssize_t size, Py_ssize_t stride) noexcept nogil
cdef void from_planes(char* target, const char* source, Py_ssize_t size, Py_ssize_t stride) noexcept nogil
cdef void split_frames(
    char* target, const char* value, Py_ssize_t outer, Py_ssize_t frames, Py_ssize_t inner
) noexcept nogil
cdef void join_frames(
    char* value, const char* source, Py_ssize_t outer, Py_ssize_t frames, Py_ssize_t inner
) noexcept nogil
cdef void join_colours(char* value, const char** frames, Py_ssize_t count, Py_ssize_t pixels) noexcept nogil
