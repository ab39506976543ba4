// Store an operand as `split_tf32` has cuBLAS read it: with K along the rows, where its TF32 kernels are fastest.
// HIGH gets each value's TF32 part. LEFT and RIGHT get two BF16 values in its place, in the order for that operand, so
// one product of them has both cross terms. A thread takes four values along K, of one line or of four.
//
// A complex value is two real ones. On the right its line becomes two, as `Embedding` in conversions.py has it.
#include "centring.cuh"

enum { FROM, HIGH, LEFT, RIGHT, FACTORS, DIRECTION };
struct Settings { i64 lines, k, team_bits, tiles; };
typedef Arguments<6, Settings> Args;

constexpr int PARTS = is_complex<VALUE> ? 2 : 1, TWINS = PARTS > 1 && HAS_RIGHT ? 2 : 1;
constexpr int LINES = ALONG_K ? 1 : 4, GROUPS = ALONG_K ? 4 / PARTS : 1;

struct Split {
    f32 high, finite, remainder;

    // The cross terms get finite values only, or they would turn an infinity into NaN.
    DEVICE explicit Split(f32 value) {
        constexpr u32 LEAST_NORMAL = 0x00800000u, LARGEST_TF32 = 0x7F7FE000u, LARGEST_BF16 = 0x7F7F0000u;
        const u32 size = __float_as_uint(value) & 0x7FFFFFFFu;
        // A value that became zero would do the same.
        const u32 rounded = size ? max(min(size + 0x1000 & 0xFFFFE000u, LARGEST_TF32), LEAST_NORMAL) : 0;
        high = is_finite(value) ? copysignf(__uint_as_float(rounded), value) : value;
        finite = is_finite(value) ? copysignf(__uint_as_float(min(rounded, LARGEST_BF16)), value) : 0;
        remainder = is_finite(value) ? add(value, -high) : 0;
        // FP32's largest values must not be rounded up to infinity.
        if (size > LARGEST_TF32) remainder = __uint_as_float(__float_as_uint(remainder) & 0xFFFF0000u);
    }
};

DEVICE void store_four(const Args& args, const Args::Place& matrix, i64 row, i64 column, const f32 (&values)[4]) {
    f32 high[4], left[8], right[8];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const Split parts(values[i]);
        high[i] = parts.high;
        left[2 * i] = right[2 * i + 1] = parts.remainder, left[2 * i + 1] = right[2 * i] = parts.finite;
    }
    auto to = [&](int view) { return args.at(view, matrix) + row * args.row_step(view) + column * sizeof(f32); };
    store_vector<f32>(to(HIGH), high);
    if (HAS_LEFT) store_vector<bf16>(to(LEFT), left);
    if (HAS_RIGHT) store_vector<bf16>(to(RIGHT), right);
}

DEVICE void store(const Args& args, const Args::Place& matrix, i64 line, i64 k, const f32 (&values)[4]) {
    store_four(args, matrix, line, k, values);
}

DEVICE void store(const Args& args, const Args::Place& matrix, i64 line, i64 k, const c64 (&values)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
        const c64 x = values[i], y = values[i + 1];
        const f32 sign = TWINS > 1 ? -1 : 1;
        store_four(args, matrix, TWINS * line, 2 * (k + i), {x.re, multiply(sign, x.im), y.re, multiply(sign, y.im)});
        if (TWINS > 1) store_four(args, matrix, 2 * line + 1, 2 * (k + i), {x.im, x.re, y.im, y.re});
    }
}

// Four neighbours in memory, of which `present` exist.
template <class Address> DEVICE void read_four(Address first, i64 step, i64 present, VALUE (&values)[4]) {
    TYPE raw[4];
    if (VECTORS && present >= 4) load_vector(located<TYPE>(first), raw);
    else {
#pragma unroll
        for (int i = 0; i < 4; ++i) raw[i] = i < present ? *reinterpret_cast<const TYPE*>(located<TYPE>(first + i * step)) : TYPE{};
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = cast<VALUE>(raw[i]);
}

extern "C" __global__ void __launch_bounds__(256) split_values(const Args args) {
    const Settings& settings = args.settings;
    // Backwards, to start with what measuring the lines left in the cache.
    const Team team(gridDim.x - 1 - blockIdx.x, settings.team_bits, settings.tiles);
    Args::Place matrix = args.place(team.row);
    const i64 top = matrix.row() * LINES;
    if (!matrix.exists) return;
    matrix.index[RANK] = 0;
    auto k_of = [&](int group) { return 4 * ((i64(team.tile) * GROUPS + group) * team.size + team.lane); };
    const auto from = args.source<FROM>(matrix) + top * args.row_step(FROM);

    VALUE read[GROUPS * LINES][4];
#pragma unroll
    for (int i = 0; i < GROUPS * LINES; ++i) {
        const i64 k = ALONG_K ? k_of(i) : k_of(0) + i;
        const i64 present = top >= settings.lines || k >= settings.k ? 0 : ALONG_K ? settings.k - k : settings.lines - top;
        read_four(from + k * args.column_step(FROM), ALONG_K ? args.column_step(FROM) : args.row_step(FROM), present, read[i]);
    }
#pragma unroll
    for (int i = 0; i < GROUPS * LINES; ++i) {
        const i64 line = top + i % LINES, k = k_of(i / LINES);
        if (k >= args.columns()) break;
        VALUE values[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) values[j] = ALONG_K ? read[i][j] : read[j % LINES][i];
#if CENTRED
        if (const f32 factor = reinterpret_cast<const f32*>(args.at(FACTORS, matrix))[line]; !is_zero(factor)) {
            f32 direction[4];
            load_vector(args.at(DIRECTION, matrix) + k * sizeof(f32), direction);
#pragma unroll
            for (int j = 0; j < 4; ++j) values[j] = multiply_add(-factor, direction[j], values[j]);
        }
#endif
        store(args, matrix, line, k, values);
    }
}
