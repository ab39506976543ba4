// Convert a guarded operand whose K runs down the columns, each column with its own scale.
// A block takes a strip of 64 columns by one band of rows. `measure_columns` leaves the size of each column in
// each band, and `convert_columns` merges those. The batch's row dimension counts the bands.
#include "arguments.cuh"
#include "guard.cuh"
#include "sources.cuh"

enum { FROM, TO, EXPONENTS, SIZES };
struct Settings { i64 source_rows, source_columns, rows, band_rows, strips; Parts parts; };
typedef Arguments<4, Settings> Args;

constexpr int STRIP = 64, THREADS = 256, ROWS_AT_ONCE = THREADS / (STRIP / 8), DEPTH = 4;

struct Band {
    Args::Place matrix;
    i64 index, first_row, end_row, strip_column, column;

    DEVICE Band(const Args& args, u32 block) {
        const u32 strips = args.settings.strips;
        matrix = args.place(block / strips);
        index = matrix.row();
        matrix.index[RANK] = 0;
        first_row = index * args.settings.band_rows + threadIdx.x / (STRIP / 8);
        end_row = min((index + 1) * args.settings.band_rows, args.settings.rows);
        strip_column = i64(block % strips) * STRIP;
        column = strip_column + threadIdx.x % (STRIP / 8) * 8;
    }

    DEVICE void read(const Args& args, i64 row, VALUE (&values)[DEPTH][8]) const {
        SOURCE::Raw raw[DEPTH];
#pragma unroll
        for (int d = 0; d < DEPTH; ++d, row += ROWS_AT_ONCE) {
            const bool present = row < min(end_row, args.settings.source_rows);
            const char* from = args.at(FROM, matrix) + (present ? row : 0) * args.row_step(FROM);
            raw[d] = SOURCE::fetch(from, column, present ? args.settings.source_columns : 0, args.column_step(FROM));
        }
#pragma unroll
        for (int d = 0; d < DEPTH; ++d) SOURCE::unpack(raw[d], values[d]);
    }

    DEVICE Size* sizes(const Args& args, i64 band) const {
        return reinterpret_cast<Size*>(args.at(SIZES, matrix) + band * args.row_step(SIZES)) + strip_column;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) measure_columns(const Args args) {
    const Band band(args, blockIdx.x);
    Size sizes[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) sizes[i] = Size::of_nothing();
    for (i64 row = band.first_row; row < band.end_row; row += DEPTH * ROWS_AT_ONCE) {
        VALUE values[DEPTH][8];
        band.read(args, row, values);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            VALUE down[DEPTH];
#pragma unroll
            for (int d = 0; d < DEPTH; ++d) down[d] = values[d][i];
            sizes[i].absorb(down);
        }
    }
    __shared__ Size found[ROWS_AT_ONCE][STRIP];
#pragma unroll
    for (int i = 0; i < 8; ++i) found[threadIdx.x / (STRIP / 8)][threadIdx.x % (STRIP / 8) * 8 + i] = sizes[i];
    __syncthreads();
    if (threadIdx.x < STRIP && band.strip_column + threadIdx.x < args.settings.source_columns) {
        Size size = Size::of_nothing();
        for (int row = 0; row < ROWS_AT_ONCE; ++row) size.merge(found[row][threadIdx.x]);
        band.sizes(args, band.index)[threadIdx.x] = size;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) convert_columns(const Args args) {
    // Backwards, to start with what the measuring pass left in the cache.
    const Band band(args, gridDim.x - 1 - blockIdx.x);
    __shared__ int exponents[STRIP];
    if (threadIdx.x < STRIP) {
        Size size = Size::of_nothing();
        const i64 column = band.strip_column + threadIdx.x;
        const bool present = column < args.settings.source_columns;
#pragma unroll 8
        for (i64 index = 0; index < (present ? args.rows() : 0); ++index)
            size.merge(band.sizes(args, index)[threadIdx.x]);
        exponents[threadIdx.x] = size.scale_exponent();
        if (present && band.index == 0)
            reinterpret_cast<int*>(args.at(EXPONENTS, band.matrix))[column] = size.scale_exponent();
    }
    __syncthreads();
    if (band.column >= args.columns()) return;
    char* to = args.at(TO, band.matrix) + band.column * sizeof(TARGET);
    for (i64 row = band.first_row; row < band.end_row; row += DEPTH * ROWS_AT_ONCE) {
        VALUE values[DEPTH][8];
        band.read(args, row, values);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            VALUE down[DEPTH];
#pragma unroll
            for (int d = 0; d < DEPTH; ++d) down[d] = values[d][i];
            apply_scale(down, exponents[band.column - band.strip_column + i]);
#pragma unroll
            for (int d = 0; d < DEPTH; ++d) values[d][i] = down[d];
        }
#pragma unroll
        for (int d = 0; d < DEPTH; ++d) {
            const i64 target_row = row + d * ROWS_AT_ONCE;
            if (target_row < band.end_row)
                store_inputs(to + target_row * args.row_step(TO), values[d], args.settings.parts);
        }
    }
}
