cdef extern from "shared_pages.h" nogil:
    int create_shared "rdb_create_shared" ()
    void* map_shared "rdb_map_shared" (int fd, size_t size)
    void discard_shared "rdb_discard_shared" (void* start, size_t size)
    void unmap_shared "rdb_unmap_shared" (void* data, size_t size)
    void close_shared "rdb_close_shared" (int fd)
    int process_id "rdb_process_id" ()
