/* Views of files. Each keeps its file open, and so from being deleted or replaced, until it is unmapped.
 *
 * A view alone does not do that on every file system, and may not survive its file's deletion.
 */
#pragma once
#include "api.h"

typedef struct rdb_view {
    char *data;
    size_t size;
    HANDLE file;
    struct rdb_view *next;
} rdb_view;

static rdb_view *rdb_views;
static SRWLOCK rdb_views_lock = SRWLOCK_INIT;

/* Takes over the handle. A writable view grows the file to `size`. NULL sets errno. */
static inline void *rdb_open_view(HANDLE file, size_t size, int writable) {
    DWORD protection = writable ? PAGE_READWRITE : PAGE_READONLY;
    HANDLE section = CreateFileMappingW(file, NULL, protection, (DWORD)(size >> 32), (DWORD)size, NULL);
    char *data = section ? MapViewOfFile(section, writable ? FILE_MAP_WRITE : FILE_MAP_READ, 0, 0, size) : NULL;
    int code = data ? ENOMEM : rdb_last_errno();
    rdb_view *view = data ? malloc(sizeof(rdb_view)) : NULL;
    if (section) CloseHandle(section);
    if (!view) {
        if (data) UnmapViewOfFile(data);
        CloseHandle(file);
        errno = code;
        return NULL;
    }
    view->data = data;
    view->size = size;
    view->file = file;
    AcquireSRWLockExclusive(&rdb_views_lock);
    view->next = rdb_views;
    rdb_views = view;
    ReleaseSRWLockExclusive(&rdb_views_lock);
    return data;
}

/* The view that holds the address, or NULL. With `forget`, the caller closes it. */
static inline rdb_view *rdb_find_view(const char *address, int forget) {
    AcquireSRWLockExclusive(&rdb_views_lock);
    rdb_view **link = &rdb_views;
    while (*link && (uintptr_t)address - (uintptr_t)(*link)->data >= (*link)->size) link = &(*link)->next;
    rdb_view *view = *link;
    if (view && forget) *link = view->next;
    ReleaseSRWLockExclusive(&rdb_views_lock);
    return view;
}

static inline void rdb_close_view(rdb_view *view) {
    UnmapViewOfFile(view->data);
    CloseHandle(view->file);
    free(view);
}
