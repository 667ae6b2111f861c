/* What `share()` needs from Linux. Elsewhere this compiles, and the calls fail.
 *
 * They go straight to the kernel: a Python built for an old C library, as conda-forge's is, has neither
 * os.memfd_create nor os.pidfd_open, whatever the kernel can do.
 */
#pragma once
#include <errno.h>

#ifdef __linux__
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434  /* Headers before Linux 5.3 lack it. */
#endif
#define RDB_MFD_CLOEXEC 1U

#define rdb_create_memory(label) ((int)syscall(SYS_memfd_create, (label), RDB_MFD_CLOEXEC))
#define rdb_open_process(pid) ((int)syscall(SYS_pidfd_open, (pid), 0U))
#define rdb_keep_from_children(address, size) madvise((address), (size), MADV_DONTFORK)
#define rdb_free_pages(address, size) madvise((address), (size), MADV_REMOVE)
#else
#define rdb_create_memory(label) (errno = ENOSYS, -1)
#define rdb_open_process(pid) (errno = ENOSYS, -1)
#define rdb_keep_from_children(address, size) ((void)0)
#define rdb_free_pages(address, size) ((void)0)
#endif
