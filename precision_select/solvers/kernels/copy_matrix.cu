// Copy a matrix between any two layouts and types. A block takes a tile, and reads and writes it along each one's memory.
// If LOWER, what lies above the diagonal is not read, and becomes zero.
#include "arguments.cuh"

enum { FROM, TO };
struct Settings { i64 tiles_down; };
typedef Arguments<2, Settings> Args;

constexpr int THREADS = 256, TURNS = SIDE * SIDE / THREADS;

template <bool ALONG_ROWS> struct InTile {
    int row, column;

    DEVICE explicit InTile(int turn) {
        const int along = threadIdx.x % SIDE, across = threadIdx.x / SIDE + turn * (THREADS / SIDE);
        row = ALONG_ROWS ? across : along, column = ALONG_ROWS ? along : across;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 3) copy_matrix(const Args args) {
    const u32 tiles_down = args.settings.tiles_down;
    const i64 top = i64(blockIdx.x % tiles_down) * SIDE, left = i64(blockIdx.x / tiles_down) * SIDE;
    const int rows = min(args.rows() - top, i64(SIDE)), columns = min(args.columns() - left, i64(SIDE));
    auto at = [&](int view, int row, int column) {
        return args.start[view] + (top + row) * args.row_step(view) + (left + column) * args.column_step(view);
    };

    __shared__ TARGET tile[SIDE][SIDE + 1];
    SOURCE values[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        const InTile<FROM_ALONG_ROWS> own(turn);
        const bool is_read = own.row < rows && own.column < columns && !(LOWER && (top == left ? own.row < own.column : top < left));
        values[turn] = is_read ? *reinterpret_cast<const SOURCE*>(at(FROM, own.row, own.column)) : SOURCE{};
    }
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        const InTile<FROM_ALONG_ROWS> own(turn);
        tile[own.row][own.column] = cast<TARGET>(values[turn]);
    }
    __syncthreads();
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        const InTile<TO_ALONG_ROWS> own(turn);
        if (own.row < rows && own.column < columns) *reinterpret_cast<TARGET*>(at(TO, own.row, own.column)) = tile[own.row][own.column];
    }
}
