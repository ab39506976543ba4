// Copy what lies below a square result's diagonal to its place above. A block takes one tile of the lower triangle.
// If CENTRED, each result first gets its lines' terms added.
#include "centring.cuh"
#include "triangles.cuh"

enum { OUT, TERMS };
struct Settings { i64 n; };
typedef Arguments<2, Settings> Args;

constexpr int THREADS = 256, DOWN = THREADS / SIDE;

extern "C" __global__ void __launch_bounds__(THREADS) mirror(const Args args) {
    Args::Place matrix = args.place(blockIdx.x);
    const InTriangle tile(matrix.row());
    matrix.index[RANK] = 0;
    const i64 top = i64(tile.row) * SIDE, left = i64(tile.column) * SIDE, n = args.settings.n;
    const int across = threadIdx.x % SIDE, first = threadIdx.x / SIDE;
    auto at = [&](i64 row, i64 column) -> TYPE& {
        return *reinterpret_cast<TYPE*>(args.at(OUT, matrix) + row * args.row_step(OUT) + column * args.column_step(OUT));
    };
    __shared__ TYPE shared[SIDE][SIDE + 1];
    TYPE values[SIDE / DOWN];
    auto is_below = [&](int i) { return top + first + i * DOWN < n && left + across <= top + first + i * DOWN; };
#pragma unroll
    for (int i = 0; i < SIDE / DOWN; ++i) values[i] = is_below(i) ? at(top + first + i * DOWN, left + across) : TYPE{};
#pragma unroll
    for (int i = 0; i < SIDE / DOWN; ++i) {
#if CENTRED
        const i64 row = top + first + i * DOWN;
        if (is_below(i)) {
            const Terms* terms = reinterpret_cast<const Terms*>(args.at(TERMS, matrix));
            const Terms of_row = terms[row], of_column = terms[left + across];
            if (!is_zero(of_row.factor) || !is_zero(of_column.factor))
                at(row, left + across) = values[i] = with_terms(values[i], of_row, of_column);
        }
#endif
        shared[first + i * DOWN][across] = values[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < SIDE / DOWN; ++i) {
        const i64 row = left + first + i * DOWN, column = top + across;
        if (row < column && column < n) at(row, column) = shared[across][first + i * DOWN];
    }
}
