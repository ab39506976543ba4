// Each line's `Terms`, from one pass over both operands: blockIdx.y picks one. Both have K along their rows.
// A block takes a tile of lines over a slice of K, and the last block of a tile to finish merges the slices.
//
// If SYMMETRIC, the operands are one, and a line has the same terms on either side.
//
// An infinity must meet its partners uncentred, or its terms would lose their signs. So where the first launch finds
// one, or a huge value, it clears the other operand's direction at that k. A second launch then measures AGAIN.
#include "centring.cuh"
#include "dense.cuh"

enum { A, B, DIRECTIONS, HEADINGS, A_FACTORS, B_FACTORS, A_TERMS, B_TERMS, A_TAIL, B_TAIL, PARTIALS, COUNTERS };
struct Settings { i64 a_lines, b_lines, k, a_slices, b_slices, a_slice_length, b_slice_length; };
typedef Arguments<12, Settings> Args;

constexpr int THREADS = 256, WARPS = THREADS / 32, DEPTH = 4;
// A line is centred where its norm falls under 0.6 of what it was.
constexpr f32 LEAST_COSINE_SQUARED = 1 - 0.6f * 0.6f;
// With values under HUGE over the other operand's size, and factors under MOST_SIZES times their own, no term overflows.
constexpr f32 HUGE = 0x1p90f, MOST_SIZES = 0x1p16f;

// A norm sees only the largest values. So what is taken off must also be at most twice as large as the values, by the
// geometric mean, or data in mixed units would lose its small ones. A zero counts as 2^8 times too small.
constexpr int EIGHTH = 20, MOST_EIGHTHS = 8 * 8;  // an FP32 value's bits from the 20th on are its logarithm in eighths

// Sums over a line x, with its own direction u and the other operand's v. But for `xv`, x is in units of its size.
struct alignas(16) Measures {
    f32 xu = 0, xv = 0, xx = 0, uu = 0, uv = 0;
    // Of u / x: the sum of its logarithms, and their number.
    f32 ratios[2] = {};
    u32 bits = 0;  // that any value has set

    DEVICE void absorb(f32 x, f32 unit, f32 u, f32 v, int& eighths) {
        const f32 relative = x * unit;
        xu += relative * u, xv = multiply_add(x, v, xv), xx += relative * relative, bits |= __float_as_uint(x);
        if (u != 0) eighths += min(int(__float_as_uint(fabsf(u)) - __float_as_uint(fabsf(relative))) >> EIGHTH, MOST_EIGHTHS);
    }

    DEVICE void merge(const Measures& other) {
        xu += other.xu, xv = add(xv, other.xv), xx += other.xx, uu += other.uu, uv += other.uv, bits |= other.bits;
        ratios[0] += other.ratios[0], ratios[1] += other.ratios[1];
    }

    DEVICE void merge_lanes(u32 nearest, u32 end) {
#pragma unroll 1
        for (u32 distance = nearest; distance < end; distance *= 2) {
            auto of = [&](auto value) { return __shfl_xor_sync(~0u, value, distance); };
            merge({of(xu), of(xv), of(xx), of(uu), of(uv), {of(ratios[0]), of(ratios[1])}, of(bits)});
        }
    }

    DEVICE Terms terms(f32 size, bool is_left) const {
        const f32 share = xu / uu;
        bool centres = size > 0 && xu * share > LEAST_COSINE_SQUARED * xx && xx > 0x1p-100f && fabsf(share) < MOST_SIZES;
        centres &= (bits & (1u << 24 - EXACT_BITS) - 1) != 0;
        centres &= ratios[0] / (8 * ratios[1]) + log2f(fabsf(share)) <= 1;
        // The factor keeps 16 bits, which two BF16 parts hold.
        const f32 factor = centres ? __uint_as_float(__float_as_uint(share * size) + 0x80 & ~0xFFu) : 0;
        const f32 dot = multiply_add(SYMMETRIC ? -factor / 2 : is_left ? -factor : 0, uv, xv);
        return {factor, is_finite(dot) ? dot : 0};
    }
};

// Kahan's summation. The dot products are most of a centred result, and on repeated values a plain sum would drift.
// What the total could not take in is left in `part`, to which the next terms are added.
DEVICE void carry_over(f32& total, f32& part) {
    const f32 before = total;
    total = add(before, part), part = add(part, add(before, -total));
}

