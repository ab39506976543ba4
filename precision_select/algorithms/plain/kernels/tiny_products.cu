// out = a @ b in FP32 for a long batch of tiny matrices, a thread for each element of the result.
// cuBLAS gives each matrix a whole block. The batch's row dimension counts a matrix's elements.
#include "arguments.cuh"

enum { A, B, OUT };
struct Settings { i64 n, k; };
typedef Arguments<3, Settings> Args;

extern "C" __global__ void __launch_bounds__(256) tiny_products(const Args args) {
    Args::Place matrix = args.place(i64(blockIdx.x) * blockDim.x + threadIdx.x);
    if (!matrix.exists) return;
    const u32 row = u32(matrix.row()) / u32(args.settings.n), column = u32(matrix.row()) % u32(args.settings.n);
    matrix.index[RANK] = 0;
    const char* a = args.at(A, matrix) + row * args.row_step(A);
    const char* b = args.at(B, matrix) + column * args.column_step(B);
    f32 sum = 0;
#pragma unroll 4
    for (u32 k = 0; k < u32(args.settings.k); ++k, a += args.column_step(A), b += args.row_step(B))
        sum = multiply_add(*reinterpret_cast<const f32*>(a), *reinterpret_cast<const f32*>(b), sum);
    *reinterpret_cast<f32*>(args.at(OUT, matrix) + row * args.row_step(OUT) + column * args.column_step(OUT)) = sum;
}
