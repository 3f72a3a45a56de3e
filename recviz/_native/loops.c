/* Inner loops for arrays on the CPU. Each has a twin in torch or numpy that gives the same result.
 *
 * This is plain C with no Python in it; __init__.py calls it through ctypes. Ids may be the user's
 * own memory, so each is read once and checked before it indexes anything. */

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef int64_t i64;
typedef uint64_t u64;
typedef int32_t i32;

#define INLINE static inline __attribute__((always_inline))
#define PREFETCH(base, bytes) __builtin_prefetch((const void *)((uintptr_t)(base) + (u64)(bytes)))
/* How many ids ahead memory is asked for: about one trip to DRAM. */
#define AHEAD 32
#define NO_MEMORY (-1)

i64 source_checksum(void) { return SOURCE_CHECKSUM; }

/* The hashes of _hashing.py. */

#define SPREAD 0x9E3779B97F4A7C15u

INLINE u64 mix(u64 value) {
    value = (value + 1) * SPREAD;
    value = (value ^ value >> 32) * 0xBF58476D1CE4E5B9u;
    value = (value ^ value >> 32) * 0x94D049BB133111EBu;
    return value ^ value >> 32;
}

INLINE int in_sample(u64 row, i64 level) { return !level || !(mix(row) << (64 - level)); }

i64 sampled(const i64 *rows, i64 n, i64 level, i64 *positions) {
    i64 kept = 0;
    for (i64 i = 0; i < n; i++) {
        positions[kept] = i;
        kept += in_sample(rows[i], level);
    }
    return kept;
}

/* A RowStore's index. `bits` is log2 of the size of a hashed map, and 0 for a direct one. */

typedef struct {
    i64 size, capacity, level, table_rows, bits;
    i32 *map;
    i64 *row;
} Store;

INLINE u64 home(const Store *s, u64 row) { return s->bits ? row * SPREAD >> (64 - s->bits) : row; }

/* The entry of the map that has the row's slot, or that would. */
INLINE i32 *entry(const Store *s, u64 row) {
    u64 at = home(s, row);
    if (s->bits)
        while (s->map[at] >= 0 && (u64)s->row[s->map[at]] != row)
            at = (at + 1) & (((u64)1 << s->bits) - 1);
    return s->map + at;
}

/* Asks for the map's entry for a far id, and returns the likely slot of a nearer one. */
INLINE i64 look_ahead(const Store *s, const i64 *ids, i64 left) {
    if (left <= 2 * AHEAD) return 0;
    PREFETCH(s->map, 4 * home(s, ids[2 * AHEAD]));
    u64 near = ids[AHEAD];
    i64 slot = s->map[near < (u64)s->table_rows ? home(s, near) : 0];
    if (s->bits) PREFETCH(s->row, 8 * slot);
    return slot;
}

INLINE i32 add_row(Store *s, i32 *place, u64 row) {
    s->row[s->size] = row;
    return *place = s->size++;
}

i64 find(const Store *store, const i64 *rows, i64 n, i32 *slots) {
    Store s = *store;
    for (i64 i = 0; i < n; i++) {
        look_ahead(&s, rows + i, n - i);
        u64 row = rows[i];
        slots[i] = row < (u64)s.table_rows ? *entry(&s, row) : -1;
    }
    return n;
}

/* Puts the slots from `first` on in the map. */
i64 enter(const Store *store, i64 first) {
    Store s = *store;
    for (i64 slot = first; slot < s.size; slot++) {
        look_ahead(&s, s.row + slot, s.size - slot);
        *entry(&s, s.row[slot]) = slot;
    }
    return s.size;
}

/* Gives new sampled rows a slot. An id out of range is the row `stray`, or if that is -1, none.
 * Like `count`, it starts at `i` and returns where it stopped: at `n`, or for want of a slot. */
i64 claim(Store *store, i64 i, const i64 *ids, i64 n, i64 stray) {
    Store s = *store;
    for (; i < n; i++) {
        look_ahead(&s, ids + i, n - i);
        u64 row = ids[i];
        if (row >= (u64)s.table_rows && (row = stray) >= (u64)s.table_rows) continue;
        i32 *place = entry(&s, row);
        if (*place >= 0 || !in_sample(row, s.level)) continue;
        if (s.size == s.capacity) break;
        add_row(&s, place, row);
    }
    store->size = s.size;
    return i;
}

/* Counts runs of ids, each with a step and a mode. Steps must not fall. */
i64 count(Store *store, i64 i, const i64 *ids, i64 n, const i64 *sizes, const i32 *steps,
          const char *training, i64 *trained, i64 *evaluated, i32 *first_step, i32 *last_step) {
    Store s = *store;
    for (i64 run = 0, end = 0; i < n; run++) {
        i64 *counts = training[run] ? trained : evaluated;
        i32 step = steps[run];
        for (end += sizes[run]; i < end; i++) {
            i64 soon = look_ahead(&s, ids + i, n - i);
            PREFETCH(counts, 8 * soon);
            PREFETCH(last_step, 4 * soon);
            u64 row = ids[i];
            if (row >= (u64)s.table_rows) continue;
            i32 *place = entry(&s, row), slot = *place;
            if (slot < 0) {
                if (!in_sample(row, s.level)) continue;
                if (s.size == s.capacity) goto full;
                first_step[slot = add_row(&s, place, row)] = step;
            }
            counts[slot]++;
            last_step[slot] = step;
        }
    }
full:
    store->size = s.size;
    return i;
}

