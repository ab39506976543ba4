// The guard's exponents as the FP32 factors that cuBLASLt applies. blockIdx.y picks the operand.
#include "arguments.cuh"

enum { A_EXPONENTS, B_EXPONENTS, A_SCALES, B_SCALES };
struct Settings { i64 a_lines, b_lines; };
typedef Arguments<4, Settings> Args;

// cuBLASLt multiplies a sum by one factor first, which could overflow. So an operand that has a huge line gives some
// of its exponents to the other. Each block looks at all lines for that.
constexpr int THREADS = 1024, HUGE_EXPONENT = 90, GIVEN = 32;

DEVICE bool has_huge_line(const char* exponents, i64 lines) {
    int largest = 0;
#pragma unroll 8
    for (i64 line = threadIdx.x; line < lines; line += THREADS) largest = max(largest, reinterpret_cast<const int*>(exponents)[line]);
    return __syncthreads_or(largest > HUGE_EXPONENT);
}

extern "C" __global__ void __launch_bounds__(THREADS) line_scales(const Args args) {
    const bool is_b = blockIdx.y, in_a = has_huge_line(args.start[A_EXPONENTS], args.settings.a_lines);
    const int shift = (is_b ? GIVEN : -GIVEN) * (in_a - has_huge_line(args.start[B_EXPONENTS], args.settings.b_lines));
    const int* exponents = reinterpret_cast<const int*>(is_b ? args.start[B_EXPONENTS] : args.start[A_EXPONENTS]);
    f32* scales = reinterpret_cast<f32*>(is_b ? args.start[B_SCALES] : args.start[A_SCALES]);
    const i64 lines = is_b ? args.settings.b_lines : args.settings.a_lines;
    for (i64 line = blockIdx.x * THREADS + threadIdx.x; line < lines; line += gridDim.x * THREADS)
        scales[line] = scaled(1.0f, exponents[line] + shift);
}
