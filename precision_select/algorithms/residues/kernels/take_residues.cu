// Scale an operand's lines, round them to integers, and store those modulo each of the MODULI, a plane of bytes each.
// K runs along the rows of both views. A thread takes eight values of a line.
//
// A complex line has eight real parts and then eight imaginary ones. If it IS_RIGHT it becomes two lines, (re, -im) and
// (im, re), whose products with a left one are the result's two parts.
//
// For the certificate it stores one plane of MAGNITUDES instead: rounded down by `coarseness` bits, and at most 127.
#include "norms.cuh"
#include "sources.cuh"

enum { FROM, TO, LINES, SHIFTS };
struct Settings { i64 lines, source_columns, plane_step, team_bits, tiles, sign, coarseness; };
typedef Arguments<4, Settings> Args;

constexpr int PARTS = is_complex<VALUE> ? 2 : 1;

// The threshold for rounding up goes round with k, or repeated values would round alike and their errors add up.
// The result is offset by 2^63, so that its bytes have no sign.
DEVICE u64 integer_of(f64 value, int scale, u32 k) {
    const Parted parted(value);
    const int fraction_bits = max(63 - parted.exponent - scale, 1), kept = min(fraction_bits, 11);
    const u32 dither = k * 0x9E3779B9u >> 32 - kept;
    const u64 size = fraction_bits > 74 ? 0 : (parted.mantissa << 11 >> fraction_bits - kept) + dither >> kept;
    return (parted.is_negative ? 0 - size : size) ^ 1ull << 63;
}

template <u32 MODULUS> struct Modulo {
    static constexpr u32 power(int bits) { return bits ? 2 * power(bits - 1) % MODULUS : 1; }
    static constexpr u32 weights(int byte) {
        return power(8 * byte) | power(8 * byte + 8) << 8 | power(8 * byte + 16) << 16 | power(8 * byte + 24) << 24;
    }

    // Of the integer plus 128.
    static DEVICE u32 residue(u64 integer) {
        constexpr u32 low = weights(0), high = weights(4), start = 128 + MODULUS - power(63);
        if (MODULUS == 256) return u32(integer) + 128;
        const u32 sum = __dp4a(u32(integer), low, __dp4a(u32(integer >> 32), high, start));
        return sum - __umulhi(sum, u32((1ull << 32) / MODULUS + 1)) * MODULUS;
    }

    // As signed bytes, with the 128 taken off again.
    static DEVICE uint2 residues(const u64 (&integers)[8]) {
        u32 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
            pairs[i] = __byte_perm(residue(integers[2 * i]), residue(integers[2 * i + 1]), 0x40);
        return {__byte_perm(pairs[0], pairs[1], 0x5410) ^ 0x80808080u,
                __byte_perm(pairs[2], pairs[3], 0x5410) ^ 0x80808080u};
    }
};

template <u32 MODULUS, u32... OTHERS>
DEVICE void store_planes(const Args& args, char* to, const u64 (&integers)[3][8]) {
    const uint2 re = Modulo<MODULUS>::residues(integers[0]);
    if constexpr (PARTS == 1) *reinterpret_cast<uint2*>(to) = re;
    else {
        const uint2 im = Modulo<MODULUS>::residues(integers[1]);
        const uint2 second = IS_RIGHT ? Modulo<MODULUS>::residues(integers[2]) : im;
        *reinterpret_cast<uint4*>(to) = {re.x, re.y, second.x, second.y};
        if (IS_RIGHT) *reinterpret_cast<uint4*>(to + args.row_step(TO)) = {im.x, im.y, re.x, re.y};
    }
    if constexpr (sizeof...(OTHERS) > 0) store_planes<OTHERS...>(args, to + args.settings.plane_step, integers);
}

DEVICE void store_magnitudes(char* to, const u64 (&integers)[3][8], int coarseness) {
    auto size = [](u64 integer) { return max(integer, 0 - integer) - (1ull << 63); };
    u64 bytes = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) bytes |= min(max(size(integers[0][i]), size(integers[1][i])) >> coarseness, 127ull) << 8 * i;
    *reinterpret_cast<u64*>(to) = bytes;
}

extern "C" __global__ void __launch_bounds__(256) take_residues(const Args args) {
    const Settings& settings = args.settings;
    const u32 thread = threadIdx.x;
    // Backwards, to start with what the survey left in the cache.
    Team team(gridDim.x - 1 - blockIdx.x, settings.team_bits, settings.tiles);
    if (!ALONG_ROWS) {  // a warp takes 4 of the block's 16 lines, so that both its loads and its stores fill sectors
        team.row += i64(thread % 4 + thread / 32 % 4 * 4) - thread / 16;
        team.lane = thread / 4 % 8 + thread / 128 * 8;
    }
    Args::Place matrix = args.place(team.row);
    const i64 line = matrix.row(), column = 8 * (i64(team.tile) * team.size + team.lane);
    if (!matrix.exists || column >= args.columns()) return;
    matrix.index[RANK] = 0;
    const i64 read = min(line, settings.lines - 1), readable = line < settings.lines ? settings.source_columns : 0;
    VALUE values[8];
    const auto from = args.source<FROM>(matrix) + read * args.row_step(FROM);
    SOURCE::unpack(SOURCE::fetch(from, column, readable, args.column_step(FROM)), values);
    const int scale = reinterpret_cast<const Line*>(args.at(LINES, matrix))[read].scale;
    const Shifts shifts = {reinterpret_cast<const int*>(args.at(SHIFTS, matrix)), int(settings.sign)};
    const bool is_shifted = shifts.exist();

    u64 integers[3][8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const int exponent = scale + (is_shifted && column + i < readable ? shifts.at(column + i) : 0);
        integers[0][i] = integer_of(part_of<0>(values[i]), exponent, column + i);
        integers[1][i] = integer_of(part_of<1>(values[i]), exponent, column + i);
        integers[2][i] = 0 - integers[1][i];
    }
    if (MAGNITUDES) return store_magnitudes(args.at(TO, matrix) + line * args.row_step(TO) + column, integers, settings.coarseness);
    const i64 lines_each = IS_RIGHT ? PARTS : 1;
    store_planes<MODULI>(args, args.at(TO, matrix) + line * lines_each * args.row_step(TO) + column * PARTS, integers);
}
