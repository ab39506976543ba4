// SUMS += X times the planes of VECTORS, in VALUE (see probes.cuh). If MASKED, columns of weight 0 are left out.
// If it MARKS, it only zeroes the planes at each column where X is not finite.
//
// A thread takes ROWS rows by eight columns at a time. A block is `across` threads by 2^depth_bits, and takes one slice
// of the columns (blockIdx.y); the batch's row dimension counts a matrix's blocks.
#include "probes.cuh"
#include "sources.cuh"

enum { X, VECTORS, SUMS };
struct Settings { i64 rows, depth_bits, slice_columns; };
typedef Arguments<3, Settings> Args;

constexpr int THREADS = 256, ROWS = 16 / sizeof(VALUE);

extern "C" __global__ void __launch_bounds__(THREADS, sizeof(VALUE) == 4 ? 2 : 1) apply_probes(const Args args) {
    const Settings& settings = args.settings;
    const u32 depth_bits = settings.depth_bits, depth = 1u << depth_bits, across = THREADS >> depth_bits;
    // Neighbouring threads read neighbouring values.
    const u32 row_lane = ALONG_ROWS ? threadIdx.x >> depth_bits : threadIdx.x & (across - 1);
    const u32 column_lane = ALONG_ROWS ? threadIdx.x & (depth - 1) : threadIdx.x / across;
    // Backwards, to start with what the product left in the cache.
    Args::Place matrix = args.place(gridDim.x - 1 - blockIdx.x);
    const i64 top = matrix.row() * across * ROWS, start = blockIdx.y * settings.slice_columns;
    const i64 end = min(start + settings.slice_columns, args.columns());
    matrix.index[RANK] = 0;
    const char* x = args.at(X, matrix);
    char* vectors = args.at(VECTORS, matrix);

    VALUE sums[PLANES][ROWS] = {};
#pragma unroll 1
    for (i64 column = start + 8 * column_lane; column < end; column += 8 * depth) {
        ELEMENT values[ROWS][8];
        SOURCE::Raw raw[ROWS];
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            const i64 row = min(top + r * across + row_lane, settings.rows - 1);
            if (ALONG_ROWS) raw[r] = SOURCE::fetch(x + row * args.row_step(X), column, end, args.column_step(X));
            else {
#pragma unroll
                for (int i = 0; i < 8; ++i) {
                    const char* line = x + (column + i) * args.column_step(X);
                    values[r][i] = column + i < end ? SOURCE::element<ELEMENT>(line, row, args.row_step(X)) : ELEMENT{};
                }
            }
        }
#pragma unroll
        for (int r = 0; r < (ALONG_ROWS ? ROWS : 0); ++r) SOURCE::unpack(raw[r], values[r]);

        char* planes = vectors + column * sizeof(VALUE);
        if (MARKS) {
#pragma unroll
            for (int e = 0; e < 8 * ROWS; ++e)
                for (int plane = 0; plane < (is_finite(values[e / 8][e % 8]) ? 0 : PLANES); ++plane)
                    reinterpret_cast<VALUE*>(planes + plane * args.row_step(VECTORS))[e % 8] = VALUE{};
            continue;
        }
        VALUE v[8], wide[ROWS][8];
        load_vector(planes + SQUARES * args.row_step(VECTORS), v);
#pragma unroll
        for (int e = 0; e < 8 * ROWS; ++e) {
            const int r = e % ROWS, i = e / ROWS;
            wide[r][i] = MASKED && real_part(v[i]) == 0 ? VALUE{} : cast<VALUE>(values[r][i]);
            sums[SQUARES][r] = multiply_add(cast<VALUE>(squared(wide[r][i])), v[i], sums[SQUARES][r]);
        }
#pragma unroll
        for (int plane = 0; plane < PROBES; ++plane) {
            load_vector(planes + plane * args.row_step(VECTORS), v);
#pragma unroll
            for (int e = 0; e < 8 * ROWS; ++e)
                sums[plane][e % ROWS] = multiply_add(wide[e % ROWS][e / ROWS], v[e / ROWS], sums[plane][e % ROWS]);
        }
    }
    if (MARKS) return;

    __shared__ VALUE partial[PLANES * ROWS][THREADS];
#pragma unroll
    for (int e = 0; e < PLANES * ROWS; ++e) partial[e][column_lane * across + row_lane] = sums[e / ROWS][e % ROWS];
    __syncthreads();
    for (u32 result = threadIdx.x; result < PLANES * ROWS * across; result += THREADS) {
        const u32 e = result >> (8 - depth_bits), lane = result & (across - 1);
        const i64 row = top + e % ROWS * across + lane;
        if (row >= settings.rows) continue;
        VALUE sum = {};
        for (u32 other = 0; other < depth; ++other) sum = add(sum, partial[e][other * across + lane]);
        add_to(reinterpret_cast<VALUE*>(args.at(SUMS, matrix) + e / ROWS * args.row_step(SUMS)) + row, sum);
    }
}
