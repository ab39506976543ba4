// The guard's exponents as the FP32 factors that cuBLASLt applies. blockIdx.y picks the operand.
#include "arguments.cuh"

enum { A_EXPONENTS, B_EXPONENTS, A_SCALES, B_SCALES };
struct Settings { i64 a_lines, b_lines; };
typedef Arguments<4, Settings> Args;

extern "C" __global__ void __launch_bounds__(256) line_scales(const Args args) {
    const i64 line = i64(blockIdx.x) * 256 + threadIdx.x;
    const bool is_b = blockIdx.y;
    if (line >= (is_b ? args.settings.b_lines : args.settings.a_lines)) return;
    const int exponent = reinterpret_cast<const int*>(is_b ? args.start[B_EXPONENTS] : args.start[A_EXPONENTS])[line];
    reinterpret_cast<f32*>(is_b ? args.start[B_SCALES] : args.start[A_SCALES])[line] = scaled(1.0f, exponent);
}
