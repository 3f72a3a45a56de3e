/* The inner loops, in plain C with no Python in it; __init__.py calls them through ctypes.
 *
 * Ids may be the user's own memory, so each is read once and checked before it indexes anything.
 * Nothing here that keeps state allocates: a loop that runs out of room returns, and Python makes
 * more. The structures are those of recviz/count. */

#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef int64_t i64;
typedef uint64_t u64;
typedef int32_t i32;

#define INLINE static inline __attribute__((always_inline))
#define RARELY(condition) __builtin_expect(!!(condition), 0)
/* Into the second cache, which can wait for more lines at once than the first. */
#define PREFETCH(base, bytes) \
    __builtin_prefetch((const void *)((uintptr_t)(base) + (u64)(bytes)), 0, 2)
/* How many ids ahead memory is asked for: about one trip to DRAM. */
#define AHEAD 32
#define NO_MEMORY (-1)

i64 source_checksum(void) { return SOURCE_CHECKSUM; }

/* The hashes of count/_samplers.py. */

#define SPREAD 0x9E3779B97F4A7C15u

INLINE u64 stir(u64 value) {
    value = (value ^ value >> 32) * 0xBF58476D1CE4E5B9u;
    value = (value ^ value >> 32) * 0x94D049BB133111EBu;
    return value ^ value >> 32;
}

INLINE u64 mix(u64 value) { return stir((value + 1) * SPREAD); }

INLINE int in_sample(u64 row, i64 level) { return !level || !(mix(row) << (64 - level)); }

/* A number is in the even sample if this has its top `level` bits clear. */
INLINE u64 from_top(u64 number) { return (u64)INT64_MAX - number * SPREAD; }

/* A RowStore. Each record starts with its row. `bits` is log2 of the size of a hashed map, and 0
 * for a direct one. */

typedef struct {
    i64 size, capacity, level, rows, bits, width;
    i32 *map;
    char *records;
    u64 *seen;
} Store;

INLINE i64 *record(const Store *s, i64 slot) { return (i64 *)(s->records + slot * s->width); }

INLINE u64 home(const Store *s, u64 row) { return s->bits ? row * SPREAD >> (64 - s->bits) : row; }

/* The entry of the map that has the row's slot, or that would. */
INLINE i32 *entry(const Store *s, u64 row) {
    u64 at = home(s, row);
    if (s->bits)
        while (s->map[at] >= 0 && (u64)*record(s, s->map[at]) != row)
            at = (at + 1) & (((u64)1 << s->bits) - 1);
    return s->map + at;
}

/* Asks for the map's entry for a far id, and for the record of a nearer one. */
INLINE void look_ahead(const Store *s, const i64 *ids, i64 left) {
    if (left <= 2 * AHEAD) return;
    PREFETCH(s->map, 4 * home(s, ids[2 * AHEAD]));
    u64 near = ids[AHEAD];
    PREFETCH(s->records, s->width * s->map[near < (u64)s->rows ? home(s, near) : 0]);
}

i64 find(const Store *store, const i64 *rows, i64 n, i32 *slots) {
    Store s = *store;
    for (i64 i = 0; i < n; i++) {
        look_ahead(&s, rows + i, n - i);
        u64 row = rows[i];
        slots[i] = row < (u64)s.rows ? *entry(&s, row) : -1;
    }
    return n;
}

/* Puts the slots from `first` on in the map. */
i64 enter(const Store *store, i64 first) {
    Store s = *store;
    for (i64 slot = first; slot < s.size; slot++) {
        if (slot + AHEAD < s.size) PREFETCH(s.map, 4 * home(&s, *record(&s, slot + AHEAD)));
        *entry(&s, *record(&s, slot)) = slot;
    }
    return s.size;
}

INLINE void prefetch_row(const char *values, u64 offset, i64 width) {
    for (i64 byte = 0; byte < width && byte < 256; byte += 64) PREFETCH(values, offset + byte);
    PREFETCH(values, offset + width - 1);
}

/* Sets each id's bit, and lists those whose bit was clear. An id out of range is the row `redirect`,
 * or if that is -1, none. Without `bits`, every id is listed. */
