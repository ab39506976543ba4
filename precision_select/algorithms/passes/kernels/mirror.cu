// Copy what lies below a square result's diagonal to its place above. A block takes one tile of the lower triangle.
// If CENTRED, each result first gets its lines' terms added.
#include "centring.cuh"
#include "triangles.cuh"

enum { OUT, TERMS };
struct Settings { i64 n; };
typedef Arguments<2, Settings> Args;

constexpr int THREADS = 256, DOWN = THREADS / SIDE;

extern "C" __global__ void __launch_bounds__(THREADS, 4) mirror(const Args args) {
    Args::Place matrix = args.place(blockIdx.x);
    const InTriangle tile(matrix.row());
    matrix.index[RANK] = 0;
    const i64 top = i64(tile.row) * SIDE, left = i64(tile.column) * SIDE, n = args.settings.n;
    const int across = threadIdx.x % SIDE, first = threadIdx.x / SIDE;
    const i64 row_step = args.row_step(OUT), column_step = args.column_step(OUT);
    const int rows = min(n - top, i64(SIDE));
    char* below = args.at(OUT, matrix) + (top + first) * row_step + (left + across) * column_step;
    auto is_below = [&](int i) { return first + i * DOWN < rows && (top > left || across <= first + i * DOWN); };
    auto in_turn = [&](char* start, int i) -> TYPE& { return *reinterpret_cast<TYPE*>(start + i * DOWN * row_step); };

    __shared__ TYPE shared[SIDE][SIDE + 1];
    TYPE values[SIDE / DOWN];
#pragma unroll
    for (int i = 0; i < SIDE / DOWN; ++i) values[i] = is_below(i) ? in_turn(below, i) : TYPE{};
#if CENTRED
    const Terms* terms = reinterpret_cast<const Terms*>(args.at(TERMS, matrix));
    // Without a direction, all terms are zero.
    if (const Terms of_column = terms[min(left + across, n - 1)]; !is_zero(of_column.factor) || !is_zero(of_column.dot)) {
#pragma unroll
        for (int i = 0; i < SIDE / DOWN; ++i)
            if (is_below(i)) in_turn(below, i) = values[i] = with_terms(values[i], terms[top + first + i * DOWN], of_column);
    }
#endif
#pragma unroll
    for (int i = 0; i < SIDE / DOWN; ++i) shared[first + i * DOWN][across] = values[i];
    __syncthreads();
    char* above = args.at(OUT, matrix) + (left + first) * row_step + (top + across) * column_step;
#pragma unroll
    for (int i = 0; i < SIDE / DOWN; ++i)
        if (across < rows && (top > left || first + i * DOWN < across)) in_turn(above, i) = shared[across][first + i * DOWN];
}
