// out = alpha * a @ b.T + beta * c + bias in `split_tf32`, with each value split in registers, so nothing is copied.
// Both operands are FP32 lines by K. A block of 2 x 2 warps takes one tile, and blockIdx.y picks its slice of K.
//
// Tensor cores truncate their sums, which is a bias. So they sum only one STEP of K, and the steps are added in FP32.
// If SYMMETRIC, only tiles on or below the diagonal are computed, and each is also stored as its mirror image.
#include "arguments.cuh"
#include "triangles.cuh"

enum { A, B, OUT, C, BIAS };
struct Settings { i64 m, n, k, tiles_down, tiles_across, slice_length, slice_step; };
typedef Arguments<5, Settings> Args;

constexpr int THREADS = 128, STEP = 16;

// An operand's LINES over one step, in shared memory. They lie ALONG_K or across it, as in the array, and are copied
// WIDTH values at a time.
template <int VIEW, int LINES, bool ALONG_K, int WIDTH> struct Panel {
    // Across K, the padding and the order of the rows keep a warp's loads off each other's banks.
    static constexpr int INNER = ALONG_K ? STEP : LINES, PITCH = 4 * INNER + (ALONG_K ? 0 : 32);
    static constexpr int OUTER = ALONG_K ? LINES : STEP, BYTES = OUTER * PITCH;
    static constexpr int ACROSS = INNER / WIDTH, DOWN = THREADS / ACROSS;
    static constexpr int HELD = LINES / 16;  // of a warp's lines, by each group of four lanes

    const char* from;
    u32 start;  // of this thread's first copy, within the panel
    int lines;  // that exist from this thread's first one on

    static DEVICE int inner() { return threadIdx.x % ACROSS * WIDTH; }
    static DEVICE int outer() { return threadIdx.x / ACROSS; }
    static DEVICE int row_of(int outer) { return ALONG_K ? outer : outer % 4 * 4 + outer / 4; }

    DEVICE Panel(const Args& args, const Args::Place& matrix, i64 first_line, i64 all_lines, i64 first_k) {
        first_line += ALONG_K ? outer() : inner(), first_k += ALONG_K ? inner() : outer();
        from = args.at(VIEW, matrix) + first_line * args.row_step(VIEW) + first_k * args.column_step(VIEW);
        lines = min(all_lines - first_line, i64(LINES));
        start = kept(u32(row_of(outer()) * PITCH + 4 * inner()));
    }

    // Start copying the next step, of which `terms` exist. The rest is zeros. If WHOLE, it has no such rest.
    template <bool WHOLE> DEVICE void advance(const Args& args, u32 to, int terms) {
        // Otherwise the compiler would keep each copy's size in a register of its own, for all steps.
        const int lines = WHOLE ? 0 : kept(this->lines);
        terms -= ALONG_K ? inner() : outer();
        const int present = 4 * max(min(ALONG_K ? terms : lines, WIDTH), 0), rows = ALONG_K ? lines : terms;
        const i64 stride = DOWN * (ALONG_K ? args.row_step(VIEW) : args.column_step(VIEW));
        const char* address = from;
#pragma unroll
        for (int row = 0; row < OUTER; row += DOWN, address += stride) {
            const u32 place = to + start + row_of(row) * PITCH, bytes = WHOLE ? 4 * WIDTH : row < rows ? present : 0;
            if constexpr (WIDTH == 4) start_copy(place, address, bytes);
            else start_word_copy(place, address, bytes);
        }
        from += STEP * args.column_step(VIEW);
    }

    // The line that a warp has in this place of its fragments. Any order will do, so it is the one that loads fastest.
    static DEVICE int line(int half, int held, int group) {
        return half * LINES / 2 + (ALONG_K ? 8 * held + group : held / 4 * 32 + 4 * group + held % 4);
    }

    // Four held lines from the first, each at the four k of this lane.
    static DEVICE void load(const char* panel, int half, int first, f32 (&values)[4][4]) {
        const int group = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            f32 four[4];
            if (ALONG_K) load_vector(panel + line(half, first + i, group) * PITCH + 16 * quarter, four);
            else load_vector(panel + (4 * i + quarter) * PITCH + 4 * line(half, first, group), four);
#pragma unroll
            for (int j = 0; j < 4; ++j) (ALONG_K ? values[i][j] : values[j][i]) = four[j];
        }
    }

    static DEVICE f32 value(const char* panel, int line, int k) {
        return *reinterpret_cast<const f32*>(panel + (ALONG_K ? line * PITCH + 4 * k : row_of(k) * PITCH + 4 * line));
    }
};

