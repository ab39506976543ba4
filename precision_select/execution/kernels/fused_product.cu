// out = x @ weight.T + bias for TOKENS rows of x, reading the weight's blocks directly and summing in FP32.
// A warp takes ROWS rows of the weight, so that each value of x that it loads is used ROWS times.
// The WARPS warps of a block share those rows and take turns along K.
#include "arguments.cuh"
#include "sources.cuh"

enum { X, WEIGHT, OUT, BIAS };
struct Settings { i64 k; };
typedef Arguments<4, Settings> Args;
typedef Dense<X_TYPE, true> Tokens;

extern "C" __global__ void __launch_bounds__(32 * WARPS) fused_product(const Args args) {
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const i64 first_row = i64(blockIdx.x) * ROWS;
    const char* rows[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r)
        rows[r] = args.start[WEIGHT] + min(first_row + r, args.columns() - 1) * args.column_step(WEIGHT);

    const u32 octets = args.settings.k / 8;
#if PREFETCH
    const u32 row_bytes = args.settings.k * SOURCE::BYTES_OF_256 / 256;
#pragma unroll
    for (int r = 0; r < ROWS; ++r)
        if (threadIdx.x * 128 < row_bytes) prefetch(rows[r] + threadIdx.x * 128);
#endif

    // A warp covers 256 values a turn, so a lane's place within its block never changes.
    f32 sums[ROWS][TOKENS] = {};
    constexpr int unrolled = UNROLL;
#pragma unroll unrolled
    for (u32 turn = warp; turn * 32 + lane < octets; turn += WARPS) {
        SOURCE::Raw raw[ROWS];
#pragma unroll
        for (int r = 0; r < ROWS; ++r) raw[r] = SOURCE::fetch_present(rows[r] + size_t(turn) * SOURCE::BYTES_OF_256, lane);
        f32 weights[ROWS][8];
#pragma unroll
        for (int r = 0; r < ROWS; ++r) SOURCE::unpack(raw[r], weights[r]);
#pragma unroll
        for (int t = 0; t < TOKENS; ++t) {
            f32 x[8];
            const char* token = args.start[X] + t * args.row_step(X);
            Tokens::unpack(Tokens::fetch_present(token + size_t(turn) * Tokens::BYTES_OF_256, lane), x);
#pragma unroll
            for (int i = 0; i < 8 * ROWS; ++i)
                sums[i % ROWS][t] = multiply_add(weights[i % ROWS][i / ROWS], x[i / ROWS], sums[i % ROWS][t]);
        }
    }

    __shared__ f32 partial[ROWS * TOKENS][32 * WARPS + 4];
#pragma unroll
    for (int i = 0; i < ROWS * TOKENS; ++i) partial[i][threadIdx.x] = sums[i % ROWS][i / ROWS];
    __syncthreads();
    // Four neighbouring threads add up one result.
    for (u32 start = 0; start < ROWS * TOKENS; start += 8 * WARPS) {
        const u32 result = start + threadIdx.x / 4;
        f32 sum = 0;
        if (result < ROWS * TOKENS) {
#pragma unroll
            for (int i = 0; i < 8 * WARPS; ++i) sum = add(sum, partial[result][4 * i + threadIdx.x % 4]);
        }
        sum = add(sum, __shfl_xor_sync(~0u, sum, 1));
        sum = add(sum, __shfl_xor_sync(~0u, sum, 2));
        const i64 row = first_row + result % ROWS, token = result / ROWS;
        if (threadIdx.x % 4 || result >= ROWS * TOKENS || row >= args.columns()) continue;
        if (HAS_BIAS) sum = add(sum, cast<f32>(*reinterpret_cast<const BIAS_TYPE*>(args.start[BIAS] + row * args.column_step(BIAS))));
        *reinterpret_cast<OUT_TYPE*>(args.start[OUT] + token * args.row_step(OUT) + row * args.column_step(OUT)) = cast<OUT_TYPE>(sum);
    }
}
