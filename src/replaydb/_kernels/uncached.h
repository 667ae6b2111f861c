/* Writes records to memory without bringing that memory into the cache.
 *
 * An ordinary store first reads the line that it overwrites, so filling a large buffer moves every byte twice. Here
 * records are put together in a small area that stays in the cache, and leave it as whole lines. Lines leave between
 * one row and the next, so that memory is busy while the processor copies and compares.
 */
#pragma once
#include "columns.h"
#include "processor.h"

enum {
    RDB_MOST_PARTS = 32,
    RDB_LINE = 64,
    RDB_WIDEST = 8192,
    RDB_LAG = 1024,  /* The newest bytes stay in the area: reading them at once would wait for their stores. */
    RDB_AREA = 2 * RDB_WIDEST + RDB_LAG + RDB_LINE,
};

/* Adjacent values of `size` bytes, and where each goes. For a pair, `following` goes there, once `from` is compared. */
typedef struct {
    const char *from, *following;
    size_t offset, size;
} rdb_part;

typedef struct {
    rdb_part copies[RDB_MOST_PARTS], pairs[RDB_MOST_PARTS];
    rdb_part main;  /* The widest pair, of a line at least. Neither it nor its two copies are in those lists. */
    size_t copy_count, pair_count, width, current_at, following_at;
    size_t sent, filled;
    char *to;       /* Where `area[sent]` belongs. */
    char *area;     /* In `room`, at the start of a line. */
    char room[RDB_AREA + RDB_LINE];
} rdb_outflow;

#ifdef RDB_AVX512
/* The copies must cover every byte of a record. `to` is in a block that starts on a line. */
static inline void rdb_open_outflow(rdb_outflow *flow, char *to) {
    flow->area = flow->room + -(uintptr_t)flow->room % RDB_LINE;
    flow->sent = 0, flow->filled = (uintptr_t)to % RDB_LINE;
    flow->to = to - flow->filled;
    memcpy(flow->area, flow->to, flow->filled);
}

/* Copies and compares the main pair, which completes each record. `whole` lines' worth precede a last, overlapping one. */
RDB_AVX512 __attribute__((always_inline)) static inline void rdb_complete_rows(
    rdb_outflow *flow, size_t first, size_t count, char *const *expected, uint8_t *differs, size_t whole
) {
    const size_t width = flow->width, size = flow->main.size, offset = flow->main.offset, last = size - RDB_LINE;
    const size_t current_at = flow->current_at, following_at = flow->following_at;
    const char *current = flow->main.from + first * size, *following = flow->main.following + first * size;
    const char *line = flow->area + flow->sent;
    char *record = flow->area + flow->filled, *to = flow->to;
    for (size_t i = 0; i < count; i++, record += width, current += size, following += size) {
        char *old = expected[i] + offset;
        const __m512i x_end = _mm512_loadu_si512(current + last), y_end = _mm512_loadu_si512(following + last);
        __m512i differ = _mm512_loadu_si512(old + last) ^ x_end;
        for (size_t at = 0; at < whole * RDB_LINE; at += RDB_LINE) {
            const __m512i x = _mm512_loadu_si512(current + at), y = _mm512_loadu_si512(following + at);
            differ |= _mm512_loadu_si512(old + at) ^ x;
            _mm512_storeu_si512(old + at, y);
            _mm512_storeu_si512(record + current_at + at, x);
            _mm512_storeu_si512(record + following_at + at, y);
        }
        _mm512_storeu_si512(old + last, y_end);
        _mm512_storeu_si512(record + current_at + last, x_end);
        _mm512_storeu_si512(record + following_at + last, y_end);
        if (_mm512_test_epi64_mask(differ, differ)) differs[i] = 1;
        for (; record - line >= RDB_LAG + RDB_LINE; line += RDB_LINE, to += RDB_LINE)
            _mm512_stream_si512((void *)to, _mm512_load_si512(line));
    }
    flow->to = to, flow->sent = line - flow->area, flow->filled = record - flow->area;
}

/* No more rows than fit the area. */
RDB_AVX512
static void rdb_flow_some(rdb_outflow *flow, size_t first, size_t count, char *const *expected, uint8_t *differs) {
    char *records = flow->area + flow->filled;
    for (const rdb_part *part = flow->copies; part < flow->copies + flow->copy_count; part++)
        rdb_scatter(records + part->offset, flow->width, part->from + first * part->size, part->size, count);
    for (const rdb_part *part = flow->pairs; part < flow->pairs + flow->pair_count; part++) {
        const size_t at = first * part->size;
        rdb_compare_and_replace(differs, expected, part->offset, part->from + at, part->following + at, part->size, count);
    }
    const size_t whole = (flow->main.size - 1) / RDB_LINE;
    switch (whole) {  /* A constant lets the compiler unroll the loop. */
        case 1: rdb_complete_rows(flow, first, count, expected, differs, 1); break;
        case 2: rdb_complete_rows(flow, first, count, expected, differs, 2); break;
        case 3: rdb_complete_rows(flow, first, count, expected, differs, 3); break;
        default: rdb_complete_rows(flow, first, count, expected, differs, whole);
    }
}

/* Takes the next records from rows `first` on. `expected` and `differs` are as in `rdb_compare_and_replace`. */
static inline void rdb_flow(rdb_outflow *flow, size_t first, size_t count, char *const *expected, uint8_t *differs) {
    for (size_t done = 0, some; done < count; done += some) {
        memmove(flow->area, flow->area + flow->sent, flow->filled - flow->sent);  /* Under a record, a lag and a line. */
        flow->filled -= flow->sent, flow->sent = 0;
        some = (RDB_AREA - flow->filled) / flow->width;
        some = some < count - done ? some : count - done;
        rdb_flow_some(flow, first + done, some, expected + done, differs + done);
    }
}

/* Writes what is left. Only after this may the records be read. */
static inline void rdb_close_outflow(rdb_outflow *flow) {
    memcpy(flow->to, flow->area + flow->sent, flow->filled - flow->sent);
    _mm_sfence();
}
#else
#define rdb_open_outflow(flow, to) ((void)0)
#define rdb_flow(flow, first, count, expected, differs) ((void)0)
#define rdb_close_outflow(flow) ((void)0)
#endif
