// What the kernels that multiply by a quantized weight without materialising it share.
// They compute out = x @ weight.T + bias; the WARPS warps of a block share some rows of the weight and take
// turns along K.
#include "arguments.cuh"
#include "sources.cuh"

enum { X, WEIGHT, OUT, BIAS };
struct Settings { i64 k; };
typedef Arguments<4, Settings> Args;

// Past the end it is the last row again, whose results are dropped.
DEVICE const char* weight_row(const Args& args, i64 row) {
    return args.start[WEIGHT] + min(row, args.columns() - 1) * args.column_step(WEIGHT);
}

DEVICE void store_result(const Args& args, i64 token, i64 row, f32 sum) {
    if (token >= args.rows() || row >= args.columns()) return;
    const char* bias = args.start[BIAS] + row * args.column_step(BIAS);
    if (HAS_BIAS) sum = add(sum, cast<f32>(*reinterpret_cast<const BIAS_TYPE*>(bias)));
    char* out = args.start[OUT] + token * args.row_step(OUT) + row * args.column_step(OUT);
    *reinterpret_cast<OUT_TYPE*>(out) = cast<OUT_TYPE>(sum);
}
