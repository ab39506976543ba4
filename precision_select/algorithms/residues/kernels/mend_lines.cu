// Integers have no infinity, so add to each result of such a row or column its terms that are not finite.
// Only their signs matter, so 32 terms are looked at in a few operations on bits. A block takes a tile of the result
// and a share of K, and on ordinary data only looks at its lines. Both operands have K along their rows.
#include "norms.cuh"

enum { A, B, OUT, A_LINES, B_LINES };
struct Settings { i64 rows, k, tiles, shares, a_slab, b_slab; };
typedef Arguments<5, Settings> Args;

constexpr int ROWS = 64, WORDS = 4, COLUMNS = ROWS * WORDS, CHUNK = 32 * WORDS, PARTS = is_complex<VALUE> ? 2 : 1;

// A bit for each of 32 values. Zero and NaN have both signs, so their terms are both infinities, which add up to NaN.
struct alignas(16) Signs {
    u32 positive, negative, not_finite;

    DEVICE void set(int bit, f64 value) {
        const i64 bits = __double_as_longlong(value);
        const u64 size = u64(bits) << 1, infinity = 0x7FFull << 53;
        const bool has_both = size == 0 || size > infinity;
        positive |= u32(bits >= 0 || has_both) << bit, negative |= u32(bits < 0 || has_both) << bit;
        not_finite |= u32(size >= infinity) << bit;
    }
};

template <class T, class Address>
DEVICE void read_signs(Address line, i64 step, i64 first, i64 end, Signs (&signs)[PARTS]) {
    const int count = max(min(end - first, i64(32)), i64(0));
#pragma unroll 8
    for (int bit = 0; bit < count; ++bit) {
        const VALUE value = cast<VALUE>(*reinterpret_cast<const T*>(located<T>(line + (first + bit) * step)));
        signs[0].set(bit, part_of<0>(value));
        if (PARTS > 1) signs[PARTS - 1].set(bit, part_of<1>(value));
    }
}

DEVICE void find_infinities(const Signs& x, const Signs& y, u32& positive, u32& negative) {
    const u32 not_finite = x.not_finite | y.not_finite;
    positive |= not_finite & ((x.positive & y.positive) | (x.negative & y.negative));
    negative |= not_finite & ((x.positive & y.negative) | (x.negative & y.positive));
}

DEVICE bool touches(const Line& line, i64 slab, i64 start) {
    return line.end * slab > start && line.first * slab < start + CHUNK;
}

extern "C" __global__ void __launch_bounds__(COLUMNS) mend_lines(const Args args) {
    const Settings& settings = args.settings;
    const u32 share = blockIdx.x % u32(settings.shares), tile = blockIdx.x / u32(settings.shares);
    Args::Place matrix = args.place(tile / u32(settings.tiles));
    const i64 top = matrix.row() * ROWS, column = tile % u32(settings.tiles) * i64(COLUMNS) + threadIdx.x;
    const int rows = min(settings.rows - top, i64(ROWS));
    matrix.index[RANK] = 0;
    // A thread reads all of its own column, and one word of one row for the whole block.
    const int own_row = threadIdx.x % ROWS, own_word = threadIdx.x / ROWS;
    const bool has_row = own_row < rows, has_column = column < args.columns();
    const Line of_a = reinterpret_cast<const Line*>(args.at(A_LINES, matrix))[has_row ? top + own_row : top];
    const Line of_b = reinterpret_cast<const Line*>(args.at(B_LINES, matrix))[min(column, args.columns() - 1)];
    if (!__syncthreads_or(of_a.end || of_b.end)) return;

    const auto a = args.source<A>(matrix) + (top + own_row) * args.row_step(A);
    const auto b = args.source<B>(matrix) + column * args.row_step(B);
    __shared__ Signs of_rows[WORDS][ROWS][PARTS];
    u64 has_positive[PARTS] = {}, has_negative[PARTS] = {};  // a bit for each row
    for (i64 start = share * i64(CHUNK); start < settings.k; start += settings.shares * CHUNK) {
        if (!__syncthreads_or(touches(of_a, settings.a_slab, start) || touches(of_b, settings.b_slab, start))) continue;
        Signs of_row[PARTS] = {}, of_column[WORDS][PARTS] = {};
        read_signs<A_TYPE>(a, args.column_step(A), start + 32 * own_word, has_row ? settings.k : 0, of_row);
#pragma unroll
        for (int part = 0; part < PARTS; ++part) of_rows[own_word][own_row][part] = of_row[part];
#pragma unroll
        for (int word = 0; word < WORDS; ++word)
            read_signs<B_TYPE>(b, args.column_step(B), start + 32 * word, has_column ? settings.k : 0, of_column[word]);
        __syncthreads();
        for (int row = 0; row < rows; ++row) {
            u32 positive[PARTS] = {}, negative[PARTS] = {};
#pragma unroll
            for (int word = 0; word < WORDS; ++word) {
                const Signs(&x)[PARTS] = of_rows[word][row], (&y)[PARTS] = of_column[word];
                find_infinities(x[0], y[0], positive[0], negative[0]);
                if (constexpr int IM = PARTS - 1; IM) {
                    find_infinities(x[IM], y[IM], negative[0], positive[0]);
                    find_infinities(x[0], y[IM], positive[IM], negative[IM]);
                    find_infinities(x[IM], y[0], positive[IM], negative[IM]);
                }
            }
#pragma unroll
            for (int part = 0; part < PARTS; ++part)
                has_positive[part] |= u64(positive[part] != 0) << row, has_negative[part] |= u64(negative[part] != 0) << row;
        }
    }
    for (int row = 0; row < rows; ++row) {
        char* to = args.at(OUT, matrix) + (top + row) * args.row_step(OUT) + column * args.column_step(OUT);
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            const bool positive = has_positive[part] >> row & 1, negative = has_negative[part] >> row & 1;
            const u64 sum = u64(!positive ? 0xFFF0 : negative ? 0x7FF8 : 0x7FF0) << 48;
            if (positive || negative) atomicAdd(reinterpret_cast<f64*>(to) + part, __longlong_as_double(sum));
        }
    }
}