typedef Panel<A, ROWS, A_ALONG_K, A_WIDTH> Left;
typedef Panel<B, COLUMNS, B_ALONG_K, B_WIDTH> Right;
constexpr int STAGE_BYTES = Left::BYTES + Right::BYTES;

// As mma.sync spreads them: in each tile of 16 x 8, two rows by two columns.
typedef f32 Sums[Left::HELD / 2][Right::HELD][4];

DEVICE int left_half() { return threadIdx.x / 64; }
DEVICE int right_half() { return threadIdx.x / 32 % 2; }
DEVICE int row_of_sum(int i, int part) { return Left::line(left_half(), 2 * i + part / 2, threadIdx.x % 32 / 4); }
DEVICE int column_of_sum(int j, int part) { return Right::line(right_half(), j, threadIdx.x % 4 * 2 + part % 2); }

template <class Use> DEVICE void for_each_sum(Sums& sums, Use use) {
#pragma unroll
    for (int i = 0; i < Left::HELD / 2; ++i)
#pragma unroll
        for (int j = 0; j < Right::HELD; ++j)
#pragma unroll
            for (int part = 0; part < 4; ++part) use(sums[i][j][part], row_of_sum(i, part), column_of_sum(j, part));
}

// A register of BF16 holds two neighbours along K where one of TF32 holds one value. So a value's remainder and
// its rounded self make one register, in opposite orders for the two operands, and one product has both cross terms.
template <bool IS_LEFT> DEVICE void split(f32 value, u32& high, u32& cross) {
    const f32 part = tf32_part(value), remainder = value - part;
    high = __float_as_uint(part);
    cross = IS_LEFT ? pack_bfloats(remainder, value) : pack_bfloats(part, remainder);
}

DEVICE void add_step_in_parts(const char* stage, Sums& sums) {
    u32 high[Right::HELD][4], cross[Right::HELD][4];
    f32 values[4][4];
#pragma unroll
    for (int j = 0; j < Right::HELD; ++j) {
        if (j % 4 == 0) Right::load(stage + Left::BYTES, right_half(), j, values);
#pragma unroll
        for (int k = 0; k < 4; ++k) split<false>(values[j % 4][k], high[j][k], cross[j][k]);
    }
#pragma unroll
    for (int i = 0; i < Left::HELD / 2; ++i) {
        if (i % 2 == 0) Left::load(stage, left_half(), 2 * i, values);
        u32 own_high[2][4], own_cross[2][4];
#pragma unroll
        for (int at = 0; at < 8; ++at)
            split<true>(values[i % 2 * 2 + at % 2][at / 2], own_high[at / 4][at % 4], own_cross[at / 4][at % 4]);
#pragma unroll
        for (int j = 0; j < Right::HELD; ++j) {
            f32 step[4] = {};
            multiply_tiles<false>(step, own_cross[0], cross[j][0], cross[j][1]);
            multiply_tiles<false>(step, own_cross[1], cross[j][2], cross[j][3]);
            multiply_tf32_tiles(step, own_high[0], high[j][0], high[j][1]);
            multiply_tf32_tiles(step, own_high[1], high[j][2], high[j][3]);
#pragma unroll
            for (int part = 0; part < 4; ++part) sums[i][j][part] = add(sums[i][j][part], step[part]);
        }
    }
}

DEVICE void add_step_in_fp32(const char* stage, Sums& sums) {
#pragma unroll 1
    for (int k = 0; k < STEP; ++k)
        for_each_sum(sums, [&](f32& sum, int row, int column) {
            sum = multiply_add(Left::value(stage, row, k), Right::value(stage + Left::BYTES, column, k), sum);
        });
}

struct Tile {
    Args::Place matrix;
    i64 top, left;

    DEVICE Tile(const Args& args) {
        matrix = args.place(kept(blockIdx.x));  // found anew for each use, as the sums need the registers
        const u32 index = matrix.row(), down = args.settings.tiles_down, across = args.settings.tiles_across;
        matrix.index[RANK] = 0;
        // Neighbouring blocks go along the shorter side, so the longer operand is read from memory only once.
        u32 row = down < across ? index % down : index / across, column = down < across ? index / down : index % across;
        if (SYMMETRIC) row = InTriangle(index).row, column = InTriangle(index).column;
        top = i64(row) * ROWS, left = i64(column) * COLUMNS;
    }
};