INLINE i64 unseen(const i64 *ids, i64 n, u64 rows, u64 redirect, u64 *bits, i64 *fresh) {
    i64 kept = 0;
    for (i64 i = 0; i < n; i++) {
        u64 row = ids[i], bit;
        if (RARELY(row >= rows) && (row = redirect) >= rows) continue;
        if (fresh) fresh[kept] = row;
        bit = (u64)1 << row % 64;
        kept += !bits || !(bits[row / 64] & bit);
        if (bits) bits[row / 64] |= bit;
    }
    return kept;
}

/* Where most of a bitmap will be needed, it comes sooner in order. */
INLINE void prefetch_bits(const u64 *bits, i64 rows, i64 ids) {
    if (bits && ids > rows / 512)
        for (i64 byte = 0; byte < rows / 8; byte += 64) PREFETCH(bits, byte);
}

/* Key k has the ids from `edges[k]` to `edges[k + 1]`, of the `n` that there are. */
typedef struct { i64 key, rows, redirect; u64 *bits; } Route;

i64 mark(const i64 *ids, i64 n, const i64 *edges, const Route *routes, i64 count) {
    for (const Route *route = routes; route < routes + count; route++) {
        i64 start = edges[route->key], stop = edges[route->key + 1];
        if (start < 0 || stop > n) continue;
        prefetch_bits(route->bits, route->rows, stop - start);
        if (route->bits)
            unseen(ids + start, stop - start, route->rows, route->redirect, route->bits, NULL);
    }
    return count;
}

/* Lists the set bits and clears them, or with no `rows` to fill, only counts them. */
i64 unmark(u64 *bits, i64 words, i64 *rows) {
    i64 n = 0;
    for (i64 word = 0; word < words; word++) {
        if (!rows) {
            n += __builtin_popcountll(bits[word]);
            continue;
        }
        for (u64 left = bits[word]; left; left &= left - 1)
            rows[n++] = 64 * word + __builtin_ctzll(left);
        bits[word] = 0;
    }
    return n;
}

/* Gives each new sampled row a record, with its `width` bytes of `values` if there are any.
 * Returns how many ids it took: all, unless the store is full. */
i64 claim(Store *store, const i64 *ids, i64 n, i64 redirect, const char *values, i64 stride,
          i64 width) {
    Store s = *store;
    i64 done = 0, fresh[2048];
    prefetch_bits(s.seen, s.rows, n);
    /* A table that is held whole has room for every id, though none is to spare. */
    for (i64 room; done < n && (room = s.capacity < s.rows ? s.capacity - s.size : n);) {
        i64 taken = n - done < room ? n - done : room, kept = 0;
        taken = taken < 2048 ? taken : 2048;
        i64 listed = unseen(ids + done, taken, s.rows, redirect, s.seen, fresh);
        for (i64 i = 0; i < listed; i++) {
            fresh[kept] = fresh[i];
            kept += in_sample(fresh[i], s.level);
        }
        for (i64 i = -AHEAD / 2; i < kept; i++) {
            if (i + AHEAD / 2 < kept) {
                PREFETCH(s.map, 4 * home(&s, fresh[i + AHEAD / 2]));
                if (values) prefetch_row(values, fresh[i + AHEAD / 2] * stride, width);
            }
            if (i < 0) continue;
            i32 *place = entry(&s, fresh[i]);
            if (*place >= 0) continue;
            i64 *new = record(&s, *place = s.size++);
            if (values) prefetch_row((char *)new, 8 * s.width, width);
            *new = fresh[i];
            if (values) memcpy(new + 1, values + fresh[i] * stride, width);
        }
        done += taken;
    }
    store->size = s.size;
    return done;
}

/* Lists the sampled ids whose bit in `seen` is clear, or all of them if there are no bits. */
i64 unclaimed(const i64 *ids, i64 n, u64 rows, i64 level, const u64 *seen, i64 *out) {
    i64 kept = 0;
    prefetch_bits(seen, rows, n);
    for (i64 i = 0; i < n; i++) {
        u64 row = out[kept] = ids[i];
        if (RARELY(row >= rows)) continue;
        kept += in_sample(row, level) & !(seen && seen[row / 64] >> row % 64 & 1);
    }
    return kept;
}

