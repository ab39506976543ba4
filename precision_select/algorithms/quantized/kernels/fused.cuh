// What the kernels that multiply straight from a weight's blocks share: out = alpha * x @ weight.T + bias.
//
// A block takes ROWS rows of the weight and TOKENS rows of x. Along K it goes in steps of STEP values, which its
// DEPTH_WARPS layers of warps share. A warp takes TILES times 16 rows. As the tensor cores' instruction does, it gives
// each row to four lanes, and any order of K will do as long as x takes the same.
// The grid's y cuts K into slices, each with a result of its own.
//
// If ROUTED, the weight is a stack of experts, TOKENS is 1, and each row of the result has its expert in EXPERTS.
// Each row of x then serves `choices` rows of the result.
#include "arguments.cuh"
#include "sources.cuh"

enum { X, WEIGHT, OUT, BIAS, X_EXPONENTS, EXPERTS };
struct Settings { i64 k, token_blocks, slice_chunks, slice_stride, expert_stride, choices; };
typedef Arguments<6, Settings> Args;

constexpr u32 THREADS = 32 * ROW_WARPS * DEPTH_WARPS, LANE_ROWS = 2 * TILES, ROWS = 8 * LANE_ROWS * ROW_WARPS;
constexpr u32 SHARE = STEP / DEPTH_WARPS, LANE_OCTETS = SHARE / 32;

// The column of a lane's nth octet in its warp's share of a step. LOW_BIT and HIGH_BIT of it come from the lane's
// place among the four, and are chosen so that its octets have their bytes and scales in common.
DEVICE constexpr u32 opened(u32 bits, u32 at) { return bits >> at << (at + 1) | bits % (1u << at); }
DEVICE At column_of(u32 layer, u32 quarter, u32 n) {
    return {layer * SHARE + (quarter % 2 << LOW_BIT) + (quarter / 2 << HIGH_BIT), opened(opened(8 * n, LOW_BIT), HIGH_BIT)};
}

struct Lane {
    u32 line, quarter, layer;
    u32 row;  // the first of its rows in the block's; the others follow eight apart
    i64 first_row, first_token;

    DEVICE explicit Lane(const Args& args) {
        const u32 warp = threadIdx.x / 32, token_blocks = args.settings.token_blocks;
        line = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4, layer = warp / ROW_WARPS % DEPTH_WARPS;
        // Lanes that load at the same time must be in different banks. Side by side, they need rows two apart for that.
        row = warp % ROW_WARPS * 8 * LANE_ROWS + (LOW_BIT < 5 ? line % 4 * 2 + line / 4 : line);
        first_row = i64(blockIdx.x / token_blocks) * ROWS, first_token = blockIdx.x % token_blocks * TOKENS;
    }
};

// Sums on their way out, for SLAB tokens at a time.
template <u32 SLAB> struct Results {
    static constexpr u32 PITCH = ROWS + 4;
    static_assert(DEPTH_WARPS * SLAB * PITCH * sizeof(f32) <= SHARED_BYTES, "the launch gives too little memory");

    static DEVICE f32& part(u32 layer, u32 token, u32 row) {
        return reinterpret_cast<f32*>(dynamic_shared())[(layer * SLAB + token) * PITCH + row];
    }

    // Once all threads have written their parts.
    static DEVICE void store(const Args& args, i64 first_token, i64 first_row) {
        char* out = args.start[OUT] + blockIdx.y * args.settings.slice_stride;
#pragma unroll
        for (u32 first = 0; first < SLAB * ROWS; first += THREADS) {
            const u32 index = first + threadIdx.x;
            const i64 token = first_token + index / ROWS, row = first_row + index % ROWS;
            if (index >= SLAB * ROWS || token >= args.rows() || row >= args.columns()) continue;
            f32 sum = part(0, index / ROWS, index % ROWS);
#pragma unroll
            for (u32 layer = 1; layer < DEPTH_WARPS; ++layer) sum = add(sum, part(layer, index / ROWS, index % ROWS));
            if (HAS_ALPHA) sum = multiply(sum, scalar<f32>(args.alpha));
            const char* bias = args.start[BIAS] + row * args.column_step(BIAS);
            if (HAS_BIAS) sum = add(sum, cast<f32>(*reinterpret_cast<const BIAS_TYPE*>(bias)));
            *reinterpret_cast<OUT_TYPE*>(out + token * args.row_step(OUT) + row * args.column_step(OUT)) =
                cast<OUT_TYPE>(sum);
        }
    }
};
