// Fill the planes with random vectors and weights of 1. Also zero the words of CLEARED.
// imitation.py makes the same values, and prepared weights keep products with them: they must never change.
#include "probes.cuh"

enum { VECTORS, CLEARED };
struct Settings { i64 round, count, words; };
typedef Arguments<2, Settings> Args;

// Nearly normal: the sum of a hash's four bytes.
DEVICE f32 random_value(u32 round, u32 plane, u32 column) {
    u32 bits = column * PROBES + plane + (round + 1) * 0x9E3779B9u;
    bits = (bits ^ bits >> 16) * 0x85EBCA6Bu;
    bits = (bits ^ bits >> 13) * 0xC2B2AE35u;
    bits ^= bits >> 16;
    return f32(int((bits & 255) + (bits >> 8 & 255) + (bits >> 16 & 255) + (bits >> 24)) - 510) * (433 / 64000.0f);
}

extern "C" __global__ void __launch_bounds__(256) seed_probes(const Args args) {
    const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x, threads = i64(gridDim.x) * blockDim.x;
    for (i64 i = thread; i < args.settings.count; i += threads) {
        const u32 column = i % args.columns(), plane = i / args.columns() % PLANES;
        const f32 value = plane == SQUARES ? 1 : random_value(args.settings.round, plane, column);
        reinterpret_cast<VALUE*>(args.start[VECTORS])[i] = cast<VALUE>(value);
    }
    for (i64 i = thread; i < args.settings.words; i += threads) reinterpret_cast<uint4*>(args.start[CLEARED])[i] = {};
}