/* Gives each new sampled row a record with its own `width` bytes of `values`, and sets its bit.
 * Returns how many rows it took: all, unless the store is full. */
i64 insert(Store *s, const i64 *rows, i64 n, const char *values, i64 width) {
    for (i64 i = 0; i < n; i++) {
        if (i + AHEAD < n) PREFETCH(s->map, 4 * home(s, rows[i + AHEAD]));
        u64 row = rows[i];
        if (!in_sample(row, s->level)) continue;
        i32 *place = entry(s, row);
        if (*place < 0) {
            if (s->size == s->capacity) return i;
            i64 *new = record(s, *place = s->size++);
            *new = row;
            memcpy(new + 1, values + i * width, width);
        }
        if (s->seen) s->seen[row / 64] |= (u64)1 << row % 64;
    }
    return n;
}

/* Copies rows of `width` bytes that lie `stride` apart. Stops at a row that is out of range. */
i64 gather(const char *values, i64 held, i64 stride, i64 width, const i64 *rows, i64 n, char *out) {
    for (i64 i = 0; i < n; i++) {
        if (i + AHEAD / 2 < n) prefetch_row(values, (u64)rows[i + AHEAD / 2] * stride, width);
        u64 row = rows[i];
        if (row >= (u64)held) return i;
        memcpy(out + i * width, values + row * stride, width);
    }
    return n;
}

/* The fingerprints of deploy/_stream/_shards.py, of `n` rows that lie `stride` apart. The i-th is
 * the table's row `first_row` + `rows[i]`, or + i, and begins at word `first_word` of its `words`. */
i64 fingerprint(const char *values, i64 stride, i64 width, const i64 *rows, i64 n, i64 first_row,
                i64 words, i64 first_word, u64 *out) {
    for (i64 i = 0; i < n; i++, values += stride) {
        u64 place = ((u64)(first_row + (rows ? rows[i] : i)) * words + first_word) * SPREAD, sum = 0;
        i64 at = 0;
        for (u64 word; at + 8 <= width; at += 8) {
            memcpy(&word, values + at, 8);
            sum += stir(word ^ (place += SPREAD));
        }
        if (at < width) {
            u64 rest = 0;
            memcpy(&rest, values + at, width - at);
            sum += stir(rest ^ (place + SPREAD));
        }
        out[i] = sum;
    }
    return n;
}

/* Counting. count/_counter.py says what each part is for. */

typedef struct { i64 size, capacity, level, *items; } List;
/* Until a lookup has trained the row, `first_step` has its bits flipped. */
typedef struct { i64 row, lookups[2]; i32 first_step, last_step; } Row;
typedef struct { Row row; i64 votes; } Candidate;
typedef struct { List rows; Candidate *candidates; i64 bar, candidate_bar; } Heavy;
typedef struct { i64 shift, covered, *sums; } Windows;
typedef struct { i64 table, start, stop, step, evaluating, padding, scored; } Piece;

typedef struct {
    Store *store;
    Heavy *heavy;
    List *row_sample, *lookup_sample, *reuse_trace;
    Windows *heat;
    uint32_t *reached;
    i64 first_row, bands, row_shift;
    i64 lookups, eval_lookups, scored, out_of_range, padding, untrained;
} Table;

/* Ids are counted this many at a time. Every list and store has that much room to spare. */
#define BATCH 512
#define CANDIDATES 1024
#define VOTES 8
#define MOST_VOTES 64
#define EXACT_GROUPS 2048

INLINE void push(List *list, i64 item) { list->items[list->size++] = item; }

INLINE void push_pair(List *list, i64 first, i64 second) {
    list->items[2 * list->size] = first;
    list->items[2 * list->size++ + 1] = second;
}

INLINE int is_full(const List *list) { return list->size >= list->capacity; }

/* Adds those of `n` lookups, from the `position`th on, that a LookupSampler keeps. Returns how many
 * it has been through: all, unless the list is full. */
