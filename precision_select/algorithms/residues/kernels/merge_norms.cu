// Merge the slabs that survey_norms.cu left into a `Line` each, for both operands: blockIdx.y picks one.
// The square of the limit on a scaled norm is (limit_squares / 2^23) * 2^limit_exponent.
#include "norms.cuh"

enum { A_SLABS, B_SLABS, A_LINES, B_LINES };
struct Settings { i64 a_slabs, b_slabs, a_lines, b_lines, limit_squares, limit_exponent; };
typedef Arguments<4, Settings> Args;

constexpr u32 DEPTH = 16;

template <int SIDE> DEVICE void merge(const Args& args, u32 slabs, i64 lines) {
    Args::Place matrix = args.place(i64(blockIdx.x) * blockDim.x + threadIdx.x);
    const i64 index = matrix.row();
    if (!matrix.exists || index >= lines) return;
    matrix.index[RANK] = 0;
    const char* from = args.at(A_SLABS + SIDE, matrix) + index * sizeof(Norm);
    Line line = {};
    for (u32 first = 0; first < slabs; first += DEPTH) {
        Norm norms[DEPTH];
#pragma unroll
        for (u32 d = 0; d < DEPTH; ++d)
            norms[d] = *reinterpret_cast<const Norm*>(from + min(first + d, slabs - 1) * args.row_step(A_SLABS + SIDE));
#pragma unroll
        for (u32 d = 0; d < DEPTH && first + d < slabs; ++d) {
            if (is_finite(norms[d].squares)) line.norm.merge(norms[d]);
            else line.first = line.end ? line.first : first + d, line.end = first + d + 1;
        }
    }
    if (line.norm.squares > 0) {
        const int room = exponent_above(f32(args.settings.limit_squares) * 0x1p-23f / line.norm.squares) - 1;
        line.scale = (room + int(args.settings.limit_exponent) >> 1) - line.norm.exponent;
    }
    reinterpret_cast<Line*>(args.at(A_LINES + SIDE, matrix))[index] = line;
}

extern "C" __global__ void __launch_bounds__(128) merge_norms(const Args args) {
    if (blockIdx.y == 0) merge<0>(args, args.settings.a_slabs, args.settings.a_lines);
    else merge<1>(args, args.settings.b_slabs, args.settings.b_lines);
}
