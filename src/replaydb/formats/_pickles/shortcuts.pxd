cdef struct Cursor:
    const unsigned char* at
    const unsigned char* end


cdef object read_numpy_value(Cursor* cursor, list memo, skipped)