INLINE i64 sample_lookups(List *list, const i64 *ids, i64 n, u64 position, u64 tag, i64 padding,
                          i64 room) {
    const u64 most = UINT64_MAX >> list->level;
    u64 hash = from_top(position);
    for (i64 i = 0; i < n; i++, hash -= SPREAD) {
        if (__builtin_expect(hash > most, 1) || (ids[i] == padding && padding >= 0)) continue;
        if (list->size >= room) return i;
        push_pair(list, hash >> 32 << 32 | tag, ids[i]);
    }
    return n;
}

typedef struct { i64 list, start, stop, position, tag, padding; } Stretch;

/* Samples each stretch of `ids` into its list. Returns `n`, or the stretch whose list is full. */
i64 sample(List **lists, Stretch *stretches, i64 n, const i64 *ids) {
    for (Stretch *s = stretches; s < stretches + n; s++) {
        List *list = lists[s->list];
        i64 done = sample_lookups(list, ids + s->start, s->stop - s->start, s->position, s->tag,
                                  s->padding, list->capacity);
        s->position += done;
        if ((s->start += done) < s->stop) return s - stretches;
    }
    return n;
}

/* A lookup of a row that has no record. Returns whether the row has earned one. */
INLINE int count_candidate(const Table *t, u64 row, const Piece *piece) {
    Candidate *place = t->heavy->candidates + (mix(row) >> 54) % CANDIDATES;
    if ((u64)place->row.row != row) {
        if (--place->votes > 0) return 0;
        *place = (Candidate){{row, {0, 0}, ~piece->step, 0}, 0};
    }
    if (!piece->scored && place->row.first_step < 0) place->row.first_step ^= -1;
    place->votes = place->votes + VOTES < MOST_VOTES ? place->votes + VOTES : MOST_VOTES;
    place->row.lookups[piece->evaluating]++;
    place->row.last_step = piece->step;
    return place->row.lookups[0] + place->row.lookups[1] >= t->heavy->candidate_bar;
}

/* Leaves out the ids that are no lookups, and gives the others to the heatmap and the sample. */
static i64 sift(Table *t, const Piece *piece, const i64 *ids, i64 n, i64 ahead, i64 *rows) {
    const u64 held = t->store->rows, padding = piece->padding, first_row = t->first_row;
    const int shift = t->row_shift;
    i64 *restrict heat = t->heat->sums + (piece->step >> t->heat->shift) * t->bands;
    i64 kept = 0;
    for (i64 i = 0; i < n; i++) {
        u64 row = ids[i];
        if (RARELY(row >= held || row == padding)) {
            *(row < held ? &t->padding : &t->out_of_range) += 1;
            continue;
        }
        rows[kept++] = row;
        heat[(row + first_row) >> shift]++;
    }
    /* The ids that follow are only prefetched for, but that too indexes the map. */
    for (i64 i = 0; i < 2 * AHEAD; i++)
        rows[kept + i] = i < ahead && (u64)ids[n + i] < held ? ids[n + i] : 0;
    sample_lookups(t->lookup_sample, rows, kept, t->lookups, 2 * piece->step, -1, INT64_MAX);
    t->lookups += kept;
    t->eval_lookups += piece->evaluating * kept;
    t->scored += piece->scored * kept;
    return kept;
}

/* Returns whether a candidate has earned a record. Most tables are `plain`: they have a direct map
 * and no sample, and are training. They get a copy of this loop with those tests left out. */