/* Sets each id's bit. An id out of range sets the bit `rows`. */
i64 mark(const i64 *ids, i64 n, i64 rows, u64 *bits) {
    if (n > rows / 512)  /* Most of the bitmap will be needed, and in order it comes sooner. */
        for (i64 byte = 0; byte < rows / 8; byte += 64) PREFETCH(bits, byte);
    for (i64 i = 0; i < n; i++) {
        u64 row = ids[i];
        row = row < (u64)rows ? row : (u64)rows;
        bits[row / 64] |= (u64)1 << row % 64;
    }
    return n;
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

/* Copies rows of `width` bytes that lie `stride` apart. Stops at a row that is out of range. */
i64 gather(const char *values, i64 held, i64 stride, i64 width, const i64 *rows, i64 n, char *out) {
    for (i64 i = 0; i < n; i++) {
        if (i + AHEAD / 2 < n)
            for (i64 byte = 0; byte < width && byte < 256; byte += 64)
                PREFETCH(values, (u64)rows[i + AHEAD / 2] * stride + byte);
        u64 row = rows[i];
        if (row >= (u64)held) return i;
        memcpy(out + i * width, values + row * stride, width);
    }
    return n;
}

/* Returns whether every id lies in [0, 2**31), and so was copied exactly. */
i64 narrow(const i64 *restrict ids, i64 n, i32 *restrict out) {
    u64 any = 0;
    for (i64 i = 0; i < n; i++) {
        any |= ids[i];
        out[i] = ids[i];
    }
    return !(any >> 31);
}

/* The rest work on consecutive runs of values, whose `sizes` the caller has checked. */

i64 run_sums(const i64 *values, const i64 *sizes, i64 runs, u64 *sums) {
    for (i64 run = 0; run < runs; values += sizes[run++]) {
        u64 sum = 0;
        for (i64 i = 0, n = sizes[run]; i < n; i++) sum += values[i];
        sums[run] = sum;
    }
    return runs;
}

i64 run_hashes(const i64 *values, const i64 *sizes, i64 runs, i64 position, u64 *hashes) {
    for (i64 run = 0; run < runs; values += sizes[run++]) {
        u64 sum = 0;
        for (i64 i = 0, n = sizes[run]; i < n; i++) sum += mix((u64)i * position + values[i]);
        hashes[run] = sum;
    }
    return runs;
}

/* A value adds one to the cell `starts[run] + (value >> shift)`. */
i64 histogram(const i64 *values, const i64 *sizes, i64 runs, const i64 *starts, i64 shift,
              i64 *cells, i64 most) {
    for (i64 run = 0; run < runs; values += sizes[run++])
        for (i64 i = 0, n = sizes[run], start = starts[run]; i < n; i++) {
            u64 cell = start + ((u64)values[i] >> shift);
            if (cell < (u64)most) cells[cell]++;
        }
    return runs;
}

/* Keeps the rows that are `in_trace` at a level from 1, and rewrites the sizes. */
i64 traced(const i64 *rows, i64 *sizes, i64 runs, i64 level, i64 *out) {
    i64 kept = 0, least = INT64_MAX - (i64)(UINT64_MAX >> level);
    for (i64 run = 0; run < runs; run++) {
        i64 n = sizes[run], before = kept;
        for (i64 i = 0; i < n; i++) {
            out[kept] = rows[i];
            kept += (i64)(rows[i] * SPREAD) >= least;
        }
        rows += n;
        sizes[run] = kept - before;
    }
    return kept;
}

/* A hash table whose entries count only if their `tag` is at least `since`. It must not hash by
 * SPREAD, which chose a trace's rows and would pile them all into one corner. */

typedef struct { i64 key, tag; } Seen;

INLINE Seen *seek(Seen *table, int bits, i64 key, i64 since) {
    u64 at = mix(key) >> (64 - bits);
    while (table[at].tag >= since && table[at].key != key) at = (at + 1) & (((u64)1 << bits) - 1);
    return table + at;
}

/* Keeps each value's first appearance in its run, and rewrites the sizes. */
i64 firsts(const i64 *values, i64 *sizes, i64 runs, i64 *out) {
    int bits = 4;
    for (i64 run = 0; run < runs; run++)
        while ((i64)1 << bits < (sizes[run] < 1024 ? 8 : 2) * sizes[run]) bits++;
    Seen *table = calloc((size_t)1 << bits, sizeof(Seen));
    if (!table) return NO_MEMORY;
    i64 kept = 0;
    for (i64 run = 0; run < runs; run++) {
        i64 n = sizes[run], before = kept;
        for (i64 i = 0; i < n; i++) {
            Seen *seen = seek(table, bits, values[i], run + 1);
            out[kept] = values[i];
            kept += seen->tag <= run;
            *seen = (Seen){values[i], run + 1};
        }
        values += n;
        sizes[run] = kept - before;
    }
    free(table);
    return kept;
}

/* Where each entry's row last appeared, or -1. */
i64 previous_of(const i64 *rows, i64 n, i32 *previous) {
    int bits = 10;
    Seen *table = calloc((size_t)1 << bits, sizeof(Seen));
    for (i64 i = 0, held = 0; table && i < n; i++) {
        if (i + AHEAD < n) PREFETCH(table, sizeof(Seen) * (mix(rows[i + AHEAD]) >> (64 - bits)));
        Seen *seen = seek(table, bits, rows[i], 1);
        previous[i] = seen->tag - 1;
        held += !seen->tag;
        *seen = (Seen){rows[i], i + 1};
        if (held >> (bits - 1)) {
            Seen *larger = calloc((size_t)4 << bits, sizeof(Seen));
            for (i64 at = 0; larger && at < (i64)1 << bits; at++)
                if (table[at].tag) *seek(larger, bits + 2, table[at].key, 1) = table[at];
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
