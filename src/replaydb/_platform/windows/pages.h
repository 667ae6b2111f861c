/* Pages, by VirtualAlloc and views of files. posix/pages.h says what each function does. */
#pragma once
#include <io.h>
#include <string.h>

#include "api.h"
#include "views.h"

#include <psapi.h>

enum { RDB_LOAD_BYTES = 256 << 10, RDB_NAME_TRIES = 100 };

static inline void rdb_unmap(void *data, size_t size) {
    rdb_view *view = rdb_find_view(data, 1);
    if (view) rdb_close_view(view);
    else VirtualFree(data, 0, MEM_RELEASE);
}

/* Large pages need a privilege that users do not have, so there is nothing to align for. */
static inline void *rdb_map_zeros(size_t size, size_t huge_page) {
    void *data = VirtualAlloc(NULL, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
    if (!data) errno = ENOMEM;
    return data;
}

static inline HANDLE rdb_create_temporary_file(char *name) {
    static const char letters[] = "0123456789abcdefghijklmnopqrstuv";
    char *ending = name + strlen(name) - 6;
    for (int tries = 0; tries < RDB_NAME_TRIES; tries++) {
        LARGE_INTEGER now;
        QueryPerformanceCounter(&now);
        for (int i = 0; i < 6; i++) ending[i] = letters[(now.QuadPart + tries) >> 5 * i & 31];
        wchar_t *path = rdb_wide_path(name);
        if (!path) break;
        DWORD flags = FILE_ATTRIBUTE_TEMPORARY | FILE_FLAG_DELETE_ON_CLOSE;
        HANDLE file = CreateFileW(path, GENERIC_READ | GENERIC_WRITE, 0, NULL, CREATE_NEW, flags, NULL);
        int code = rdb_last_errno();
        free(path);
        errno = code;
        if (file != INVALID_HANDLE_VALUE || code != EEXIST) return file;
    }
    return INVALID_HANDLE_VALUE;
}

/* The file has a name until it is unmapped, or the process ends. Growing it reserves its blocks. */
static inline void *rdb_map_temporary_file(char *name, size_t size) {
    HANDLE file = rdb_create_temporary_file(name);
    return file == INVALID_HANDLE_VALUE ? NULL : rdb_open_view(file, size, 1);
}

/* `size` cannot go beyond the file's end. The descriptor is Python's: both use the one Universal C Runtime. */
static inline void *rdb_map_file(int fd, size_t size) {
    HANDLE process = GetCurrentProcess(), own;
    if (fd < 0 || !size) {
        errno = fd < 0 ? EBADF : EINVAL;
        return NULL;
    }
    if (DuplicateHandle(process, (HANDLE)_get_osfhandle(fd), process, &own, 0, FALSE, DUPLICATE_SAME_ACCESS))
        return rdb_open_view(own, size, 0);
    errno = rdb_last_errno();
    return NULL;
}

static inline void rdb_set_read_ahead(void *data, size_t size, int on) {}

/* Reads them from the file, whose cache the view shares: there a bad sector is an error, and not a crash. */
static inline int rdb_load_pages(const char *start, size_t size) {
    rdb_view *view = size ? rdb_find_view(start, 0) : NULL;
    if (!view) return 0;
    char *unused = malloc(size < RDB_LOAD_BYTES ? size : RDB_LOAD_BYTES);
    int code = unused ? 0 : ENOMEM;
    for (size_t at = start - view->data, end = at + size; at < end && !code; at += RDB_LOAD_BYTES) {
        DWORD wanted = (DWORD)(end - at < RDB_LOAD_BYTES ? end - at : RDB_LOAD_BYTES), got;
        OVERLAPPED where = {0};
        where.Offset = (DWORD)at;
        where.OffsetHigh = (DWORD)(at >> 32);
        if (!ReadFile(view->file, unused, wanted, &got, &where) || got < wanted) code = EIO;
    }
    free(unused);
    return code;
}

static inline void rdb_ask_for_pages(const char *start, size_t size) {
    WIN32_MEMORY_RANGE_ENTRY range = {(void *)start, size};
    PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0);
}

/* Windows counts faults that needed no disk too, so some warm batches are asked for in vain. */
static inline long rdb_disk_faults(void) {
    PROCESS_MEMORY_COUNTERS counters;
    return K32GetProcessMemoryInfo(GetCurrentProcess(), &counters, sizeof counters) ? (long)counters.PageFaultCount : -1;
}
