// Zero a run of 16-byte words.
#include "arguments.cuh"

enum { OUT };
struct Settings { i64 words; };
typedef Arguments<1, Settings> Args;

extern "C" __global__ void __launch_bounds__(256) clear(const Args args) {
    for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < args.settings.words; i += i64(gridDim.x) * blockDim.x)
        reinterpret_cast<uint4*>(args.start[OUT])[i] = {0, 0, 0, 0};
}
