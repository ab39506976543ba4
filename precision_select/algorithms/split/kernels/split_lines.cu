// Store both operands in the FORM that short_sums.py multiplies. Each slice of K counts as a matrix of its own.
//
// HALVES: each line is scaled until its values are under 2^TOP, and each value becomes an FP16 part and its remainder
//     times 2^11. A `Line` gets the scale, and what the certificate needs to know. This form also clears DOUBTED.
// THIRDS: each value becomes three BF16 parts, which add up to it exactly.
// WHOLE: each value stays as it is, with K as the outer axis.
// The last two run only if DOUBTED is set. In the first two a line holds STEP values of each part in turn.
//
// A complex value is two real ones. In `b` its line becomes two, (re, -im) and (im, re), whose products with a line of
// `a` are the result's two parts.
#include "arguments.cuh"

enum { HALVES, THIRDS, WHOLE };
enum { A, B, A_PARTS, B_PARTS, A_LINES, B_LINES, DOUBTED };
struct Settings { i64 k, slice_length, a_lines, b_lines, a_team_bits, b_team_bits, a_blocks, b_blocks; };
typedef Arguments<7, Settings> Args;

constexpr int THREADS = 256, REALS = is_complex<VALUE> ? 2 : 1, IN_OCTET = 8 / REALS;
// A line that is too long to be held in registers is scaled by its first values, with this many bits to spare.
constexpr int HEADROOM = 2;

// As short_sums.py reads it. The line's values are their parts times root^2. `least` and `norm` are scaled.
struct Line { f32 root, least, norm; u32 flags; };
enum { IS_WIDE = 1, HAS_TINY = 2, IS_WHOLE = 4, SELECTS = 8, NOT_FINITE = 16 };  // from HAS_TINY on, they need certifying

// What some values of one line are like. Magnitudes are compared by their bits, so subnormals count.
struct Survey {
    static constexpr u32 PAST_FP16 = 0x1FFF, HAS_FRACTION = 0x2000;
    u32 largest, below_least, marks;
    f32 norm;  // the sum of the magnitudes

    static DEVICE Survey empty() { return {0, ~0u, 0, 0}; }

    DEVICE void take(const f32 (&values)[8]) {
        u32 all_bits = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const u32 size = __float_as_uint(values[i]) & 0x7FFFFFFFu;
            largest = max(largest, size), below_least = min(below_least, size - 1), all_bits |= size;
            norm = add(norm, __uint_as_float(size));
        }
        marks |= all_bits & PAST_FP16;
        if (marks & HAS_FRACTION) return;
#pragma unroll
        for (int i = 0; i < 8; ++i) marks |= values[i] != rintf(values[i]) ? HAS_FRACTION : 0;
    }

    DEVICE void merge(const Survey& other) {
        largest = max(largest, other.largest), below_least = min(below_least, other.below_least);
        marks |= other.marks, norm = add(norm, other.norm);
    }

    // Half of the power of two that the line is divided by. Two such roots can be multiplied without overflow.
    DEVICE int root_exponent(int headroom) const { return exponent_above(__uint_as_float(largest)) + headroom - TOP + 1 >> 1; }

    DEVICE Line line(int exponent) const {
        f32 root;
        set_power_of_two(root, exponent);
        if (!largest) return {root, __uint_as_float(0x7F800000u), 0, 0};
        const f32 least = scaled(__uint_as_float(below_least + 1), -2 * exponent);
        const bool is_whole = !(marks & HAS_FRACTION) && largest >= 0x3F800000u, has_tiny = least < 0x1p-14f;
        const u32 flags = IS_WHOLE * is_whole | IS_WIDE * (has_tiny || marks & PAST_FP16) |
                          SELECTS * (is_whole && norm <= 2) | NOT_FINITE * !is_finite(norm);
        return {root, least, scaled(norm, -2 * exponent), flags | HAS_TINY * has_tiny};
    }
};

// Each thread gets the surveys of its whole team. A team's threads are SIDE apart, and span `width` threads.
template <int LINES, int SIDE> DEVICE void merge_team(const Survey (&own)[LINES], Survey (&all)[LINES], u32 width) {
#pragma unroll
    for (int i = 0; i < LINES; ++i) all[i] = own[i];
    for (u32 apart = SIDE; apart < min(width, 32u); apart *= 2) {
#pragma unroll
        for (int i = 0; i < LINES; ++i)
            all[i].merge({__shfl_xor_sync(~0u, all[i].largest, apart), __shfl_xor_sync(~0u, all[i].below_least, apart),
                          __shfl_xor_sync(~0u, all[i].marks, apart), __shfl_xor_sync(~0u, all[i].norm, apart)});
    }
    if (width <= 32) return;
    __shared__ Survey of_warps[THREADS / 32][SIDE][LINES];
#pragma unroll
    for (int i = 0; i < LINES; ++i) {
        if (threadIdx.x % 32 < SIDE) of_warps[threadIdx.x / 32][threadIdx.x % SIDE][i] = all[i];
        all[i] = Survey::empty();
    }
    __syncthreads();
    const u32 first = (threadIdx.x & -width) / 32;
    for (u32 warp = first; warp < first + width / 32; ++warp) {
#pragma unroll
        for (int i = 0; i < LINES; ++i) all[i].merge(of_warps[warp][threadIdx.x % SIDE][i]);
    }
    __syncthreads();
}

