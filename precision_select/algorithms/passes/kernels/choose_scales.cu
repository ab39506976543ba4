// The factors of one key head's channels, from the sizes that its bands have.
// torch/attention/scales.py has the same rule.
// alpha is softmax's own factor.
#include "arguments.cuh"

enum { QUERIES, KEYS, VALUES, FACTORS };
struct Settings { i64 query_bands, key_bands; };
typedef Arguments<4, Settings> Args;

DEVICE int within_reach(int exponent) { return max(-REACH, min(exponent, REACH)); }

DEVICE int exponent_of(const Args& args, const Args::Place& head, int view, i64 bands, f32 factor) {
    const char* sizes = args.at(view, head) + sizeof(f32) * threadIdx.x;
    f32 largest = 0;
#pragma unroll 8
    for (i64 band = 0; band < bands; ++band)
        largest = fmaxf(largest, *reinterpret_cast<const f32*>(sizes + band * args.row_step(view)));
    return is_zero(largest) ? 0 : within_reach(exponent_above(multiply(largest, factor)));
}

extern "C" __global__ void choose_scales(const Args args) {
    if (threadIdx.x >= args.columns()) return;
    const Args::Place head = args.place(blockIdx.x);
    const f32 scale = scalar<f32>(args.alpha);
    const int queries = exponent_of(args, head, QUERIES, args.settings.query_bands, scale);
    const int keys = exponent_of(args, head, KEYS, args.settings.key_bands, 1);
    const int values = exponent_of(args, head, VALUES, args.settings.key_bands, 1);
    const int shift = within_reach(min(((queries + keys) >> 1) + KEYS_LEAD, TOP) - keys);
    const f32 factors[4] = {
        scaled(scale, -shift), scaled(1.0f, shift), scaled(1.0f, LARGEST_VALUE - values), scaled(1.0f, values - LARGEST_VALUE)};
#pragma unroll
    for (int kind = 0; kind < 4; ++kind)
        reinterpret_cast<f32*>(args.at(FACTORS, head) + kind * args.row_step(FACTORS))[threadIdx.x] = factors[kind];
}
