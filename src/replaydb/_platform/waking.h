/* Wake-up calls, of one byte each, over a socket that does not block. */
#pragma once
#include <errno.h>

#ifdef _WIN32
static inline int rdb_wake_and_listen(int line, int process, int wake, int milliseconds) { return -ENOSYS; }
#else
#include <poll.h>
#include <sys/socket.h>

/* Sends a call if `wake`, and then takes those that have come. Returns how many, or an errno negated.
 * `process` becomes readable when the other end dies, or is -1. So is `milliseconds`, to wait for ever. */
static inline int rdb_wake_and_listen(int line, int process, int wake, int milliseconds) {
    struct pollfd watched[2] = {{line, POLLIN, 0}, {process, POLLIN, 0}};
    char calls[64];
    /* A full socket has calls enough, and `poll` reports one that has closed. */
    if (wake && send(line, "!", 1, MSG_NOSIGNAL) < 0 && errno != EAGAIN && errno != EPIPE &&
        errno != ECONNRESET && errno != ENOTCONN)
        return -errno;
    int ready = poll(watched, 2, milliseconds);
    if (ready <= 0) return ready == 0 || errno == EINTR ? 0 : -errno;
    if (!watched[0].revents) return -ECONNRESET;
    ssize_t heard = recv(line, calls, sizeof calls, 0);
    if (heard >= 0) return heard ? (int)heard : -ECONNRESET;
    return errno == EAGAIN ? 0 : errno == ENOTCONN ? -ECONNRESET : -errno;
}
#endif
