// The certificate's test. SUMS bounds each element of abs(a) @ abs(b) from below. Where that is under `least`, the fixed
// point may be too coarse for the element, and its tile is doubted. If it ADDS, what was doubted before stays so.
// A thread takes a column of a tile, and the batch's row dimension counts the rows of tiles.
#include "doubts.cuh"
#include "norms.cuh"

enum { SUMS, A_LINES, B_LINES, DOUBTS };
struct Settings { i64 rows, strips, least; };
typedef Arguments<4, Settings> Args;

// The results of a line of zeros are exact, and none is finite in a line that is not.
DEVICE bool can_be_wrong(const Line& line) { return line.norm.squares > 0 && !line.end; }

extern "C" __global__ void __launch_bounds__(256) doubt_tiles(const Args args) {
    const u32 strips = args.settings.strips;
    Args::Place matrix = args.place(blockIdx.x / strips);
    const i64 top = matrix.row() * TILE, column = blockIdx.x % strips * 256ll + threadIdx.x;
    char* doubt = args.at(DOUBTS, matrix) + column / TILE;
    matrix.index[RANK] = 0;
    const Line* rows = reinterpret_cast<const Line*>(args.at(A_LINES, matrix));
    const i64 read = min(column, args.columns() - 1);
    int sums[TILE], is_doubted = 0;
#pragma unroll
    for (int i = 0; i < TILE; ++i)
        sums[i] = reinterpret_cast<const int*>(args.at(SUMS, matrix) + (top + i) * args.row_step(SUMS))[read];
#pragma unroll
    for (int i = 0; i < TILE; ++i)
        if (sums[i] < args.settings.least && top + i < args.settings.rows) is_doubted |= can_be_wrong(rows[top + i]);
    is_doubted &= can_be_wrong(reinterpret_cast<const Line*>(args.at(B_LINES, matrix))[read]);
    for (u32 distance = 1; distance < TILE; distance *= 2) is_doubted |= __shfl_xor_sync(~0u, is_doubted, distance);
    if (column % TILE == 0 && column < args.columns()) *doubt = is_doubted | (ADDS && *doubt);
}
