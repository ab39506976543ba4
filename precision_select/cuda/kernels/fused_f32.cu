// The fused product in FP32, for TOKENS rows of x.
// A warp takes ROWS rows of the weight, so that each value of x that it loads is used ROWS times.
#include "fused.cuh"

typedef Dense<X_TYPE, true> Tokens;

// Eight rows need more registers for many tokens, for a format with a table, and with some cards' compilers.
#if __CUDA_ARCH__ >= 860 && __CUDA_ARCH__ < 1000
constexpr bool IS_CROWDED = ROWS > 4 && (TOKENS > 4 || SOURCE::LOOKS_UP);
#else
constexpr bool IS_CROWDED = ROWS > 4;
#endif
constexpr int LEAST_BLOCKS = (TOKENS <= 4 ? 4 : 3) - IS_CROWDED;

extern "C" __global__ void __launch_bounds__(32 * WARPS, LEAST_BLOCKS) fused_f32(const Args args) {
    const i64 first_row = i64(blockIdx.x) * ROWS;
    // A turn covers whole blocks, so a thread's place within its block never changes.
    constexpr u32 TURN = WARPS * 32 * 8 * SOURCE::OCTETS;
    const u32 start = bundle_start(threadIdx.x);
    const char* rows[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) rows[r] = weight_row(args, first_row + r);
    const char* tokens = args.start[X];

    f32 sums[ROWS][TOKENS] = {};
#pragma unroll 1
    for (u32 column = start; column < args.settings.k; column += TURN) {
        SOURCE::Raw raw[SOURCE::OCTETS][ROWS];
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
#pragma unroll
            for (int o = 0; o < SOURCE::OCTETS; ++o)
                raw[o][r] = SOURCE::fetch_present(rows[r], start, o * SOURCE::APART);
            rows[r] += SOURCE::bytes_of(TURN);
        }
#pragma unroll
        for (int o = 0; o < SOURCE::OCTETS; ++o) {
            f32 weights[ROWS][8];
#pragma unroll
            for (int r = 0; r < ROWS; ++r) SOURCE::unpack(raw[o][r], weights[r]);
#pragma unroll
            for (int t = 0; t < TOKENS; ++t) {
                f32 x[8];
                Tokens::unpack(Tokens::fetch_present(tokens + t * args.row_step(X), start, o * SOURCE::APART), x);
#pragma unroll
                for (int i = 0; i < 8 * ROWS; ++i)
                    sums[i % ROWS][t] = multiply_add(weights[i % ROWS][i / ROWS], x[i / ROWS], sums[i % ROWS][t]);
            }
        }
        tokens += Tokens::bytes_of(TURN);
    }

    __shared__ f32 partial[ROWS * TOKENS][32 * WARPS + 4];
#pragma unroll
    for (int i = 0; i < ROWS * TOKENS; ++i) partial[i][threadIdx.x] = sums[i % ROWS][i / ROWS];
    __syncthreads();
    // Four neighbouring threads add up one result.
    for (u32 first = 0; first < ROWS * TOKENS; first += 8 * WARPS) {
        const u32 result = first + threadIdx.x / 4;
        f32 sum = 0;
        if (result < ROWS * TOKENS) {
#pragma unroll
            for (int i = 0; i < 8 * WARPS; ++i) sum = add(sum, partial[result][4 * i + threadIdx.x % 4]);
        }
        sum = add(sum, __shfl_xor_sync(~0u, sum, 1));
        sum = add(sum, __shfl_xor_sync(~0u, sum, 2));
        if (threadIdx.x % 4 == 0) store_result(args, result / ROWS, first_row + result % ROWS, sum);
    }
}