template <bool IN_PARTS> DEVICE void multiply_panels(const Args& args, Sums& sums) {
    const Settings& settings = args.settings;
    const Tile tile(args);
    const i64 first_k = blockIdx.y * settings.slice_length;
    Left left(args, tile.matrix, tile.top, settings.m, first_k);
    Right right(args, tile.matrix, tile.left, settings.n, first_k);
    int terms = min(settings.k - first_k, settings.slice_length);
    const bool is_inside = IN_PARTS && tile.top + ROWS <= settings.m && tile.left + COLUMNS <= settings.n;
    auto copy = [&](u32 stage, int terms) {
        const u32 to = stage * STAGE_BYTES;
        if (is_inside && terms >= STEP) left.advance<true>(args, to, terms), right.advance<true>(args, to + Left::BYTES, terms);
        else left.advance<false>(args, to, terms), right.advance<false>(args, to + Left::BYTES, terms);
        end_group_of_copies();
    };
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; ++stage) copy(stage, terms - stage * STEP);
    for_each_sum(sums, [](f32& sum, int, int) { sum = 0; });
#pragma unroll 1
    for (u32 stage = 0; terms > 0; terms -= STEP, stage = (stage + 1) % STAGES) {
        await_copies<STAGES - 2>();
        __syncthreads();
        copy((stage + STAGES - 1) % STAGES, terms - (STAGES - 1) * STEP);
        if (IN_PARTS) add_step_in_parts(dynamic_shared() + stage * STAGE_BYTES, sums);
        else add_step_in_fp32(dynamic_shared() + stage * STAGE_BYTES, sums);
    }
    await_copies<0>();
}

// `sum_at` takes a row and a column of the tile.
template <class SumAt> DEVICE void store_tile(const Args& args, Args::Place matrix, i64 top, i64 left, SumAt sum_at) {
    constexpr int DOWN = THREADS / COLUMNS, DEPTH = 8;
    const int column = threadIdx.x % COLUMNS, first = threadIdx.x / COLUMNS;
    const int rows = min(args.settings.m - top, i64(ROWS));
    if (left + column >= args.settings.n) return;
    matrix.index[RANK] = top + first;
    auto start = [&](int view) { return args.at(view, matrix) + (left + column) * args.column_step(view); };
    char *to = start(OUT) + blockIdx.y * args.settings.slice_step, *c = start(C), *bias = start(BIAS);
    const f32 alpha = scalar<f32>(args.alpha), beta = scalar<f32>(args.beta);
    for (int row = first; row < rows; row += DEPTH * DOWN) {
        f32 values[DEPTH];
#pragma unroll
        for (int d = 0; d < DEPTH; ++d, c += DOWN * args.row_step(C), bias += DOWN * args.row_step(BIAS)) {
            const bool exists = row + d * DOWN < rows;
            values[d] = sum_at(row + d * DOWN, column);
            if (ALPHA) values[d] = multiply(alpha, values[d]);
            if (HAS_C) values[d] = multiply_add(beta, exists ? *reinterpret_cast<const f32*>(c) : 0, values[d]);
            if (HAS_BIAS) values[d] = add(values[d], exists ? *reinterpret_cast<const f32*>(bias) : 0);
        }
#pragma unroll
        for (int d = 0; d < DEPTH; ++d, to += DOWN * args.row_step(OUT))
            if (row + d * DOWN < rows) *reinterpret_cast<f32*>(to) = values[d];
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) split_product(const Args args) {
    Sums sums;
    multiply_panels<true>(args, sums);
    // The parts of an infinity or of a huge value are NaN, so such a tile is computed again as the library would.
    bool is_spoiled = false;
    for_each_sum(sums, [&](f32& sum, int, int) { is_spoiled |= !is_finite(sum); });
    if (__syncthreads_or(is_spoiled)) {
        multiply_panels<false>(args, sums);
        __syncthreads();
    }

    auto shared = [](int row, int column) -> f32& {
        return reinterpret_cast<f32*>(dynamic_shared())[row * (COLUMNS + 1) + column];
    };
    for_each_sum(sums, [&](f32& sum, int row, int column) { shared(row, column) = sum; });
    __syncthreads();
    const Tile tile(args);
    const bool is_diagonal = SYMMETRIC && tile.top == tile.left;
    store_tile(args, tile.matrix, tile.top, tile.left, [&](int row, int column) {
        return is_diagonal && row < column ? shared(column, row) : shared(row, column);
    });
    if (SYMMETRIC && !is_diagonal)
        store_tile(args, tile.matrix, tile.left, tile.top, [&](int row, int column) { return shared(column, row); });
}