INLINE int count_rows(Table *t, const Piece *piece, const i64 *rows, i64 n, const int plain) {
    Store s = *t->store;
    if (plain) s.bits = s.level = 0;
    Row *records = (Row *)s.records;
    uint32_t *reached = t->reached;
    const i32 step = piece->step, scored = plain ? 0 : piece->scored, first = scored ? ~step : step;
    const i64 bar = t->heavy->bar, evaluating = plain ? 0 : piece->evaluating;
    /* A row is traced if its global number is in the even sample. */
    const u64 traced_span = UINT64_MAX >> t->reuse_trace->level;
    const u64 traced_origin = from_top(t->first_row);
    int earned = 0;
    for (i64 i = 0; i < n; i++) {
        PREFETCH(s.map, 4 * home(&s, rows[i + 2 * AHEAD]));
        PREFETCH(records, sizeof(Row) * s.map[home(&s, rows[i + AHEAD])]);
        u64 row = rows[i];
        int traced = traced_origin - row * SPREAD <= traced_span;
        int sampled = in_sample(row, s.level);
        i32 *place = entry(&s, row), slot = *place;
        if (slot < 0) {
            if (!sampled) {
                if (traced) push_pair(t->reuse_trace, row + t->first_row, step);
                earned |= count_candidate(t, row, piece);
                continue;
            }
            records[slot = *place = t->store->size++] = (Row){row, {0, 0}, first, -1};
            if (in_sample(row, t->row_sample->level)) push(t->row_sample, row);
        }
        Row *own = records + slot;
        if (RARELY(traced) && own->last_step != step)
            push_pair(t->reuse_trace, row + t->first_row, step);
        own->last_step = step;
        i64 total = own->lookups[0] + own->lookups[1] + 1;
        own->lookups[evaluating]++;
        if (RARELY(total == bar)) push(&t->heavy->rows, row);
        if (!sampled && total == 1) own->first_step = first;
        if (RARELY(own->first_step < 0)) {
            if (!scored) own->first_step ^= -1;
            if (sampled) t->untrained += scored ? 1 : 1 - total;
        }
        if (!sampled) continue;
        /* The groups of count/_estimates.py. Group 0 takes what the others do not. */
        reached[total < EXACT_GROUPS ? total : 0]++;
        if (RARELY(total % 64 == 0) && total >= EXACT_GROUPS) {
            int shift = 58 - __builtin_clzll(total);
            if (total >> shift << shift == total)
                reached[EXACT_GROUPS + 32 * (shift - 7) + (total >> shift)]++;
        }
    }
    return earned;
}

static int needs_room(const Table *t, i64 step) {
    if (step >= t->heat->covered) return 1;
    const Store *s = t->store;
    return (s->size + BATCH > s->capacity && s->capacity < s->rows) || is_full(&t->heavy->rows) ||
           is_full(t->row_sample) || is_full(t->lookup_sample) || is_full(t->reuse_trace);
}

/* Counts the pieces of `ids` from `first` on. Returns `n`, or the piece whose table needs room. */
static i64 count_span(Table **tables, Piece *pieces, i64 first, i64 n, const i64 *ids, i64 end) {
    i64 rows[BATCH + 2 * AHEAD];
    for (Piece *piece = pieces + first; piece < pieces + n; piece++) {
        Table *t = tables[piece->table];
        while (piece->start < piece->stop) {
            if (needs_room(t, piece->step)) return piece - pieces;
            i64 start = piece->start;
            piece->start = piece->stop - start > BATCH ? start + BATCH : piece->stop;
            i64 kept = sift(t, piece, ids + start, piece->start - start, end - piece->start, rows);
            int plain = !(t->store->bits || t->store->level || piece->evaluating | piece->scored);
            if (plain ? count_rows(t, piece, rows, kept, 1) : count_rows(t, piece, rows, kept, 0))
                return piece - pieces;
        }
    }
    return n;
}

typedef struct { Table **tables; Piece *pieces; const i64 *ids; i64 end, *spans, n, next; } Work;

static void *work_on(void *shared) {
    Work *w = shared;
    for (i64 at; (at = __sync_fetch_and_add(&w->next, 1)) < w->n;) {
        i64 *span = w->spans + 2 * at;
        span[0] = count_span(w->tables, w->pieces, span[0], span[1], w->ids, w->end);
    }
    return NULL;
}

#define MOST_THREADS 16

/* Counts `n` spans of pieces, no two with the same table, and moves each one's start to where it
 * stopped. The other threads end with the call, so that no exit or fork ever finds one. */
