// Rounding to TF32 turns the largest finite FP32 values (finfo.max, as masks and nan_to_num leave it) into
// infinities. Such a value spoils a whole row or column of the result, so a rectangle's first row and column show
// whether it has any, at almost no cost. Spoiled tiles are then computed again in FP32.
//
// A block looks at a group of regions; the batch's row dimension counts a matrix's regions. Where the tiles are
// too few to fill the card, K is SLICED (blockIdx.y), and the last of a tile's blocks adds their sums up.
#include "arguments.cuh"

enum { A, B, OUT, C, BIAS, PARTIALS, DONE };
struct Settings { i64 m, n, k, region_rows, region_columns, regions_across, group_bits, slice_length; };
typedef Arguments<7, Settings> Args;

constexpr int THREADS = 256, TILE = 64, DEPTH = 32, LOADS = TILE * DEPTH / THREADS;

DEVICE bool overflows(f32 value) { return is_finite(value) && (__float_as_uint(value) & 0x7FFFFFFF) >= 0x7F7FF000; }
DEVICE bool overflows(c64 value) { return overflows(value.re) || overflows(value.im); }

DEVICE TYPE& element(const Args& args, int view, const Args::Place& matrix, i64 i, i64 j) {
    return *reinterpret_cast<TYPE*>(args.at(view, matrix) + i * args.row_step(view) + j * args.column_step(view));
}

// Whether a thread's share of a rectangle's first row and column is not finite.
DEVICE bool finds_damage(const Args& args, const Args::Place& matrix, i64 top, i64 left, i64 height, i64 width,
                         u32 lane, u32 lanes) {
    const u32 rows = min(height, args.settings.m - top), columns = min(width, args.settings.n - left);
    bool found = false;
    // The largest region takes one turn, and so waits for memory only once.
    constexpr int AT_ONCE = 9;
#pragma unroll 1
    for (u32 first = lane; first < rows + columns; first += AT_ONCE * lanes) {
        TYPE values[AT_ONCE] = {};
#pragma unroll
        for (u32 turn = 0, i = first; turn < AT_ONCE; ++turn, i += lanes) {
            const u32 down = i < rows ? i : 0, across = i < rows ? 0 : i - rows;
            if (across < columns) values[turn] = element(args, OUT, matrix, top + down, left + across);
        }
#pragma unroll
        for (int turn = 0; turn < AT_ONCE; ++turn) found |= !is_finite(values[turn]);
    }
    return found;
}

// Whether this block is the one that adds the slices up. Scratch memory is not cleared, so a slice that is done leaves
// a mark that other data is not expected to hold, and the marks are taken away again.
DEVICE bool is_last_slice(const Args& args) {
    constexpr u64 MARK = 0x7FF9A3C15EEDB10Cull;
    u64* marks = reinterpret_cast<u64*>(args.start[DONE]) + i64(blockIdx.x) * gridDim.y;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) atomicExch(marks + blockIdx.y, MARK);
    __threadfence();
    __syncthreads();
    if (__syncthreads_or(threadIdx.x < gridDim.y && atomicAdd(marks + threadIdx.x, 0ull) != MARK)) return false;
    if (!__syncthreads_or(threadIdx.x == 0 && atomicExch(marks, 0ull) == MARK)) return false;
    if (threadIdx.x < gridDim.y) marks[threadIdx.x] = 0;
    __threadfence();
    return true;
}

// Past this multiprocessor's cache, as other blocks wrote it.
DEVICE f32 fresh(const f32& value) { return *static_cast<const volatile f32*>(&value); }
DEVICE c64 fresh(const c64& value) { return {fresh(value.re), fresh(value.im)}; }

struct Region {
    Args::Place matrix;
    i64 top, left;

    DEVICE Region(const Args& args, u32 in_group) {
        matrix = args.place((i64(blockIdx.x) << args.settings.group_bits) + in_group);
        const u32 index = matrix.row(), across = args.settings.regions_across;
        top = index / across * args.settings.region_rows, left = index % across * args.settings.region_columns;
        matrix.index[RANK] = 0;
    }
};

// A thread's share of TILE lines by DEPTH terms: rows of A, or columns of B. Neighbours read neighbours.
struct Panel {
    const char* first;
    i64 line_step, term_step;
    u32 line, term, lines_on, terms_on, lines;

    DEVICE Panel(const char* start, i64 line_step, i64 term_step, i64 lines)
        : line_step(line_step), term_step(term_step), lines(min(lines, i64(TILE))) {
        const bool along_terms = term_step == sizeof(TYPE);
        line = along_terms ? threadIdx.x / DEPTH : threadIdx.x % TILE;
        term = along_terms ? threadIdx.x % DEPTH : threadIdx.x / TILE;
        lines_on = along_terms ? THREADS / DEPTH : 0, terms_on = along_terms ? 0 : THREADS / TILE;
        first = start + line * line_step + term * term_step;
    }

    DEVICE void fetch(i64 k, i64 end, TYPE (&values)[LOADS]) const {
        const char* address = first + k * term_step;
        const u32 terms = max(min(end - k, i64(DEPTH)), 0ll);
#pragma unroll
        for (int i = 0; i < LOADS; ++i, address += lines_on * line_step + terms_on * term_step) {
            const bool present = line + i * lines_on < lines && term + i * terms_on < terms;
            values[i] = present ? *reinterpret_cast<const TYPE*>(address) : TYPE{};
        }
    }

