// SUMS += X times the planes of VECTORS, in VALUE (see probes.cuh). If MASKED, columns of weight 0 are left out.
// If it MARKS, it only zeroes the planes at each column where X is not finite.
//
// A thread takes ROWS rows by eight columns at a time. A block is `across` threads by 2^depth_bits, and takes one slice
// of the columns; the batch's row dimension counts the blocks that lie under one another.
#include "probes.cuh"
#include "sources.cuh"

enum { X, VECTORS, SUMS };
struct Settings { i64 rows, depth_bits, slices, slice_columns; };
typedef Arguments<3, Settings> Args;

constexpr int THREADS = 256, ROWS = 16 / sizeof(VALUE), WORDS = 8 / ROWS, SHARED_OCTETS = THREADS / WORDS;

// Rows past the end are the last one again, and columns past `end` are zero.
template <class Address>
DEVICE void read_tile(const Args& args, Address x, i64 first_row, u32 apart, i64 column, i64 end,
                      ELEMENT (&values)[ROWS][8]) {
    const i64 row_step = args.row_step(X), column_step = args.column_step(X);
    auto row = [&](int r) { return min(first_row + r * apart, args.settings.rows - 1); };
    if (ALONG_ROWS) {
        SOURCE::Raw raw[ROWS];
#pragma unroll
        for (int r = 0; r < ROWS; ++r) raw[r] = SOURCE::fetch(x + row(r) * row_step, column, end, column_step);
#pragma unroll
        for (int r = 0; r < ROWS; ++r) SOURCE::unpack(raw[r], values[r]);
        return;
    }
    const int present = min(end - column, 8ll);
    x += column * column_step;
#pragma unroll
    for (int i = 0; i < 8; ++i, x += column_step) {
#pragma unroll
        for (int r = 0; r < ROWS; ++r)
            values[r][i] = i < present ? SOURCE::element<ELEMENT>(x, row(r), row_step) : ELEMENT{};
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, sizeof(VALUE) == 4 ? 2 : 1) apply_probes(const Args args) {
    const Settings& settings = args.settings;
    const u32 depth_bits = settings.depth_bits, depth = 1u << depth_bits, across = THREADS >> depth_bits;
    // Neighbouring threads read neighbouring values.
    const u32 row_lane = ALONG_ROWS ? threadIdx.x >> depth_bits : threadIdx.x & (across - 1);
    const u32 column_lane = ALONG_ROWS ? threadIdx.x & (depth - 1) : threadIdx.x / across;
    // Backwards, to start with what the product left in the cache.
    const u32 block = gridDim.x - 1 - blockIdx.x, slices = settings.slices;
    Args::Place matrix = args.place(block / slices);
    const i64 top = matrix.row() * across * ROWS, start = block % slices * settings.slice_columns;
    const i64 end = min(start + settings.slice_columns, args.columns());
    matrix.index[RANK] = 0;
    const auto x = args.source<X>(matrix);
    char* vectors = args.at(VECTORS, matrix);

    // First a stretch of the planes, with an octet's words apart so that no two lanes share a bank. Then the sums.
    __shared__ union {
        uint4 words[PLANES][WORDS][SHARED_OCTETS];
        VALUE partial[PLANES * ROWS][THREADS];
    } shared;

    VALUE sums[PLANES][ROWS] = {};
#pragma unroll 1
    for (i64 stretch = start; stretch < end; stretch += 8 * SHARED_OCTETS) {
        const u32 octets = (min(end - stretch, i64(8 * SHARED_OCTETS)) + 7) / 8;
        if (!MARKS && threadIdx.x < octets * WORDS) {
#pragma unroll
            for (int plane = 0; plane < PLANES; ++plane) {
                const char* from = vectors + plane * args.row_step(VECTORS) + stretch * sizeof(VALUE);
                shared.words[plane][threadIdx.x % WORDS][threadIdx.x / WORDS] =
                    reinterpret_cast<const uint4*>(from)[threadIdx.x];
            }
        }
        __syncthreads();
#pragma unroll 1
        for (u32 octet = column_lane; octet < octets; octet += depth) {
            const i64 column = stretch + 8 * octet;
            ELEMENT values[ROWS][8];
            read_tile(args, x, top + row_lane, across, column, end, values);
            if (MARKS) {
#pragma unroll
                for (int e = 0; e < 8 * ROWS; ++e)
                    for (int plane = 0; plane < (is_finite(values[e / 8][e % 8]) ? 0 : PLANES); ++plane)
                        reinterpret_cast<VALUE*>(vectors + plane * args.row_step(VECTORS))[column + e % 8] = VALUE{};
                continue;
            }
#pragma unroll
            for (int word = 0; word < WORDS; ++word) {
                VALUE v[ROWS], wide[ROWS][ROWS];
                load_vector(reinterpret_cast<const char*>(&shared.words[SQUARES][word][octet]), v);
#pragma unroll
                for (int e = 0; e < ROWS * ROWS; ++e) {
                    const int r = e % ROWS, i = e / ROWS;
                    wide[r][i] = MASKED && real_part(v[i]) == 0 ? VALUE{} : cast<VALUE>(values[r][word * ROWS + i]);
                    sums[SQUARES][r] = multiply_add(cast<VALUE>(squared(wide[r][i])), v[i], sums[SQUARES][r]);
                }
#pragma unroll
                for (int plane = 0; plane < PROBES; ++plane) {
                    load_vector(reinterpret_cast<const char*>(&shared.words[plane][word][octet]), v);
#pragma unroll
                    for (int e = 0; e < ROWS * ROWS; ++e) {
                        VALUE& sum = sums[plane][e % ROWS];
                        sum = add_product(wide[e % ROWS][e / ROWS], v[e / ROWS], sum);
                    }
                }
            }
        }
        __syncthreads();
    }
    if (MARKS) return;

#pragma unroll
    for (int e = 0; e < PLANES * ROWS; ++e)
        shared.partial[e][column_lane * across + row_lane] = sums[e / ROWS][e % ROWS];
    __syncthreads();
    for (u32 result = threadIdx.x; result < PLANES * ROWS * across; result += THREADS) {
        const u32 e = result >> (8 - depth_bits), lane = result & (across - 1);
        const i64 row = top + e % ROWS * across + lane;
        if (row >= settings.rows) continue;
        VALUE sum = {};
        for (u32 other = 0; other < depth; ++other) sum = add(sum, shared.partial[e][other * across + lane]);
        add_to(reinterpret_cast<VALUE*>(args.at(SUMS, matrix) + e / ROWS * args.row_step(SUMS)) + row, sum);
    }
}
