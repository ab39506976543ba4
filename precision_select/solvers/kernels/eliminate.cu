// One panel of the elimination in solvers/signs.py. The panel is the first 32 rows and columns of the square matrix A.
// Each block works through the panel for one tile of the rest. So none waits for another, or writes the panel.
#include "arguments.cuh"

enum { A, PIVOTS };
struct Settings { i64 tiles; };  // along each side of the rest
typedef Arguments<2, Settings> Args;

constexpr int THREADS = 256, PANEL = 32, SIDE = 2 * PANEL;

extern "C" __global__ void __launch_bounds__(THREADS) eliminate(const Args args) {
    const i64 n = args.rows(), down = blockIdx.x / args.settings.tiles, across = blockIdx.x % args.settings.tiles;
    const int column = threadIdx.x % SIDE, first_row = threadIdx.x / SIDE;
    // The panel's corner, its parts beside and above the tile, and the tile.
    __shared__ float values[SIDE][SIDE + 1];
    auto at = [&](int row) -> float* {
        const i64 i = row < PANEL ? row : row + down * PANEL, j = column < PANEL ? column : column + across * PANEL;
        char* address = args.start[A] + i * args.row_step(A) + j * args.column_step(A);
        return i < n && j < n ? reinterpret_cast<float*>(address) : nullptr;
    };
    for (int row = first_row; row < SIDE; row += THREADS / SIDE) values[row][column] = at(row) ? *at(row) : 0;

    for (int j = 0; j < PANEL; ++j) {
        __syncthreads();
        if (column > j) {
            const float pivot = values[j][j], factor = values[j][column] / (pivot + (pivot >= 0 ? 1 : -1));
            for (int row = j + 1 + first_row; row < SIDE; row += THREADS / SIDE)
                values[row][column] -= values[row][j] * factor;
        }
    }
    __syncthreads();

    if (blockIdx.x == 0 && first_row == 0 && column < min(n, i64(PANEL)))
        *reinterpret_cast<float*>(args.start[PIVOTS] + column * args.row_step(PIVOTS)) = values[column][column];
    for (int row = PANEL + first_row; row < SIDE; row += THREADS / SIDE)
        if (column >= PANEL && at(row)) *at(row) = values[row][column];
}
