// Transpose a matrix of bytes whose extents are whole octets. A thread turns 8 by 8 of them in its registers.
// A block takes 128 by 128. The batch's row dimension counts the bands of 128 rows.
#include "arguments.cuh"

enum { FROM, TO };
struct Settings { i64 rows, strips; };
typedef Arguments<2, Settings> Args;

extern "C" __global__ void __launch_bounds__(256) transpose_bytes(const Args args) {
    const u32 strips = args.settings.strips, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    Args::Place matrix = args.place(blockIdx.x / strips);
    // A warp covers 64 rows of 32 bytes, so it reads and writes whole sectors.
    const i64 row = i64(matrix.row()) * 128 + warp / 4 * 64 + lane / 4 * 8;
    const i64 column = i64(blockIdx.x % strips) * 128 + warp % 4 * 32 + lane % 4 * 8;
    if (row >= args.settings.rows || column >= args.columns()) return;
    matrix.index[RANK] = 0;
    const char* from = args.at(FROM, matrix) + row * args.row_step(FROM) + column;
    char* to = args.at(TO, matrix) + column * args.row_step(TO) + row;
    uint2 rows[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) rows[i] = *reinterpret_cast<const uint2*>(from + i * args.row_step(FROM));
#pragma unroll
    for (int j = 0; j < 8; ++j) {
        auto word = [&](int i) { return j < 4 ? rows[i].x : rows[i].y; };
        auto pair = [&](int i) { return __byte_perm(word(i), word(i + 1), 0x40 + j % 4 * 0x11); };
        auto four = [&](int i) { return __byte_perm(pair(i), pair(i + 2), 0x5410); };
        *reinterpret_cast<uint2*>(to + j * args.row_step(TO)) = {four(0), four(4)};
    }
}
