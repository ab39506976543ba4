// The fused product on tensor cores, with FP32 accumulation. x is in the input type already, and SCALED if it has
// exponents. TOKENS is a multiple of 16.
#include "streaming.cuh"

constexpr bool IS_HALF = same<X_TYPE, f16>;
constexpr u32 TOKEN_TILES = TOKENS / 8;
typedef f32 Sums[TILES][TOKEN_TILES][4];

// FP16's guard for a weight that is read only once. Each row has a scale, which follows the largest block so far.
// When a larger one comes, the row's sums are scaled down to match.
struct Guard {
    // Below these powers of two, an octet's scale and offset give values below 2^15.
    static constexpr int OFFSET_TOP = 14, SCALE_TOP = 15 - SOURCE::Block::OFFSET - SOURCE::Block::LEVEL_BITS;
    static constexpr int HEADROOM = 1;  // so that few blocks are larger
    f32 factors[LANE_ROWS];

    DEVICE Guard() {
#pragma unroll
        for (u32 r = 0; r < LANE_ROWS; ++r) factors[r] = 0x1p127f;
    }

    DEVICE int exponent(u32 r) const { return 1 - exponent_above(factors[r]); }

    DEVICE SOURCE::Raw applied(SOURCE::Raw octet, u32 r) const {
        octet.scale = multiply(octet.scale, factors[r]), octet.offset = multiply(octet.offset, factors[r]);
        return octet;
    }

    DEVICE void make_room(const Step& step, Sums& sums) {
        bool is_too_large = false;
#pragma unroll
        for (u32 i = 0; i < LANE_ROWS * LANE_OCTETS; ++i) {
            const SOURCE::Raw octet = applied(step.octet(i % LANE_ROWS, i / LANE_ROWS), i % LANE_ROWS);
            is_too_large |= fabsf(octet.scale) >= f32(1 << SCALE_TOP);
            if (SOURCE::Block::OFFSET) is_too_large |= fabsf(octet.offset) >= f32(1 << OFFSET_TOP);
        }
        if (!__any_sync(~0u, is_too_large)) return;
#pragma unroll
        for (u32 r = 0; r < LANE_ROWS; ++r) {
            int needed = -127;
#pragma unroll
            for (u32 n = 0; n < LANE_OCTETS; ++n) {
                const SOURCE::Raw octet = step.octet(r, n);
                needed = max(needed, exponent_above(octet.scale) - SCALE_TOP + HEADROOM);
                if (SOURCE::Block::OFFSET) needed = max(needed, exponent_above(octet.offset) - OFFSET_TOP + HEADROOM);
            }
            needed = max(needed, __shfl_xor_sync(~0u, needed, 1));
            needed = max(max(needed, __shfl_xor_sync(~0u, needed, 2)), exponent(r));
            const f32 change = scaled(1.0f, exponent(r) - needed);
            set_power_of_two(factors[r], -needed);
#pragma unroll
            for (u32 i = 0; i < 2 * TOKEN_TILES; ++i) {
                f32& sum = sums[r / 2][i / 2][r % 2 * 2 + i % 2];
                sum = multiply(sum, change);
            }
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, LEAST_BLOCKS) fused_tiles(const Args args) {
    const Lane lane(args);
    Guard guard;
    Sums sums = {};
    stream(args, lane, [&](const Step& step) {
        if (IS_HALF) guard.make_room(step, sums);
#pragma unroll
        for (u32 n = 0; n < LANE_OCTETS; ++n) {
            u32 weights[TILES][2][4];
#pragma unroll
            for (u32 r = 0; r < LANE_ROWS; ++r) {
                f32 values[8];
                SOURCE::unpack_quickly(IS_HALF ? guard.applied(step.octet(r, n), r) : step.octet(r, n), values);
#pragma unroll
                for (u32 i = 0; i < 4; ++i)
                    weights[r / 2][i / 2][i % 2 * 2 + r % 2] = IS_HALF ? pack_halves(values[2 * i], values[2 * i + 1])
                                                                       : pack_bfloats(values[2 * i], values[2 * i + 1]);
            }
#pragma unroll
            for (u32 t = 0; t < TOKEN_TILES; ++t) {
                u32 x[4];
                step.load_inputs({lane.line, 8 * t}, n, x);
#pragma unroll
                for (u32 i = 0; i < 2 * TILES; ++i) {
                    const u32 tile = i % TILES, half = i / TILES;
                    multiply_tiles<IS_HALF>(sums[tile][t], weights[tile][half], x[2 * half], x[2 * half + 1]);
                }
            }
        }
    });

    constexpr u32 SLAB = 16;
#pragma unroll
    for (u32 first = 0; first < TOKENS; first += SLAB) {
        if (first) __syncthreads();
#pragma unroll
        for (u32 i = 0; i < SLAB / 4; ++i) {
            const u32 token = i / 2 * 8 + 2 * lane.quarter + i % 2;
            const i64 present = min(lane.first_token + first + token, args.rows() - 1);
            const char* of_token = args.start[X_EXPONENTS] + present * args.row_step(X_EXPONENTS);
            const int exponent = SCALED ? *reinterpret_cast<const int*>(of_token) : 0;
#pragma unroll
            for (u32 r = 0; r < LANE_ROWS; ++r) {
                const f32 sum = sums[r / 2][first / 8 + i / 2][r % 2 * 2 + i % 2];
                Results<SLAB>::part(lane.layer, token, lane.row + 8 * r) =
                    IS_HALF ? scaled(sum, exponent + guard.exponent(r)) : sum;
            }
        }
        __syncthreads();
        Results<SLAB>::store(args, lane.first_token + first, lane.first_row);
    }
}
