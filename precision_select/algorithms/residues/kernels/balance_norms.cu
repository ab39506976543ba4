// Choose the shifts that give column k of `a` and row k of `b` like norms. A block takes a matrix.
//
// The error goes with ||a|| ||b||, and the product's size with the root of the sum of ||a[:, k]||^2 ||b[k, :]||^2.
// Where the first is within the allowed spread of the second there are no shifts, as they can only harm small rows.
#include "norms.cuh"

enum { OF_A, OF_B, SHIFTS };
struct Settings { i64 spread_squared; };
typedef Arguments<3, Settings> Args;

// It makes the partner of a line of zeros vanish, which would otherwise set scales to no purpose.
constexpr int VANISHING = 8000;

extern "C" __global__ void __launch_bounds__(THREADS) balance_norms(const Args args) {
    const Args::Place matrix = args.place(blockIdx.x);
    const Line* of_a = reinterpret_cast<const Line*>(args.at(OF_A, matrix));
    const Line* of_b = reinterpret_cast<const Line*>(args.at(OF_B, matrix));
    int* flag = reinterpret_cast<int*>(args.at(SHIFTS, matrix));
    Norm totals[3];
#pragma unroll 4
    for (i64 k = threadIdx.x; k < args.columns(); k += THREADS) {
        const Norm a = of_a[k].norm, b = of_b[k].norm;
        totals[0].merge(a), totals[1].merge(b);
        int shift = a.squares > 0 ? -VANISHING : VANISHING;
        if (a.squares > 0 && b.squares > 0) {
            totals[2].merge({a.exponent + b.exponent, a.squares * b.squares});
            shift = 2 * (b.exponent - a.exponent) + exponent_above(b.squares / a.squares) + 1 >> 2;
        }
        flag[1 + k] = shift;
    }

    __shared__ int exponents[3][THREADS];
    __shared__ f32 squares[3][THREADS];
    for (u32 half = THREADS / 2; half; half /= 2) {
#pragma unroll
        for (int i = 0; i < 3; ++i)
            if (threadIdx.x < 2 * half)
                exponents[i][threadIdx.x] = totals[i].exponent, squares[i][threadIdx.x] = totals[i].squares;
        __syncthreads();
#pragma unroll
        for (int i = 0; i < 3; ++i)
            if (threadIdx.x < half) totals[i].merge({exponents[i][threadIdx.x + half], squares[i][threadIdx.x + half]});
        __syncthreads();
    }
    if (threadIdx.x == 0) {
        const f32 size = totals[2].squares_at(totals[0].exponent + totals[1].exponent);
        *flag = totals[0].squares * totals[1].squares > f32(args.settings.spread_squared) * size;
    }
}