    DEVICE void share(const TYPE (&values)[LOADS], TYPE (&shared)[DEPTH][TILE + 4]) const {
#pragma unroll
        for (int i = 0; i < LOADS; ++i) shared[term + i * terms_on][line + i * lines_on] = values[i];
    }

    DEVICE bool has_overflow(i64 end) const {
        bool found = false;
        for (i64 k = 0; k < end; k += 2 * DEPTH) {
            TYPE values[2][LOADS];
#pragma unroll
            for (int i = 0; i < 2; ++i) fetch(k + i * DEPTH, end, values[i]);
#pragma unroll
            for (int i = 0; i < 2 * LOADS; ++i) found |= overflows(values[i / LOADS][i % LOADS]);
        }
        return found;
    }
};

DEVICE void repair_tile(const Args& args, const Args::Place& matrix, i64 top, i64 left) {
    const Settings& settings = args.settings;
    const u32 down = threadIdx.x / 16 * 4, across = threadIdx.x % 16 * 4;
    TYPE sums[4][4] = {};
    const Panel a(args.at(A, matrix) + top * args.row_step(A), args.row_step(A), args.column_step(A), settings.m - top);
    const Panel b(args.at(B, matrix) + left * args.column_step(B), args.column_step(B), args.row_step(B),
                  settings.n - left);
    // With no such value, the infinity or NaN is the data's own.
    if (!SLICED && !__syncthreads_or(a.has_overflow(settings.k) | b.has_overflow(settings.k))) return;

    alignas(16) __shared__ TYPE shared[2][DEPTH][TILE + 4];
    const i64 start = blockIdx.y * settings.slice_length, end = min(start + settings.slice_length, settings.k);
    TYPE from_a[LOADS], from_b[LOADS];
    a.fetch(start, end, from_a), b.fetch(start, end, from_b);
    for (i64 k = start; k < end; k += DEPTH) {
        a.share(from_a, shared[0]), b.share(from_b, shared[1]);
        __syncthreads();
        a.fetch(k + DEPTH, end, from_a), b.fetch(k + DEPTH, end, from_b);
#pragma unroll 4
        for (int term = 0; term < (down < a.lines ? DEPTH : 0); ++term) {
            TYPE x[4], y[4];
            load_vector(reinterpret_cast<const char*>(&shared[0][term][down]), x);
            load_vector(reinterpret_cast<const char*>(&shared[1][term][across]), y);
#pragma unroll
            for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] = multiply_add(x[i / 4], y[i % 4], sums[i / 4][i % 4]);
        }
        __syncthreads();
    }

    if (SLICED) {
        TYPE* partials = reinterpret_cast<TYPE*>(args.start[PARTIALS]) + i64(blockIdx.x) * gridDim.y * TILE * TILE;
#pragma unroll
        for (int e = 0; e < 16; ++e) {
            partials[(blockIdx.y * 16 + e) * THREADS + threadIdx.x] = sums[e / 4][e % 4];
            sums[e / 4][e % 4] = {};
        }
        if (!is_last_slice(args)) return;
#pragma unroll 4
        for (u32 slice = 0; slice < gridDim.y; ++slice) {
#pragma unroll
            for (int e = 0; e < 16; ++e)
                sums[e / 4][e % 4] = add(sums[e / 4][e % 4], fresh(partials[(slice * 16 + e) * THREADS + threadIdx.x]));
        }
    }
#pragma unroll
    for (int e = 0; e < 16; ++e) {
        const i64 i = top + down + e / 4, j = left + across + e % 4;
        TYPE sum = sums[e / 4][e % 4];
        if (i >= settings.m || j >= settings.n || is_finite(element(args, OUT, matrix, i, j))) continue;
        if (ALPHA) sum = multiply(scalar<TYPE>(args.alpha), sum);
        if (HAS_C) sum = multiply_add(scalar<TYPE>(args.beta), element(args, C, matrix, i, j), sum);
        if (HAS_BIAS) sum = add(sum, element(args, BIAS, matrix, i, j));
        element(args, OUT, matrix, i, j) = sum;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, sizeof(TYPE) == 4 ? 2 : 1) repair_tf32(const Args args) {
    const Settings& settings = args.settings;
    const i64 height = settings.region_rows, width = settings.region_columns;
    const u32 lanes = THREADS >> settings.group_bits, in_group = threadIdx.x / lanes;
    const Region own(args, in_group);
    const bool found = own.matrix.exists &&
                       finds_damage(args, own.matrix, own.top, own.left, height, width, threadIdx.x % lanes, lanes);
    if (!__syncthreads_or(found)) return;
#pragma unroll 1
    for (u32 index = 0; index < 1u << settings.group_bits; ++index) {
        if (!__syncthreads_or(found && index == in_group)) continue;
        const Region region(args, index);
#pragma unroll 1
        for (i64 i = region.top; i < min(region.top + height, settings.m); i += TILE) {
#pragma unroll 1
            for (i64 j = region.left; j < min(region.left + width, settings.n); j += TILE)
                if (height * width == TILE * TILE ||
                    __syncthreads_or(finds_damage(args, region.matrix, i, j, TILE, TILE, threadIdx.x, THREADS)))
                    repair_tile(args, region.matrix, i, j);
        }
    }
}
