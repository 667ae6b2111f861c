"""Noticing that another process has ended."""

import os

from libc.errno cimport errno

cdef extern from *:
    """
    #ifdef __linux__
    #include <sys/syscall.h>
    #include <unistd.h>
    #ifndef SYS_pidfd_open
    #define SYS_pidfd_open 434  /* Headers before Linux 5.3 lack it. */
    #endif
    /* Straight to the kernel: a Python built for an old C library, as conda-forge's is, has no os.pidfd_open. */
    #define rdb_open_process(pid) ((int)syscall(SYS_pidfd_open, (pid), 0U))
    #elif defined(__APPLE__)
    #include <sys/event.h>
    #include <unistd.h>
    /* A kqueue, which `poll` finds readable for as long as nobody takes its one event. Exec closes it. */
    static int rdb_open_process(int pid) {
        struct kevent end;
        EV_SET(&end, pid, EVFILT_PROC, EV_ADD, NOTE_EXIT, 0, NULL);
        int fd = kqueue();
        if (fd < 0 || kevent(fd, &end, 1, NULL, 0, NULL) == 0) return fd;
        int code = errno;
        close(fd);
        errno = code;
        return -1;
    }
    #else
    #define rdb_open_process(pid) (errno = ENOSYS, -1)
    #endif
    """
    int open_process "rdb_open_process" (int pid)


def process_descriptor(int pid):
    """It becomes readable when the process ends."""
    cdef int fd = open_process(pid), code = errno
    if fd < 0:
        raise OSError(code, os.strerror(code))
    return fd