i64 count(Table **tables, Piece *pieces, i64 *spans, i64 n, const i64 *ids, i64 end, i64 threads) {
    Work work = {tables, pieces, ids, end, spans, n, 0};
    pthread_t others[MOST_THREADS];
    i64 started = 0;
    while (started + 1 < threads && started < MOST_THREADS &&
           !pthread_create(others + started, NULL, work_on, &work))
        started++;
    work_on(&work);
    while (started) pthread_join(others[--started], NULL);
    return n;
}

/* A hash of each bag's values and their order. The lengths add up to no more than there are. */
i64 hash_bags(const i64 *values, const i64 *lengths, i64 bags, u64 *hashes) {
    for (i64 bag = 0; bag < bags; values += lengths[bag++]) {
        u64 sum = 0;
        for (i64 i = 0; i < lengths[bag]; i++) sum += mix(i * 0x2545F4914F6CDD1Du + values[i]);
        hashes[bag] = sum;
    }
    return bags;
}

/* A hash table of positions from 1. It must not hash by SPREAD, which chose a trace's rows and
 * would pile them all into one corner. */

typedef struct { i64 key, position; } Seen;

INLINE Seen *seek(Seen *table, int bits, i64 key) {
    u64 at = mix(key) >> (64 - bits);
    while (table[at].position && table[at].key != key) at = (at + 1) & (((u64)1 << bits) - 1);
    return table + at;
}

/* Where each entry's row last appeared, or -1. */
i64 previous_of(const i64 *rows, i64 n, i32 *previous) {
    int bits = 10;
    Seen *table = calloc((size_t)1 << bits, sizeof(Seen));
    for (i64 i = 0, held = 0; table && i < n; i++) {
        if (i + AHEAD < n) PREFETCH(table, sizeof(Seen) * (mix(rows[i + AHEAD]) >> (64 - bits)));
        Seen *seen = seek(table, bits, rows[i]);
        previous[i] = seen->position - 1;
        held += !seen->position;
        *seen = (Seen){rows[i], i + 1};
        if (held >> (bits - 1)) {
            Seen *larger = calloc((size_t)4 << bits, sizeof(Seen));
            for (i64 at = 0; larger && at < (i64)1 << bits; at++)
                if (table[at].position) *seek(larger, bits + 2, table[at].key) = table[at];
            free(table);
            table = larger;
            bits += 2;
        }
    }
    i64 done = table ? n : NO_MEMORY;
    free(table);
    return done;
}

/* For rising positions `at`, each with a previous: the entries since then, less those whose row
 * has come again. Those are tallied by entry, by 64 entries and by 4,096. */
i64 reuse_distances(const i32 *previous, i64 n, const i64 *at, i64 queries, i64 *distances) {
    i64 blocks = n / 4096 + 1;
    u64 *entries = calloc(blocks, 64 * 8 + 64 + 4);
    if (!entries) return NO_MEMORY;
    uint8_t *words = (uint8_t *)(entries + 64 * blocks);
    i32 *tallies = (i32 *)(words + 64 * blocks);
    for (i64 query = 0, i = 0; query < queries; query++) {
        for (; i < at[query]; i++) {
            i64 old = previous[i];
            if (old < 0) continue;
            entries[old / 64] |= (u64)1 << old % 64;
            words[old / 64]++;
            tallies[old / 4096]++;
        }
        i64 last = previous[i];
        i32 again = __builtin_popcountll(entries[last / 64] >> last % 64);
        for (i64 word = last / 64 + 1; word < (last / 4096 + 1) * 64; word++) again += words[word];
        for (i64 block = last / 4096 + 1; block <= i / 4096; block++) again += tallies[block];
        distances[query] = i - last - 1 - again;
    }
    free(entries);
    return queries;
}

/* No loop, but only C can do it: Python has shut down by the time that its exit status is known. */

#ifdef __GLIBC__
static void write_status(int status, void *path) {
    FILE *file = status & 255 ? fopen(path, "w") : NULL;
    if (!file) return;
    fprintf(file, "%d\n", status & 255);
    fclose(file);
}

i64 trace_exit(const char *path) { return on_exit(write_status, strdup(path)); }
#else
i64 trace_exit(const char *path) { return -1; }
#endif
