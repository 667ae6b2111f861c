/* Pages, by mmap. The comments here say what each function does on every system. */
#pragma once
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

static inline size_t rdb_page_size(void) { return (size_t)sysconf(_SC_PAGESIZE); }

static inline void rdb_unmap(void *data, size_t size) { munmap(data, size); }

/* Private zeros, which start at a multiple of `huge_page` and are on huge pages where there are any. */
static inline void *rdb_map_zeros(size_t size, size_t huge_page) {
    size_t page = rdb_page_size(), length = (size + page - 1) / page * page;
    char *found = mmap(NULL, length + huge_page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (found == MAP_FAILED) return NULL;
    size_t lead = -(uintptr_t)found % huge_page;
    if (lead) munmap(found, lead);
    munmap(found + lead + length, huge_page - lead);
#ifdef MADV_HUGEPAGE
    madvise(found + lead, length, MADV_HUGEPAGE);
#endif
    return found + lead;
}

/* Gives a file real blocks, so that writing through a mapping cannot find the disk full. Returns an errno. */
static inline int rdb_allocate_file(int fd, off_t size) {
#ifdef __linux__
    int code;
    while ((code = posix_fallocate(fd, 0, size)) == EINTR) {}
    return code;
#else
    static const char zeros[65536];
    for (off_t at = 0; at < size;) {
        ssize_t written = pwrite(fd, zeros, sizeof zeros, at);
        if (written < 0) return errno;
        at += written;
    }
    return 0;
#endif
}

/* Zeros in a new file that goes when it is unmapped. `name` ends in XXXXXX, which is overwritten. */
static inline void *rdb_map_temporary_file(char *name, size_t size) {
    void *data = MAP_FAILED;
    int fd = mkstemp(name);
    if (fd < 0) return NULL;
    unlink(name);
    int code = rdb_allocate_file(fd, size);
    if (code == 0) {
        data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        code = errno;
    }
    close(fd);
    errno = code;
    return data == MAP_FAILED ? NULL : data;
}

/* Read-only, and for reads that are scattered. It does not need the descriptor to stay open. */
static inline void *rdb_map_file(int fd, size_t size) {
    void *data = mmap(NULL, size, PROT_READ, MAP_SHARED, fd, 0);
    if (data == MAP_FAILED) return NULL;
    madvise(data, size, MADV_RANDOM);
    return data;
}

/* Whether reading a page of a mapped file also fetches those after it. */
static inline void rdb_set_read_ahead(void *data, size_t size, int on) {
    madvise(data, size, on ? MADV_NORMAL : MADV_RANDOM);
}

/* Maps pages in, and returns the errno where touching them would have been a SIGBUS. */
static inline int rdb_load_pages(const char *start, size_t size) {
#ifdef __linux__
    size_t lead = (uintptr_t)start % rdb_page_size();
    /* 22 is MADV_POPULATE_READ, which kernels before 5.14 refuse with EINVAL. */
    if (madvise((void *)(start - lead), lead + size, 22) != 0 && (errno == EFAULT || errno == EIO)) return EIO;
#endif
    return 0;
}

/* Has the disk start on these pages, and does not wait for them. */
static inline void rdb_ask_for_pages(const char *start, size_t size) {
    size_t lead = (uintptr_t)start % rdb_page_size();
    madvise((void *)(start - lead), lead + size, MADV_WILLNEED);
}

/* How often the process has had to wait for a page from disk. */
static inline long rdb_disk_faults(void) {
    struct rusage usage;
    return getrusage(RUSAGE_SELF, &usage) == 0 ? usage.ru_majflt : -1;
}
