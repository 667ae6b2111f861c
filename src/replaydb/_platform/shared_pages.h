/* Memory with no name, which processes share by its descriptor. */
#pragma once
#include <errno.h>
#ifdef _WIN32
#include <process.h>
#include <stddef.h>

static inline int rdb_create_shared(void) { errno = ENOSYS; return -1; }
static inline void *rdb_map_shared(int fd, size_t size) { errno = ENOSYS; return NULL; }
static inline void rdb_discard_shared(void *start, size_t size) {}
static inline void rdb_unmap_shared(void *data, size_t size) {}
static inline void rdb_close_shared(int fd) {}
static inline int rdb_process_id(void) { return _getpid(); }
#else
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/syscall.h>
#elif defined(__APPLE__)
#include <mach/vm_inherit.h>
#endif

/* Returns a memfd that only this user can open again; or -1, and sets errno. See also shared_objects.py. */
static inline int rdb_create_shared(void) {
#ifdef __linux__
    /* Straight to the kernel, since an old C library has no memfd_create. 1 is MFD_CLOEXEC. */
    int fd = (int)syscall(SYS_memfd_create, "replaydb", 1U);
    if (fd < 0 || fchmod(fd, 0600) == 0) return fd;
    int code = errno;
    close(fd);
    errno = code;
#else
    errno = ENOSYS;
#endif
    return -1;
}

/* Grows it to `size` if it is smaller. A forked child does not inherit the mapping. NULL sets errno. */
static inline void *rdb_map_shared(int fd, size_t size) {
    struct stat status;
    if (fstat(fd, &status) || (status.st_size < (off_t)size && ftruncate(fd, size))) return NULL;
    void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (data == MAP_FAILED) return NULL;
#ifdef __linux__
    madvise(data, size, MADV_DONTFORK);  /* An orphaned child would keep the memory in use. */
#elif defined(__APPLE__)
    minherit(data, size, VM_INHERIT_NONE);
#endif
    return data;
}

/* Frees whole pages for every process. They stay mapped, and hold anything until they are written. */
static inline void rdb_discard_shared(void *start, size_t size) {
#ifdef __linux__
    madvise(start, size, MADV_REMOVE);
#elif defined(__APPLE__)
    madvise(start, size, MADV_FREE);
#endif
}

static inline void rdb_unmap_shared(void *data, size_t size) { munmap(data, size); }
static inline void rdb_close_shared(int fd) { close(fd); }
static inline int rdb_process_id(void) { return getpid(); }
#endif
