cdef extern from "pages.h" nogil:
    void* map_zeros "rdb_map_zeros" (size_t size, size_t huge_page)
    void* map_temporary_file "rdb_map_temporary_file" (char* name, size_t size)
    void* map_file "rdb_map_file" (int fd, size_t size)
    void unmap "rdb_unmap" (void* data, size_t size)
    void set_read_ahead "rdb_set_read_ahead" (void* data, size_t size, bint on)
    int load_pages "rdb_load_pages" (const char* start, size_t size)
    void ask_for_pages "rdb_ask_for_pages" (const char* start, size_t size)
    long disk_faults "rdb_disk_faults" ()
