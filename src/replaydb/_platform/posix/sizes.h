/* Sizes, looked up from an open folder. */
#pragma once
#include <errno.h>
#include <stdint.h>
#include <sys/stat.h>

/* Or its errno, negated. */
static inline int64_t rdb_size_in(int folder, const char *name) {
    struct stat status;
    return fstatat(folder, name, &status, 0) == 0 ? status.st_size : -errno;
}