// Sixteen more BF16 values of the line, whose products with another line's add up to the two terms.
DEVICE void store_tail(char* to, i64 step, Terms terms, bool is_left) {
    f32 factor[2], dot[3], rests[] = {terms.factor, terms.dot};
    auto take = [](f32& rest) {
        const f32 part = cast<f32>(cast<bf16>(rest));
        rest = add(rest, -part);
        return part;
    };
    factor[0] = take(rests[0]), factor[1] = take(rests[0]);
    dot[0] = take(rests[1]), dot[1] = take(rests[1]), dot[2] = take(rests[1]);
    f32 values[16] = {};
#pragma unroll
    for (int i = 0; i < 12; ++i) values[i] = (i < 6) == is_left ? factor[i % 6 / 3] : dot[i % 3];
    if (step == sizeof(bf16)) return store_vector<bf16>(to, values);
#pragma unroll
    for (int i = 0; i < 16; ++i, to += step) *reinterpret_cast<bf16*>(to) = cast<bf16>(values[i]);
}

// Eight lanes lie side by side in memory: along K, or across 64 lines.
template <int SIDE, class Source, bool ALONG_K> struct Tile {
    static constexpr int LINES = ALONG_K ? THREADS / 8 : 64, OWN = ALONG_K ? 1 : 8, TURN = ALONG_K ? 64 : THREADS / 8;

    const Args& args;
    Args::Place matrix;
    i64 lines, top;

    DEVICE f32* direction(int side) const {
        return reinterpret_cast<f32*>(args.at(DIRECTIONS, matrix) + side * args.row_step(DIRECTIONS));
    }
    DEVICE Heading& heading(int side) const {
        return *reinterpret_cast<Heading*>(args.at(HEADINGS, matrix) + side * args.row_step(HEADINGS));
    }

    // It is rare, so it reads the values of one round of `walk` again. Unrolled there, it would be slow to compile.
    DEVICE void clear_at_huge_values(i64 line, i64 first, i64 end, f32 huge) const {
        heading(0).has_huge_values = 1;
#pragma unroll 1
        for (int i = 0; i < 8 * DEPTH; ++i) {
            const i64 k = first + i / 8 * TURN + (ALONG_K ? i % 8 : 0), own = min(line + (ALONG_K ? 0 : i % 8), lines - 1);
            const auto from = args.source<A + SIDE>(matrix) + own * args.row_step(A + SIDE);
            if (k < end && fabsf(Source::template element<f32>(from, k, args.column_step(A + SIDE))) > huge)
                direction(1 - SIDE)[k] = 0;
        }
    }

    // Without RAGGED rows, an octet is there whole or not at all, which takes far less code.
    template <class Address> static DEVICE typename Source::Raw fetch(Address row, i64 column, i64 columns, i64 step) {
        if constexpr (RAGGED >> SIDE & 1) return Source::fetch(row, column, columns, step);
        else return column < columns ? Source::fetch_present(row, column, 0) : typename Source::Raw{};
    }

    DEVICE void walk(i64 start, i64 end, Measures (&found)[OWN]) const {
        const f32 size = heading(SIDE).size, other_size = heading(1 - SIDE).size;
        const f32 unit = size > 0 ? 1 / size : 0, huge = HUGE / fmaxf(other_size, 1);
        const i64 line = top + (ALONG_K ? threadIdx.x / 8 : threadIdx.x % 8 * 8);
        const i64 row_step = args.row_step(A + SIDE), k_step = args.column_step(A + SIDE);
        const auto from = args.source<A + SIDE>(matrix);
        f32 uu = 0, uv = 0, count = 0, whole_uv = 0, whole_xv[OWN] = {};
        int eighths[OWN] = {};
        for (i64 first = start + (ALONG_K ? threadIdx.x % 8 * 8 : threadIdx.x / 8); first < end; first += DEPTH * TURN) {
            typename Source::Raw raw[DEPTH];
            f32 largest = 0;
#pragma unroll
            for (int d = 0; d < DEPTH; ++d) {
                const i64 k = first + d * TURN;
                if (ALONG_K) raw[d] = fetch(from + min(line, lines - 1) * row_step, k, end, k_step);
                else raw[d] = fetch(from + min(k, end - 1) * k_step, line, k < end ? lines : 0, row_step);
            }
#pragma unroll
            for (int d = 0; d < DEPTH; ++d) {
                const i64 k = first + d * TURN;
                if (k >= end) break;
                f32 x[8], u[8], v[8];
                Source::unpack(raw[d], x);
                if (ALONG_K) {
                    load_vector(reinterpret_cast<const char*>(direction(SIDE) + k), u);
                    load_vector(reinterpret_cast<const char*>(direction(1 - SIDE) + k), v);
                } else u[0] = direction(SIDE)[k], v[0] = direction(1 - SIDE)[k];
#pragma unroll
                for (int i = 0; i < 8; ++i) {
                    const int at = ALONG_K ? i : 0;
                    found[ALONG_K ? 0 : i].absorb(x[i], unit, u[at], v[at], eighths[ALONG_K ? 0 : i]);
                    if (at == i) uu += u[i] * u[i], uv += u[i] * v[i], count += u[i] != 0;
                    largest = fmaxf(largest, fabsf(x[i]));
                }
            }
            if (!AGAIN && largest > huge && other_size > 0) clear_at_huge_values(line, first, end, huge);
            carry_over(whole_uv, uv);
#pragma unroll
            for (int i = 0; i < OWN; ++i) carry_over(whole_xv[i], found[i].xv);
        }
#pragma unroll
        for (int i = 0; i < OWN; ++i) {
            found[i].uu = uu, found[i].uv = whole_uv, found[i].xv = whole_xv[i];
            found[i].ratios[0] = eighths[i], found[i].ratios[1] = count;
        }
    }

    // Each of the first LINES threads gets its line's.
    DEVICE Measures measured(i64 start, i64 end, Measures* shared) const {
        Measures found[OWN];
        walk(start, end, found);
#pragma unroll
        for (int i = 0; i < OWN; ++i) {
            found[i].merge_lanes(ALONG_K ? 1 : 8, ALONG_K ? 8 : 32);
            if (ALONG_K && threadIdx.x % 8 == 0) shared[threadIdx.x / 8] = found[i];
            if (!ALONG_K && threadIdx.x % 32 < 8) shared[threadIdx.x / 32 * LINES + threadIdx.x % 8 * 8 + i] = found[i];
        }
        __syncthreads();
        return merged(shared, ALONG_K ? 1 : WARPS);
    }

    static DEVICE Measures merged(const Measures* all, int count) {
        Measures sum;
#pragma unroll 4
        for (int i = 0; i < (threadIdx.x < LINES ? count : 0); ++i) sum.merge(all[i * LINES + threadIdx.x]);
        return sum;
    }

    DEVICE void store(Terms terms) const {
        const i64 line = top + threadIdx.x;
        if (threadIdx.x >= LINES) return;
        reinterpret_cast<f32*>(args.at(A_FACTORS + SIDE, matrix))[line] = line < lines ? terms.factor : 0;
        if (line >= lines) return;
        if (!HAS_TAILS) reinterpret_cast<Terms*>(args.at(A_TERMS + SIDE, matrix))[line] = terms;
#pragma unroll
        for (int view = A_TAIL + SIDE; HAS_TAILS && view <= A_TAIL + SIDE + SYMMETRIC; ++view)
            store_tail(args.at(view, matrix) + line * args.row_step(view), args.column_step(view), terms, view == A_TAIL);
    }

    DEVICE void run(u32 slices, i64 slice_length, Measures* shared) {
        const u32 tile = matrix.row() / slices, slice = matrix.row() % slices;
        matrix.index[RANK] = 0, top = i64(tile) * LINES;
        if (top >= lines || (AGAIN && !heading(0).has_huge_values)) return;
        if (heading(0).size == 0 && heading(1).size == 0) return slice ? void() : store({0, 0});
        const i64 start = slice * slice_length;
        Measures found = measured(start, min(start + slice_length, args.settings.k), shared);
        if (slices > 1) {
            auto own = [&](int view) { return args.at(view, matrix) + SIDE * args.row_step(view); };
            Measures* partials = reinterpret_cast<Measures*>(own(PARTIALS)) + i64(tile) * slices * LINES;
            if (threadIdx.x < LINES) partials[slice * LINES + threadIdx.x] = found;
            __threadfence();
            __syncthreads();
            u32* counter = reinterpret_cast<u32*>(own(COUNTERS)) + tile;
            if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(counter, 1u) % slices == slices - 1)) return;
            __threadfence();
            found = merged(partials, slices);
        }
        store(found.terms(heading(SIDE).size, SIDE == 0));
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2) measure_lines(const Args args) {
    const Settings& settings = args.settings;
    alignas(16) __shared__ char room[WARPS * 64 * sizeof(Measures)];
    Measures* shared = reinterpret_cast<Measures*>(room);
    const Args::Place matrix = args.place(blockIdx.x);
    if (blockIdx.y == 0)
        Tile<0, A_SOURCE, A_ALONG_K>{args, matrix, settings.a_lines}.run(settings.a_slices, settings.a_slice_length, shared);
    else if (!SYMMETRIC) Tile<1, B_SOURCE, B_ALONG_K>{args, matrix, settings.b_lines}.run(settings.b_slices, settings.b_slice_length, shared);
}