// Eight values of a line, at their place in its first part.
DEVICE void store_parts(char* to, const f32 (&values)[8], f32 inverse_root) {
    f32 first[8], second[8], third[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        if (FORM == HALVES) {
            first[i] = multiply(multiply(values[i], inverse_root), inverse_root);
            second[i] = multiply(add(first[i], -cast<f32>(cast<f16>(first[i]))), 0x1p11f);
        } else {
            // The parts are cut off and not rounded, so none overflows, and whole numbers' sums never overshoot.
            auto cut = [](f32 value) { return __uint_as_float(__float_as_uint(value) & 0xFFFF0000u); };
            auto remainder = [&](f32 value) { return multiply_add(cut(value), -1.0f, value); };
            const f32 rest = is_finite(values[i]) ? remainder(values[i]) : 0;
            second[i] = cut(rest), third[i] = remainder(rest);
            first[i] = is_finite(values[i]) ? cut(values[i]) : values[i];
            // A value that became zero would make NaN of an infinity.
            if (is_zero(first[i]) && !is_zero(values[i])) first[i] = __uint_as_float(__float_as_uint(first[i]) | 0x10000u);
        }
    }
    if (FORM == HALVES) store_vector<f16>(to, first), store_vector<f16>(to + 2 * STEP, second);
    else store_vector<bf16>(to, first), store_vector<bf16>(to + 2 * STEP, second), store_vector<bf16>(to + 4 * STEP, third);
}

