// Solve a lower triangular system of at most SIDE rows in place, by forward substitution.
// A block takes 32 right-hand sides. Each warp holds four of them in registers, with one row in 32 in each lane.
#include "arguments.cuh"

enum { A, X };
struct Settings { i64 n, has_unit_diagonal; };
typedef Arguments<2, Settings> Args;

constexpr int THREADS = 256, EACH = 4, BANDS = SIDE / 32;

// Shares out 32 columns, from a band of 32 rows down, so that a warp's lanes are neighbours in memory.
template <bool ALONG_ROWS, class Visit> DEVICE void for_panel(int first_band, Visit visit) {
#pragma unroll
    for (int turn = first_band * 4; turn < BANDS * 4; ++turn) {
        const int lane = threadIdx.x % 32, other = turn % 4 * 8 + threadIdx.x / 32;
        visit(turn / 4 * 32 + (ALONG_ROWS ? other : lane), ALONG_ROWS ? lane : other);
    }
}

// Before Turing, the registers of one of two blocks would spill.
#if __CUDA_ARCH__ < 750
constexpr int LEAST_BLOCKS = 1;
#else
constexpr int LEAST_BLOCKS = 2;
#endif

extern "C" __global__ void __launch_bounds__(THREADS, LEAST_BLOCKS) substitute(const Args args) {
    const i64 first = i64(blockIdx.x) * 32;
    const int n = args.settings.n, columns = min(args.columns() - first, i64(32));
    const int lane = threadIdx.x % 32, own = threadIdx.x / 32 * EACH;
    auto at = [&](int view, int row, i64 column) -> TYPE& {
        return *reinterpret_cast<TYPE*>(args.start[view] + row * args.row_step(view) + column * args.column_step(view));
    };

    __shared__ TYPE panel[32][SIDE + 1], reciprocals[SIDE];
    if (const int row = threadIdx.x; row < SIDE)
        reciprocals[row] = row >= n ? 0 : args.settings.has_unit_diagonal ? 1 : 1 / at(A, row, row);
    for_panel<X_ALONG_ROWS>(0, [&](int row, int column) {
        panel[column][row] = row < n && column < columns ? at(X, row, first + column) : 0;
    });
    __syncthreads();
    TYPE x[BANDS][EACH];
#pragma unroll
    for (int i = 0; i < BANDS * EACH; ++i) x[i / EACH][i % EACH] = panel[own + i % EACH][i / EACH * 32 + lane];

    // Each column of A is divided by its diagonal as it is loaded, which leaves one multiplication for the end.
#pragma unroll
    for (int band = 0; band < BANDS; ++band) {
        if (band * 32 >= n) break;
        __syncthreads();
        for_panel<A_ALONG_ROWS>(band, [&](int row, int column) {
            const int k = band * 32 + column;
            panel[column][row] = (row < n && k < row ? at(A, row, k) : 0) * reciprocals[k];
        });
        __syncthreads();
#pragma unroll 4
        for (int column = 0; column < 32; ++column) {
            TYPE known[EACH];
#pragma unroll
            for (int i = 0; i < EACH; ++i) known[i] = __shfl_sync(~0u, x[band][i], column, 32);
#pragma unroll
            for (int below = band; below < BANDS; ++below) {
                const TYPE factor = panel[column][below * 32 + lane];
#pragma unroll
                for (int i = 0; i < EACH; ++i) x[below][i] = multiply_add(-factor, known[i], x[below][i]);
            }
        }
    }

    __syncthreads();
#pragma unroll
    for (int i = 0; i < BANDS * EACH; ++i) {
        const int row = i / EACH * 32 + lane;
        panel[own + i % EACH][row] = x[i / EACH][i % EACH] * reciprocals[row];
    }
    __syncthreads();
    for_panel<X_ALONG_ROWS>(0, [&](int row, int column) {
        if (row < n && column < columns) at(X, row, first + column) = panel[column][row];
    });
}
