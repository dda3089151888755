/* The Huffman codes of a baseline JPEG (ITU-T T.81, annexes C and F.2).
 *
 * A block has no length, so all those before a window must be read to find it. libjpeg decodes
 * them in full, which is most of its time. Here they are passed over, several symbols at a step.
 */
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define AHEAD 11                  /* The bits that one look-up sees. */
#define END 128                   /* In `advance`: the rest of the block is zero. */
#define OVERRUN (64 * 31 / 8 + 8) /* The most bytes that reading a block can touch. */

/* A code of `length` bits, then a value of `size` bits that is `advance` coefficients on. */
typedef struct { uint8_t bits, advance, length, size; } Symbol;
/* As many symbols as some bits begin with. With no whole code in them it is {0, 64}. */
typedef struct { uint8_t bits, advance; } Leap;

typedef struct {
    Symbol symbols[1 << AHEAD];
    Leap leaps[2 << AHEAD];         /* Those for n bits start at 1 << n. */
    const uint8_t *counts, *values; /* As in the file, with `counts` from index 1. */
} Table;

/* A restart interval's bytes without their stuffing, and bit offsets in them. */
typedef struct { uint8_t *bytes; size_t at, end; } Stream;

/* A run of zeros can lead up to 15 past the end. libjpeg takes that for the last place too. */
static const uint8_t ZIGZAG[64 + 15] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33,
    40, 48, 41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36,
    29, 22, 15, 23, 30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54,
    47, 55, 62, 63, 63, 63, 63, 63, 63, 63, 63, 63, 63, 63, 63, 63, 63, 63, 63};

static inline Symbol make_symbol(int length, int value) {
    int zeros = value >> 4, size = value & 15;
    return (Symbol){length + size, size || zeros == 15 ? zeros + 1 : END, length, size};
}

/* libjpeg must have checked the table: no more codes than fit, and at most 256. */
static void fill_symbols(Table *table, const uint8_t *counts, const uint8_t *values) {
    table->counts = counts, table->values = values;
    Symbol *slot = memset(table->symbols, 0, sizeof table->symbols);
    for (int length = 1; length <= AHEAD; length++)
        for (int n = 0; n < counts[length]; n++) {
            Symbol symbol = make_symbol(length, *values++);
            for (int rest = 0; rest < 1 << (AHEAD - length); rest++) *slot++ = symbol;
        }
}

static void fill_leaps(Table *table) {
    for (int width = 0; width <= AHEAD; width++)
        for (int bits = 0; bits < 1 << width; bits++) {
            Symbol first = table->symbols[bits << (AHEAD - width)];
            Leap leap = {first.bits, first.advance};
            if (!first.length || first.length > width) {
                leap = (Leap){0, 64};
            } else if (first.advance != END && first.bits < width) {
                int start = 1 << (width - first.bits);
                Leap rest = table->leaps[start + (bits & (start - 1))];
                if (first.advance + rest.advance % END < 64)
                    leap = (Leap){first.bits + rest.bits, first.advance + rest.advance};
            }
            table->leaps[(1 << width) + bits] = leap;
        }
}

/* Load the bytes up to the next marker. Returns where that is, or NULL if there is none. */
static const uint8_t *unstuff(Stream *stream, const uint8_t *from, const uint8_t *end) {
    uint8_t *to = stream->bytes;
    for (const uint8_t *mark; (mark = memchr(from, 0xFF, end - from)) && mark + 1 < end;) {
        memcpy(to, from, mark + 1 - from);
        to += mark + 1 - from, from = mark + 2;
        if (mark[1]) {
            memset(--to, 0, OVERRUN);
            stream->at = 0, stream->end = 8 * (size_t)(to - stream->bytes);
            return mark;
        }
    }
    return NULL;
}

/* At least 57 bits, from the top down. */
static inline uint64_t peek(const uint8_t *bytes, size_t at) {
    const uint8_t *b = bytes + at / 8;
    uint64_t word = (uint64_t)b[0] << 56 | (uint64_t)b[1] << 48 | (uint64_t)b[2] << 40 |
                    (uint64_t)b[3] << 32 | (uint64_t)b[4] << 24 | b[5] << 16 | b[6] << 8 | b[7];
    return word << at % 8;
}

/* The symbol that `bits` begin with. Its length is 0 if there is none. */
static inline Symbol look_up(const Table *table, uint64_t bits) {
    Symbol symbol = table->symbols[bits >> (64 - AHEAD)];
    if (__builtin_expect(symbol.length, 1)) return symbol;
    for (unsigned length = 1, first = 0, index = 0; length <= 16; length++) {
        unsigned count = table->counts[length], n = (bits >> (64 - length)) - first;
        if (n < count) return make_symbol(length, table->values[index + n]);
        first = 2 * (first + count), index += count;
    }
    return symbol;
}

static inline int value_of(Symbol symbol, uint64_t bits) {
    int mask = (1 << symbol.size) - 1, value = (bits >> (64 - symbol.bits)) & mask;
    return value - (mask & -(2 * value < mask));
}

/* In both loops the next look-up uses the bits in hand, so that it need not wait for `peek`. */

static inline bool decode_ac(Stream *stream, const Table *table, int16_t *block) {
    size_t at = stream->at;
    uint64_t next = peek(stream->bytes, at);
    for (int k = 0; k < 63;) {
        Symbol symbol = look_up(table, next);
        if (!symbol.length) return false;
        uint64_t bits = peek(stream->bytes, at);
        next = bits << symbol.bits, at += symbol.bits;
        if (symbol.advance == END) break;
        block[ZIGZAG[k += symbol.advance]] = value_of(symbol, bits);
    }
    return (stream->at = at) <= stream->end;
}

static inline bool skip_ac(Stream *stream, const Table *table) {
    const Leap *leaps = table->leaps + (1 << AHEAD);
    size_t at = stream->at;
    for (int k = 0; k < 63;) {
        uint64_t bits = peek(stream->bytes, at);
        Leap leap = leaps[bits >> (64 - AHEAD)];
        while (k + leap.advance < 63) {
            k += leap.advance, at += leap.bits;
            leap = leaps[bits << leap.bits >> (64 - AHEAD)];
            bits = peek(stream->bytes, at);
        }
        /* A full block has no END, so a leap over its last coefficient might take too much. */
        if (leap.advance < END || k + leap.advance - END >= 63) {
            Symbol symbol = look_up(table, bits);
            if (!symbol.length) return false;
            leap = (Leap){symbol.bits, symbol.advance};
        }
        k += leap.advance, at += leap.bits;
    }
    return (stream->at = at) <= stream->end;
}

/* Read a block into `block`, which is all zero, or past it if that is NULL. False if damaged. */
static inline bool read_block(Stream *stream, const Table *dc, const Table *ac, int *last_dc,
                              int16_t *block) {
    uint64_t bits = peek(stream->bytes, stream->at);
    Symbol symbol = look_up(dc, bits);
    if (!symbol.length) return false;
    stream->at += symbol.bits, *last_dc += value_of(symbol, bits);
    if (*last_dc < INT16_MIN || *last_dc > INT16_MAX) return false;
    if (!block) return skip_ac(stream, ac);
    block[0] = *last_dc;
    return decode_ac(stream, ac, block);
}
