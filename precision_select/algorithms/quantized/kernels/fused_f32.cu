// The fused product in FP32.
#include "streaming.cuh"

// With `#pragma unroll`, NVRTC may unroll so late that the arrays stay in local memory.
template <u32 COUNT, class Body> DEVICE void repeat(Body body) {
    if constexpr (COUNT > 1) repeat<COUNT - 1>(body);
    body(COUNT - 1);
}

extern "C" __global__ void __launch_bounds__(THREADS, LEAST_BLOCKS) fused_f32(const Args args) {
    const Lane lane(args);
    f32 sums[LANE_ROWS][TOKENS] = {};
    stream(args, lane, [&](const Step& step) {
        repeat<LANE_OCTETS>([&](u32 n) {
            f32 weights[LANE_ROWS][8];
#pragma unroll
            for (u32 r = 0; r < LANE_ROWS; ++r) SOURCE::unpack_quickly(step.octet(r, n), weights[r]);
#pragma unroll
            for (u32 token = 0; token < TOKENS; ++token) {
                X_TYPE x[8];
                step.load_inputs({0, token}, n, x);
#pragma unroll
                for (u32 i = 0; i < 8 * LANE_ROWS; ++i) {
                    f32& sum = sums[i % LANE_ROWS][token];
                    sum = multiply_add(weights[i % LANE_ROWS][i / LANE_ROWS], cast<f32>(x[i / LANE_ROWS]), sum);
                }
            }
        });
    });

#pragma unroll
    for (u32 i = 0; i < LANE_ROWS * TOKENS; ++i) {
        f32 sum = sums[i % LANE_ROWS][i / LANE_ROWS];
        sum = add(sum, __shfl_xor_sync(~0u, sum, 1));
        sum = add(sum, __shfl_xor_sync(~0u, sum, 2));
        if (lane.quarter == 0) Results<TOKENS>::part(lane.layer, i / LANE_ROWS, lane.row + i % LANE_ROWS * 8) = sum;
    }
    __syncthreads();
    Results<TOKENS>::store(args, lane.first_token, lane.first_row);
}
