// The fused product on tensor cores, in BF16 with FP32 accumulation, for up to TOKENS rows of x (a multiple
// of 8) that are BF16 already. A warp takes ROWS rows of the weight (a multiple of 16).
// The instruction gives each row to four lanes, and any order of K will do as long as x takes the same.
#include "fused.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS, TOKENS <= 32 ? 2 : 1) fused_bf16(const Args args) {
    const u32 warp = threadIdx.x / 32, line = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
    const i64 first_row = i64(blockIdx.x) * ROWS;
    constexpr u32 SHARE = 4 * 8 * SOURCE::OCTETS, TURN = WARPS * SHARE;
    static_assert(TURN % 256 == 0, "a turn covers whole blocks, so a thread's place within its block never changes");
    const u32 start = bundle_start(4 * warp + quarter), k = args.settings.k;
    const char *rows[ROWS / 8], *tokens[TOKENS / 8];
#pragma unroll
    for (int r = 0; r < ROWS / 8; ++r) rows[r] = weight_row(args, first_row + 8 * r + line);
#pragma unroll
    for (int t = 0; t < TOKENS / 8; ++t)
        tokens[t] = args.start[X] + min(i64(8 * t + line), args.rows() - 1) * args.row_step(X);

    f32 sums[ROWS / 16][TOKENS / 8][4] = {};
#pragma unroll 1
    for (u32 turn = 0; turn * TURN < k; ++turn) {
        const bool present = turn * TURN + start < k;
        SOURCE::Raw raw[SOURCE::OCTETS][ROWS / 8] = {};
        if (present) {
#pragma unroll
            for (int i = 0; i < SOURCE::OCTETS * ROWS / 8; ++i) {
                const int o = i / (ROWS / 8), r = i % (ROWS / 8);
                raw[o][r] = SOURCE::fetch_present(rows[r] + turn * SOURCE::bytes_of(TURN), start, o * SOURCE::APART);
            }
        }
#pragma unroll
        for (int o = 0; o < SOURCE::OCTETS; ++o) {
            u32 weights[ROWS / 16][2][4];
#pragma unroll
            for (int r = 0; r < ROWS / 8; ++r) {
                f32 values[8];
                SOURCE::unpack(raw[o][r], values);
#pragma unroll
                for (int i = 0; i < 4; ++i)
                    weights[r / 2][i / 2][i % 2 * 2 + r % 2] = pack_bfloats(values[2 * i], values[2 * i + 1]);
            }
#pragma unroll
            for (int t = 0; t < TOKENS / 8; ++t) {
                u32 x[4] = {};
                if (present)
                    load_vector(tokens[t] + (turn * TURN + start) * sizeof(bf16) + o * SOURCE::APART * sizeof(bf16), x);
#pragma unroll
                for (int i = 0; i < ROWS / 8; ++i)
                    multiply_tiles(sums[i / 2][t], weights[i / 2][i % 2], x[i % 2 * 2], x[i % 2 * 2 + 1]);
            }
        }
    }

    // Eight tokens at a time, which keeps the shared memory small.
    __shared__ f32 partial[WARPS][8][ROWS + 4];
#pragma unroll
    for (int t = 0; t < TOKENS / 8; ++t) {
#pragma unroll
        for (int i = 0; i < ROWS / 4; ++i) partial[warp][2 * quarter + i % 2][i / 2 * 8 + line] = sums[i / 4][t][i % 4];
        __syncthreads();
        for (u32 result = threadIdx.x; result < 8 * ROWS; result += 32 * WARPS) {
            f32 sum = 0;
#pragma unroll
            for (int w = 0; w < WARPS; ++w) sum = add(sum, partial[w][result / ROWS][result % ROWS]);
            store_result(args, 8 * t + result / ROWS, first_row + result % ROWS, sum);
        }
        __syncthreads();
    }
}
