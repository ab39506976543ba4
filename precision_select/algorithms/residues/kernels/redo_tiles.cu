// Compute the doubted tiles of a result again, in the operands' own arithmetic, VALUE. A thread takes one element of
// a tile, and a block looks at a few tiles of a row of them. Both operands have K along their rows.
#include "arguments.cuh"
#include "doubts.cuh"

enum { A, B, OUT, DOUBTS };
struct Settings { i64 rows, k, groups; };
typedef Arguments<4, Settings> Args;

constexpr int TERMS = 2 * TILE;

template <int VIEW, class T, bool ALONG_K>
DEVICE void read(const Args& args, const Args::Place& matrix, i64 top, i64 lines, i64 first_k, VALUE (&to)[TERMS][TILE + 1]) {
#pragma unroll
    for (int half = 0; half < TERMS; half += TILE) {
        const int line = ALONG_K ? threadIdx.x / TILE : threadIdx.x % TILE;
        const int term = half + (ALONG_K ? threadIdx.x % TILE : threadIdx.x / TILE);
        const i64 offset = min(top + line, lines - 1) * args.row_step(VIEW) + (first_k + term) * args.column_step(VIEW);
        const bool exists = first_k + term < args.settings.k;
        to[term][line] = exists ? cast<VALUE>(*reinterpret_cast<const T*>(located<T>(args.source<VIEW>(matrix) + offset))) : VALUE{};
    }
}

extern "C" __global__ void __launch_bounds__(TILE * TILE) redo_tiles(const Args args) {
    const u32 groups = args.settings.groups;
    Args::Place matrix = args.place(blockIdx.x / groups);
    const char* doubts = args.at(DOUBTS, matrix);
    const i64 top = matrix.row() * TILE;
    matrix.index[RANK] = 0;
    const int row = threadIdx.x / TILE, column = threadIdx.x % TILE;
    __shared__ VALUE of_a[TERMS][TILE + 1], of_b[TERMS][TILE + 1];
    // Doubted tiles are mostly neighbours, so neighbours go to different blocks.
    for (i64 left = blockIdx.x % groups * TILE; left < args.columns(); left += groups * TILE) {
        if (!doubts[left / TILE]) continue;
        VALUE sum = {};
        for (i64 first_k = 0; first_k < args.settings.k; first_k += TERMS) {
            read<A, A_TYPE, A_ALONG_K>(args, matrix, top, args.settings.rows, first_k, of_a);
            read<B, B_TYPE, B_ALONG_K>(args, matrix, left, args.columns(), first_k, of_b);
            __syncthreads();
            VALUE turn = {};
#pragma unroll
            for (int term = 0; term < TERMS; ++term) turn = add_product(of_a[term][row], of_b[term][column], turn);
            sum = add(sum, turn);
            __syncthreads();
        }
        char* to = args.at(OUT, matrix) + (top + row) * args.row_step(OUT) + (left + column) * args.column_step(OUT);
        if (top + row < args.settings.rows && left + column < args.columns()) *reinterpret_cast<OUT_TYPE*>(to) = cast<OUT_TYPE>(sum);
    }
}
