cdef extern from "helpers.h" nogil:
    void run_with_help "rdb_run_with_help" (void (*work)(void*) noexcept nogil, void* context, int count)
    Py_ssize_t take "rdb_take" (Py_ssize_t* counter, Py_ssize_t amount)
    void alert_helpers "rdb_alert_helpers" (int count)
    void prepare_helpers "rdb_prepare_helpers" ()
