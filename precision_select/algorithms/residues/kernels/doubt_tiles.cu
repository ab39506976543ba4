// The certificate's test. SUMS bounds each element of abs(a) @ abs(b) from below. Where that is under `least`, the fixed
// point may be too coarse for the element, and its tile is doubted. If it ADDS, what was doubted before stays so.
// So is a tile with an element that FP64 would get exact, and we might not.
// A thread takes a column of a tile, and the batch's row dimension counts the rows of tiles.
#include "doubts.cuh"
#include "norms.cuh"

enum { SUMS, A_LINES, B_LINES, DOUBTS };
struct Settings { i64 rows, strips, least, coarseness, rebuilt_unit; };
typedef Arguments<4, Settings> Args;

// The results of a line of zeros are exact, and none is finite in a line that is not.
DEVICE bool can_be_wrong(const Line& line) { return line.norm.squares > 0 && !line.end; }

// Whether it may have just one or two values, each 1 or -1. Balancing would have made those other powers of two.
DEVICE bool selects(const Line& line) {
    return line.norm.squares <= 2 && (__float_as_uint(line.norm.squares - 1) & 0x7FFFFF) == 0;
}

// Whole numbers are exact in FP64 up to 2^53. They are here unless scaling or rebuilding drops their last bits.
DEVICE bool may_lose_whole_numbers(const Args& args, const Line& a, const Line& b, int sum) {
    const int scales = a.scale + b.scale, room = 53 + scales - 2 * int(args.settings.coarseness);
    const bool drops_bits = min(a.scale, b.scale) < 0 || scales < args.settings.rebuilt_unit;
    return drops_bits && min(a.norm.exponent, b.norm.exponent) >= 0 && room > 0 && sum >> min(room, 31) == 0;
}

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
    const Line own = reinterpret_cast<const Line*>(args.at(B_LINES, matrix))[read];
#pragma unroll
    for (int i = 0; i < TILE; ++i) {
        const Line row = rows[min(top + i, args.settings.rows - 1)];
        const bool is_exact_case = selects(row) || selects(own) || may_lose_whole_numbers(args, row, own, sums[i]);
        is_doubted |= (sums[i] < args.settings.least || is_exact_case) && top + i < args.settings.rows && can_be_wrong(row);
    }
    is_doubted &= can_be_wrong(own);
    for (u32 distance = 1; distance < TILE; distance *= 2) is_doubted |= __shfl_xor_sync(~0u, is_doubted, distance);
    if (column % TILE == 0 && column < args.columns()) *doubt = is_doubted | (ADDS && *doubt);
}
