// Rebuild a product from its sums modulo COUNT numbers, by the Chinese remainder theorem, and undo the scales.
//
// Over the moduli's product P, the result is the sum of each INT32 sum times a fraction, less a whole number. So the
// fractions are added in fixed point, which wraps around by itself. Each has 64 bits in HIGH_BITS and 30 in LOW_BITS.
// P is (P_HIGH + P_LOW / 2^32) * 2^P_EXPONENT. A thread takes four real values. If it ADDS, it adds to OUT.
#include "norms.cuh"

enum { SUMS, OUT, A_LINES, B_LINES };
struct Settings { i64 plane_step, team_bits, tiles; };
typedef Arguments<4, Settings> Args;

constexpr int PARTS = is_complex<VALUE> ? 2 : 1, WIDTH = 4 / PARTS;

// In units of 2^P_EXPONENT, and near enough that a product of small integers comes out exact.
DEVICE i64 times_product(u64 high, i64 low) {
    const i64 fraction = high + (low >> 30);
    const u64 rest = (low & (1 << 30) - 1) << 2, top = P_HIGH;
    const i64 whole = __umul64hi(fraction, top) - (fraction < 0 ? top : 0);
    const i64 cross = ((fraction >> 32) * i64(P_LOW) >> 32) + i64(rest * (top >> 32) >> 32);
    return whole + (i64(u64(fraction) * top >> 32) + cross + (1ll << 31) >> 32);
}

extern "C" __global__ void __launch_bounds__(256) rebuild_sums(const Args args) {
    // Backwards, to start with what the GEMM left in the cache.
    const Team team(gridDim.x - 1 - blockIdx.x, args.settings.team_bits, args.settings.tiles);
    Args::Place place = args.place(team.row);
    const i64 column = WIDTH * (i64(team.tile) * team.size + team.lane), row = place.row();
    if (!place.exists || column >= args.columns()) return;
    const char* from = args.at(SUMS, place) + column * PARTS * sizeof(int);
    char* to = args.at(OUT, place) + column * args.column_step(OUT);
    int sums[COUNT][4];
#pragma unroll
    for (int plane = 0; plane < COUNT; ++plane) load_vector(from + plane * args.settings.plane_step, sums[plane]);
    place.index[RANK] = 0;
    const int row_scale = reinterpret_cast<const Line*>(args.at(A_LINES, place))[row].scale;
    const Line* columns = reinterpret_cast<const Line*>(args.at(B_LINES, place));

    constexpr u64 high_bits[] = {HIGH_BITS};
    constexpr int low_bits[] = {LOW_BITS};
    f64 parts[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        u64 high = 0;
        i64 low = 0;
#pragma unroll
        for (int plane = 0; plane < COUNT; ++plane)
            high += u64(i64(sums[plane][i])) * high_bits[plane], low += i64(sums[plane][i]) * low_bits[plane];
        const int column_scale = columns[min(column + i / PARTS, args.columns() - 1)].scale;
        parts[i] = scaled(f64(times_product(high, low)), P_EXPONENT - row_scale - column_scale);
    }
    if (VECTORS && !ADDS && column + WIDTH <= args.columns()) return store_vector<f64>(to, parts);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        f64* target = reinterpret_cast<f64*>(to + i / PARTS * args.column_step(OUT)) + i % PARTS;
        if (column + i / PARTS < args.columns()) *target = ADDS ? *target + parts[i] : parts[i];
    }
}
