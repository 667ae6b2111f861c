"""Byte-level transforms of one frame. Decoders trust nothing but the sizes that they are given."""

from libc.stdint cimport uint8_t, uint64_t
from libc.string cimport memcpy

from replaydb._kernels.native cimport copy, load64, store64


cdef Py_ssize_t encode_sparse(
    char* target, const char* frame, const char* key, Py_ssize_t size, Py_ssize_t budget
) noexcept nogil:
    """Writes 9 bytes per differing word: how many words to advance, then the word.

    Returns the length, or -1 past `budget`. `target` holds `budget + 9` bytes, and `size` is at least 8.
    A last, partial word is taken to end with the frame.
    """
    cdef Py_ssize_t word, at, length = 0, previous = 0
    cdef uint64_t value
    for word in range((size + 7) // 8):
        at = min(word * 8, size - 8)
        value = load64(frame + at)
        if value != load64(key + at) or word - previous == 255:
            target[length] = <char>(word - previous)
            store64(target + length + 1, value)
            length += 9
            previous = word
            if length > budget:
                return -1
    return length


cdef bint patch_sparse(char* frame, Py_ssize_t size, const char* patch, Py_ssize_t patch_size) noexcept nogil:
    cdef Py_ssize_t i, at = 0
    if patch_size % 9 or size < 8:
        return False
    for i in range(0, patch_size, 9):
        at += 8 * <uint8_t>patch[i]
        if at >= size:
            return False
        store64(frame + min(at, size - 8), load64(patch + i + 1))
    return True


cdef void to_planes(char* target, const char* source, Py_ssize_t size, Py_ssize_t stride) noexcept nogil:
    """Neighbouring pixels, and the high bytes of neighbouring floats, differ little."""
    cdef Py_ssize_t plane, i, count = size // stride
    cdef uint8_t previous
    for plane in range(stride):
        previous = 0
        for i in range(count):
            target[plane * count + i] = <char>(<uint8_t>source[i * stride + plane] - previous)
            previous = source[i * stride + plane]
    memcpy(target + count * stride, source + count * stride, size % stride)


cdef void from_planes(char* target, const char* source, Py_ssize_t size, Py_ssize_t stride) noexcept nogil:
    cdef Py_ssize_t plane, i, count = size // stride
    cdef uint8_t total
    for plane in range(stride if count else 0):
        total = 0
        for i in range(count):
            total += <uint8_t>source[plane * count + i]
            target[i * stride + plane] = <char>total
    memcpy(target + count * stride, source + count * stride, size % stride)


cdef void split_frames(
    char* target, const char* value, Py_ssize_t outer, Py_ssize_t frames, Py_ssize_t inner
) noexcept nogil:
    """Reorders [outer, frames, inner] bytes to [frames, outer, inner]."""
    cdef Py_ssize_t i, frame
    if inner == 1 and frames == 4:  # Channel-last Atari, in a form that compilers vectorise.
        split_four(target, target + outer, target + 2 * outer, target + 3 * outer, value, outer)
        return
    for frame in range(frames):
        for i in range(outer):
            copy(target + (frame * outer + i) * inner, value + (i * frames + frame) * inner, inner)


cdef void join_frames(
    char* value, const char* source, Py_ssize_t outer, Py_ssize_t frames, Py_ssize_t inner
) noexcept nogil:
    cdef Py_ssize_t i, frame
    if inner == 1 and frames == 4:
        join_four(value, source, source + outer, source + 2 * outer, source + 3 * outer, outer)
        return
    for frame in range(frames):
        for i in range(outer):
            copy(value + (i * frames + frame) * inner, source + (frame * outer + i) * inner, inner)


cdef void join_colours(char* value, const char** frames, Py_ssize_t count, Py_ssize_t pixels) noexcept nogil:
    """`join_frames` for three or four frames of 3-byte pixels, each read where it lies."""
    if count == 3:  # Constants let the inner loop unroll.
        join_pixels(value, frames, 3, pixels)
    else:
        join_pixels(value, frames, 4, pixels)


cdef extern from * nogil:
    """
    static void split_four(char *__restrict a, char *__restrict b, char *__restrict c, char *__restrict d,
                           const char *__restrict value, Py_ssize_t count) {
        for (size_t i = 0; i < (size_t)count; i++) {
            a[i] = value[4 * i]; b[i] = value[4 * i + 1]; c[i] = value[4 * i + 2]; d[i] = value[4 * i + 3];
        }
    }
    static void join_four(char *__restrict value, const char *a, const char *b, const char *c, const char *d,
                          Py_ssize_t count) {
        for (size_t i = 0; i < (size_t)count; i++) {
            value[4 * i] = a[i]; value[4 * i + 1] = b[i]; value[4 * i + 2] = c[i]; value[4 * i + 3] = d[i];
        }
    }
    /* Moves each pixel as 4 bytes, of which the next move overwrites the last. */
    static inline void join_pixels(char *value, const char **frames, size_t count, size_t pixels) {
        const char *from[4];
        size_t last = pixels - 1;
        memcpy(from, frames, count * sizeof(char *));
        #ifdef __GNUC__
        #pragma GCC unroll 4
        #endif
        for (size_t i = 0; i < last; i++)
            for (size_t f = 0; f < count; f++) memcpy(value + 3 * (i * count + f), from[f] + 3 * i, 4);
        for (size_t f = 0; f < count; f++) memcpy(value + 3 * (last * count + f), from[f] + 3 * last, 3);
    }
    """
    void join_pixels(char* value, const char** frames, size_t count, size_t pixels)
    void split_four(char* a, char* b, char* c, char* d, const char* value, Py_ssize_t count)
    void join_four(char* value, const char* a, const char* b, const char* c, const char* d, Py_ssize_t count)
