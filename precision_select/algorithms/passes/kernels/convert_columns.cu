// Convert a guarded operand whose K runs down the columns, each column with its own scale.
// A block takes a STRIP of columns by one band of rows. `measure_columns` leaves the size of each column in
// each band, and `convert_columns` merges those. The batch's row dimension counts the bands.
// If BALANCED, they replace an earlier conversion with a balanced one where that is needed.
#include "balance.cuh"
#include "centring.cuh"
#include "guard.cuh"
#include "sources.cuh"

enum { FROM, TO, EXPONENTS, SIZES, A_LEVELS, B_LEVELS, MISSING, ROW_FACTORS, COLUMN_FACTORS };
struct Settings { i64 source_rows, source_columns, rows, band_rows, strips, side; Parts parts; };
typedef Arguments<9, Settings> Args;

constexpr int THREADS = 256, ROWS_AT_ONCE = THREADS / (STRIP / 8);
constexpr int DEPTH = (BALANCED ? 2 : 4) / (is_complex<VALUE> ? 2 : 1);

struct Band {
    Args::Place matrix;
    Shifts shifts;
    i64 index, first_row, end_row, strip_column, column;

    DEVICE Band(const Args& args, u32 block) {
        const u32 strips = args.settings.strips;
        matrix = args.place(block / strips);
        index = matrix.row();
        matrix.index[RANK] = 0;
        if (BALANCED) shifts = Shifts(args, A_LEVELS, matrix);
        first_row = index * args.settings.band_rows + threadIdx.x / (STRIP / 8);
        end_row = min((index + 1) * args.settings.band_rows, args.settings.rows);
        strip_column = i64(block % strips) * STRIP;
        column = strip_column + threadIdx.x % (STRIP / 8) * 8;
    }

    DEVICE void read(const Args& args, i64 first, VALUE (&values)[DEPTH][8]) const {
        SOURCE::Raw raw[DEPTH];
#pragma unroll
        for (int d = 0; d < DEPTH; ++d) {
            const i64 row = first + d * ROWS_AT_ONCE;
            const bool present = row < min(end_row, args.settings.source_rows);
            const auto from = args.source<FROM>(matrix) + (present ? row : 0) * args.row_step(FROM);
            raw[d] = SOURCE::fetch(from, column, present ? args.settings.source_columns : 0, args.column_step(FROM));
        }
#pragma unroll
        for (int d = 0; d < DEPTH; ++d) {
            SOURCE::unpack(raw[d], values[d]);
            const i64 row = first + d * ROWS_AT_ONCE;
            if (CENTRED && row < min(end_row, args.settings.source_rows) && column < args.settings.source_columns)
                centre(values[d], reinterpret_cast<const f32*>(args.at(ROW_FACTORS, matrix))[row],
                       args.at(COLUMN_FACTORS, matrix) + column * sizeof(f32));
        }
    }

    DEVICE int shift(const Args& args, i64 row) const {
        return shifts.at(min(row, args.settings.source_rows - 1));
    }

    DEVICE int* exponents(const Args& args) const { return reinterpret_cast<int*>(args.at(EXPONENTS, matrix)); }

    DEVICE Size* sizes(const Args& args, i64 band) const {
        return reinterpret_cast<Size*>(args.at(SIZES, matrix) + band * args.row_step(SIZES)) + strip_column;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) measure_columns(const Args args) {
    if (BALANCED && !needs_balancing(args, MISSING)) return;
    const Band band(args, blockIdx.x);
    Size sizes[8];
    int undone[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        sizes[i] = Size::of_nothing();
        const i64 column = min(band.column + i, args.settings.source_columns - 1);
        undone[i] = BALANCED ? band.exponents(args)[column] - HEADROOM : 0;
    }
    for (i64 row = band.first_row; row < band.end_row; row += DEPTH * ROWS_AT_ONCE) {
        VALUE values[DEPTH][8];
        band.read(args, row, values);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            VALUE down[DEPTH];
#pragma unroll
            for (int d = 0; d < DEPTH; ++d) {
                down[d] = values[d][i];
                if (BALANCED) down[d] = shifted(down[d], band.shift(args, row + d * ROWS_AT_ONCE) - undone[i]);
            }
            sizes[i].absorb(down);
        }
    }
    __shared__ Size found[ROWS_AT_ONCE][STRIP];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        sizes[i].exponent += undone[i];
        found[threadIdx.x / (STRIP / 8)][threadIdx.x % (STRIP / 8) * 8 + i] = sizes[i];
    }
    __syncthreads();
    if (threadIdx.x < STRIP && band.strip_column + threadIdx.x < args.settings.source_columns) {
        Size size = Size::of_nothing();
        for (int row = 0; row < ROWS_AT_ONCE; ++row) size.merge(found[row][threadIdx.x]);
        band.sizes(args, band.index)[threadIdx.x] = size;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) convert_columns(const Args args) {
    if (BALANCED && !needs_balancing(args, MISSING)) return;
    // Backwards, to start with what the measuring pass left in the cache.
    const Band band(args, gridDim.x - 1 - blockIdx.x);
    __shared__ Size found[THREADS];
    __shared__ int exponents[STRIP];
    const i64 column = band.strip_column + threadIdx.x % STRIP;
    const bool present = column < args.settings.source_columns;
    Size size = Size::of_nothing();
#pragma unroll 8
    for (i64 index = threadIdx.x / STRIP; index < (present ? args.rows() : 0); index += THREADS / STRIP)
        size.merge(band.sizes(args, index)[threadIdx.x % STRIP]);
    found[threadIdx.x] = size;
    __syncthreads();
    if (threadIdx.x < STRIP) {
        for (int other = STRIP; other < THREADS; other += STRIP) size.merge(found[other + threadIdx.x]);
        exponents[threadIdx.x] = size.scale_exponent();
        if (present && band.index == 0) band.exponents(args)[column] = size.scale_exponent();
    }
    __syncthreads();
    start_missing(args, MISSING);
    if (band.column >= args.columns()) return;
    char* to = args.at(TO, band.matrix) + band.column * STORED_BYTES;
    for (i64 row = band.first_row; row < band.end_row; row += DEPTH * ROWS_AT_ONCE) {
        VALUE values[DEPTH][8];
        band.read(args, row, values);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            VALUE down[DEPTH];
#pragma unroll
            for (int d = 0; d < DEPTH; ++d) down[d] = values[d][i];
            const int exponent = exponents[band.column - band.strip_column + i];
            if (!BALANCED) apply_scale(down, exponent);
#pragma unroll
            for (int d = 0; d < DEPTH; ++d) {
                if (BALANCED) down[d] = shifted(down[d], band.shift(args, row + d * ROWS_AT_ONCE) - exponent);
                values[d][i] = down[d];
            }
        }
#pragma unroll
        for (int d = 0; d < DEPTH; ++d) {
            const i64 target_row = row + d * ROWS_AT_ONCE;
            if (BALANCE == STARTS_LEVELS && band.column == 0 && target_row < band.end_row) {
                int level = 0;
#pragma unroll
                for (int i = 0; i < 8; ++i) level = max(level, starting_level(values[d][i]));
                levels_of(args, A_LEVELS, band.matrix, args.settings.side)[target_row] = level;
            }
            if (target_row < band.end_row)
                store_inputs(to + target_row * args.row_step(TO), values[d], args.settings.parts);
        }
    }
}
