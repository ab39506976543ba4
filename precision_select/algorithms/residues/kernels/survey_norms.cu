// The norms of an operand's rows and of its columns, in one pass. K runs ALONG_ROWS, or down the columns.
// A block takes a tile, and leaves a slab of each kind for merge_norms.cu. The batch's row dimension counts the bands.
// A line of the product that has a value which is not finite gets NaN; across K such values are left out.
// If BALANCED, it replaces those of the product's lines, where there are shifts.
#include "norms.cuh"
#include "sources.cuh"

enum { FROM, OF_ROWS, OF_COLUMNS, SHIFTS };
struct Settings { i64 rows, band_rows, strips, sign; };
typedef Arguments<4, Settings> Args;

constexpr int WARPS = 8, DEPTH = is_complex<VALUE> ? 1 : 2;

DEVICE Norm norm_of(VALUE value, int shift, bool& is_finite) {
    const Parted first(part_of<0>(value)), second(part_of<1>(value));
    Norm norm = Norm::of(first);
    if (is_complex<VALUE>) norm.merge(Norm::of(second));
    is_finite = first.is_finite && second.is_finite;
    norm.exponent += shift;
    return norm;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) survey_norms(const Args args) {
    const u32 strips = args.settings.strips, strip = blockIdx.x % strips;
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    Args::Place matrix = args.place(blockIdx.x / strips);
    const i64 band = matrix.row(), column = strip * 256ll + 8 * lane, rows = args.settings.rows;
    matrix.index[RANK] = 0;
    const Shifts shifts = {reinterpret_cast<const int*>(args.at(SHIFTS, matrix)), int(args.settings.sign)};
    if (BALANCED && !shifts.exist()) return;
    const auto from = args.source<FROM>(matrix);
    Norm* of_rows = reinterpret_cast<Norm*>(args.at(OF_ROWS, matrix) + strip * args.row_step(OF_ROWS));
    const f32 not_finite = __uint_as_float(0x7FC00000u);

    Norm down[8];
    int column_shifts[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
        column_shifts[i] = BALANCED && ALONG_ROWS && column + i < args.columns() ? shifts.at(column + i) : 0;
    const i64 first_row = band * args.settings.band_rows, end_row = min(first_row + args.settings.band_rows, rows);
    for (i64 top = first_row; top < end_row; top += WARPS * DEPTH) {
        SOURCE::Raw raw[DEPTH];
#pragma unroll
        for (int d = 0; d < DEPTH; ++d) {
            const i64 row = top + d * WARPS + warp;
            raw[d] = SOURCE::fetch(from + min(row, rows - 1) * args.row_step(FROM), column,
                                   row < rows ? args.columns() : 0, args.column_step(FROM));
        }
#pragma unroll
        for (int d = 0; d < DEPTH; ++d) {
            const i64 row = top + d * WARPS + warp;
            const int row_shift = BALANCED && !ALONG_ROWS && row < rows ? shifts.at(row) : 0;
            VALUE values[8];
            SOURCE::unpack(raw[d], values);
            Norm own[8], across;
            bool all_finite = true;
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                bool is_finite;
                own[i] = norm_of(values[i], row_shift + column_shifts[i], is_finite);
                down[i].merge(own[i]);
                if (!ALONG_ROWS && !is_finite) down[i].squares = not_finite;
                all_finite &= is_finite;
                across.exponent = max(across.exponent, own[i].exponent);
            }
            if (BALANCED && !ALONG_ROWS) continue;
#pragma unroll
            for (u32 distance = 1; distance < 32; distance *= 2)
                across.exponent = max(across.exponent, __shfl_xor_sync(~0u, across.exponent, distance));
            if (ALONG_ROWS && !all_finite) across.squares = not_finite;
#pragma unroll
            for (int i = 0; i < 8; ++i) across.squares += own[i].squares_at(across.exponent);
#pragma unroll
            for (u32 distance = 1; distance < 32; distance *= 2)
                across.squares += __shfl_xor_sync(~0u, across.squares, distance);
            if (lane == 0 && row < rows) of_rows[row] = across;
        }
    }
    if (BALANCED && ALONG_ROWS) return;

    __shared__ int exponents[WARPS][256];
    __shared__ f32 squares[WARPS][256];
#pragma unroll
    for (int i = 0; i < 8; ++i)
        exponents[warp][8 * lane + i] = down[i].exponent, squares[warp][8 * lane + i] = down[i].squares;
    __syncthreads();
    Norm norm;
#pragma unroll
    for (int other = 0; other < WARPS; ++other)
        norm.merge({exponents[other][threadIdx.x], squares[other][threadIdx.x]});
    Norm* of_columns = reinterpret_cast<Norm*>(args.at(OF_COLUMNS, matrix) + band * args.row_step(OF_COLUMNS));
    if (strip * 256ll + threadIdx.x < args.columns()) of_columns[strip * 256ll + threadIdx.x] = norm;
}