// One thread's share of an operand. In each round it holds four octets: of one line, or one each of four lines.
// Its team has the other octets of those lines.
template <int VIEW, class T, bool ALONG_K, bool VECTORS> struct Share {
    static constexpr int LINES = ALONG_K && FORM != WHOLE ? 1 : 4, SIDE = LINES, TWINS = VIEW == B ? REALS : 1;
    const Args& args;
    Args::Place place;
    u32 team_bits, lane, lines, matrix, top, length;  // `length` counts the real values of a line, with its padding
    int present;                                      // the source's values in this slice
    f32 octets[4][8];

    DEVICE Share(const Args& args, u32 block) : args(args) {
        const Settings& settings = args.settings;
        team_bits = VIEW == A ? settings.a_team_bits : settings.b_team_bits;
        lines = VIEW == A ? settings.a_lines : settings.b_lines;
        lane = threadIdx.x / SIDE & (1 << team_bits) - 1, length = REALS * settings.slice_length;
        const u32 unit = block * (THREADS / SIDE >> team_bits) + (threadIdx.x / SIDE >> team_bits);
        const u32 units = (lines - 1) / (LINES * SIDE) + 1;
        u32 rest = matrix = unit / units;
        top = (unit % units * SIDE + threadIdx.x % SIDE) * LINES;
        // The last batch axis counts the slices. What broadcasting repeats is stored once.
#pragma unroll
        for (int axis = RANK - 1; axis >= 0; --axis) {
            const u32 size = axis == RANK - 1 || args.strides[VIEW][axis] ? args.shape[axis] : 1;
            place.index[axis] = rest % size, rest /= size;
        }
        if (rest) top = lines;  // past the last matrix
        place.index[RANK] = top;
        present = min(settings.slice_length, settings.k - place.index[RANK - 1] * settings.slice_length);
    }

    DEVICE u32 rounds() const { return (length - 1) / (8 * 4 / LINES << team_bits) + 1; }
    DEVICE u32 column(u32 round, int octet) const { return 8 * (((LINES > 1 ? round : 4 * round + octet) << team_bits) + lane); }

    template <int N> DEVICE void read(i64 offset, i64 step, int count, T (&values)[N]) const {
        auto address = args.template source<VIEW>(place) + offset;
        if (VECTORS && count >= N) return load_vector(located<T>(address), values);
        if (VECTORS) step = sizeof(T);
#pragma unroll
        for (int i = 0; i < N; ++i, address += step) values[i] = i < count ? *reinterpret_cast<const T*>(located<T>(address)) : T{};
    }

    DEVICE void load(u32 round) {
        const i64 line_step = args.row_step(VIEW), k_step = args.column_step(VIEW);
        T raw[ALONG_K ? 4 : IN_OCTET][ALONG_K ? IN_OCTET : 4];
#pragma unroll
        for (int i = 0; i < (ALONG_K ? 4 : IN_OCTET); ++i) {
            const int k = column(round, i) / REALS + (ALONG_K ? 0 : i), line = ALONG_K ? i % LINES : 0;
            const int count = top + line >= lines || k >= present ? 0 : ALONG_K ? present - k : lines - top;
            read(line * line_step + k * k_step, ALONG_K ? k_step : line_step, count, raw[i]);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            VALUE values[IN_OCTET];
#pragma unroll
            for (int j = 0; j < IN_OCTET; ++j) values[j] = cast<VALUE>(raw[ALONG_K ? i : j][ALONG_K ? j : i]);
            memcpy(octets[i], values, sizeof(values));
        }
    }

    // A real value of the line that stands for an octet's, or of its second one.
    DEVICE f32 value(int octet, int twin, int i) const {
        if (TWINS == 1) return octets[octet][i];
        return twin ? octets[octet][i ^ 1] : multiply(i % 2 ? -1.0f : 1.0f, octets[octet][i]);
    }

    DEVICE void store(u32 round, const int (&exponents)[LINES]) const {
        char* parts = args.start[A_PARTS + VIEW];
        if (FORM == WHOLE) {
            if (top >= lines || column(round, 0) >= length) return;
            const i64 pitch = (lines + 3) / 4 * 4 * TWINS;
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                f32 across[4 * TWINS];
#pragma unroll
                for (int j = 0; j < 4 * TWINS; ++j) across[j] = value(j / TWINS, j % TWINS, i);
                store_vector<f32>(parts + ((i64(matrix) * length + column(round, 0) + i) * pitch + top * TWINS) * sizeof(f32), across);
            }
            return;
        }
        constexpr int PARTS = FORM == HALVES ? 2 : 3;
#pragma unroll
        for (int i = 0; i < 4 * TWINS; ++i) {
            const int octet = i / TWINS;
            const u32 k = column(round, octet), line = top + octet % LINES;
            if (line >= lines || k >= length) continue;
            f32 values[8], inverse_root;
            set_power_of_two(inverse_root, -exponents[octet % LINES]);
#pragma unroll
            for (int j = 0; j < 8; ++j) values[j] = value(octet, i % TWINS, j);
            const i64 start = ((i64(matrix) * lines + line) * TWINS + i % TWINS) * length + k / STEP * STEP;
            store_parts(parts + 2 * (start * PARTS + k % STEP), values, inverse_root);
        }
    }

    DEVICE void store_all(const int (&exponents)[LINES]) {
        for (u32 round = 0; round < rounds(); ++round) load(round), store(round, exponents);
    }

    DEVICE void run() {
        int exponents[LINES] = {};
        if (FORM != HALVES) return store_all(exponents);
        Survey own[LINES], all[LINES];
#pragma unroll
        for (int i = 0; i < LINES; ++i) own[i] = Survey::empty();
        const bool is_long = rounds() > 1;
        for (u32 round = 0; round < rounds(); ++round) {
            load(round);
#pragma unroll
            for (int i = 0; i < 4; ++i) own[i % LINES].take(octets[i]);
            if (round == 0) {
                merge_team<LINES, SIDE>(own, all, SIDE << team_bits);
#pragma unroll
                for (int i = 0; i < LINES; ++i) exponents[i] = all[i].root_exponent(HEADROOM * is_long), own[i] = is_long ? own[i] : all[i];
            }
            store(round, exponents);
        }
        if (is_long) merge_team<LINES, SIDE>(own, all, SIDE << team_bits);
        bool overflowed = false;
#pragma unroll
        for (int i = 0; i < LINES; ++i) {
            const Survey survey = is_long ? all[i] : own[i];
            overflowed |= survey.root_exponent(0) > exponents[i];
            exponents[i] = max(exponents[i], survey.root_exponent(0));
            if (lane || top + i >= lines) continue;
            Line* to = reinterpret_cast<Line*>(args.start[A_LINES + VIEW]) + (i64(matrix) * lines + top + i) * TWINS;
            to[0] = to[TWINS - 1] = survey.line(exponents[i]);
        }
        if (overflowed) store_all(exponents);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2) split_lines(const Args args) {
    int* doubted = reinterpret_cast<int*>(args.start[DOUBTED]);
    if (FORM == HALVES && blockIdx.x == 0 && threadIdx.x == 0) *doubted = 0;
    if (FORM != HALVES && !*doubted) return;
    // A block that goes down columns takes the longest, so those start first.
    constexpr bool B_IS_FIRST = A_ALONG_K || !B_ALONG_K;
    const u32 of_first = B_IS_FIRST ? args.settings.b_blocks : args.settings.a_blocks;
    for (u32 block = blockIdx.x; block < args.settings.a_blocks + args.settings.b_blocks; block += gridDim.x) {
        const u32 own = block < of_first ? block : block - of_first;
        if (block < of_first == B_IS_FIRST) Share<B, B_TYPE, B_ALONG_K, B_VECTORS>(args, own).run();
        else Share<A, A_TYPE, A_ALONG_K, A_VECTORS>(args, own).run();
        if (FORM == HALVES) break;  // its grid covers all
    }
}
