// Rounding to TF32 turns the largest finite FP32 values (finfo.max, as masks and nan_to_num leave it) into
// infinities. Such a value spoils a whole row or column of the result, so looking at the first element of each
// finds them all, at almost no cost. The spoiled lines are then computed again, slowly, in WIDE.
//
// A matrix has a line for each row and for each column but the first. Only a line's own block writes its first
// element, so no block can hide another's damage. The batch's row dimension counts the lines.
#include "arguments.cuh"

enum { A, B, OUT, C, BIAS };
struct Settings { i64 m, n, k; };
typedef Arguments<5, Settings> Args;

constexpr int LINES = 32, THREADS = 256;

DEVICE bool is_spoiled(f32 value) { return !is_finite(value); }
DEVICE bool is_spoiled(c64 value) { return is_spoiled(value.re) || is_spoiled(value.im); }
DEVICE bool overflows(f32 value) { return is_finite(value) && (__float_as_uint(value) & 0x7FFFFFFF) >= 0x7F7FF000; }
DEVICE bool overflows(c64 value) { return overflows(value.re) || overflows(value.im); }

struct Line {
    Args::Place matrix;
    i64 row, column;  // of its first element

    DEVICE Line(const Args& args, int index) {
        matrix = args.place(i64(blockIdx.x) * LINES + index);
        row = matrix.row() < args.settings.m ? matrix.row() : 0;
        column = max(matrix.row() - args.settings.m + 1, 0ll);
        matrix.index[RANK] = 0;
    }

    DEVICE TYPE& at(const Args& args, int view, i64 i, i64 j) const {
        return *reinterpret_cast<TYPE*>(args.at(view, matrix) + i * args.row_step(view) + j * args.column_step(view));
    }

    DEVICE void compute(const Args& args, i64 i, i64 j) const {
        WIDE sum = {};
        for (i64 k = 0; k < args.settings.k; ++k)
            sum = add(sum, multiply(cast<WIDE>(at(args, A, i, k)), cast<WIDE>(at(args, B, k, j))));
        if (ALPHA) sum = multiply(scalar<WIDE>(args.alpha), sum);
        if (HAS_C) sum = add(sum, multiply(scalar<WIDE>(args.beta), cast<WIDE>(at(args, C, i, j))));
        if (HAS_BIAS) sum = add(sum, cast<WIDE>(at(args, BIAS, i, j)));
        at(args, OUT, i, j) = cast<TYPE>(sum);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) repair_tf32(const Args args) {
    __shared__ bool spoiled[LINES], by_row[LINES], by_column[LINES];
    if (threadIdx.x < LINES) {
        const Line line(args, threadIdx.x);
        spoiled[threadIdx.x] = line.matrix.exists && is_spoiled(line.at(args, OUT, line.row, line.column));
        by_row[threadIdx.x] = by_column[threadIdx.x] = false;
    }
    __syncthreads();
    if (!__any_sync(~0u, spoiled[threadIdx.x % LINES])) return;
#pragma unroll 1
    for (int index = 0; index < LINES; ++index) {
        if (!spoiled[index]) continue;
        const Line line(args, index);
        for (i64 k = threadIdx.x; k < args.settings.k; k += THREADS) {
            if (overflows(line.at(args, A, line.row, k))) by_row[index] = true;
            if (overflows(line.at(args, B, k, line.column))) by_column[index] = true;
        }
        __syncthreads();
        // With neither, the infinity or NaN is the data's own.
        i64 length = by_row[index] || by_column[index];
        if (line.row && by_row[index]) length = args.settings.n;
        if (line.column && by_column[index]) length = args.settings.m;
        for (i64 step = threadIdx.x; step < length; step += THREADS)
            line.compute(args, line.row ? line.row : step, line.row ? step : line.column);
    }
}
