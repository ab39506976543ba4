// The share of doubted tiles, for the host to read. One block counts all, which lie side by side.
#include "arguments.cuh"

enum { DOUBTS, SHARE };
struct Settings { i64 tiles; };
typedef Arguments<2, Settings> Args;

extern "C" __global__ void __launch_bounds__(THREADS) count_doubts(const Args args) {
    __shared__ u32 total;
    if (threadIdx.x == 0) total = 0;
    __syncthreads();
    u32 count = 0;
#pragma unroll 16
    for (i64 tile = threadIdx.x; tile < args.settings.tiles; tile += THREADS) count += args.start[DOUBTS][tile] == 1;
    if (count) atomicAdd(&total, count);
    __syncthreads();
    if (threadIdx.x == 0) *reinterpret_cast<f32*>(args.start[SHARE]) = f32(total) / f32(args.settings.tiles);
}
