// Find both operands' levels (see balance.cuh). Each has K along its rows, and blockIdx.y picks one.
// A thread walks down one band of one column, and stops at the first value that keeps all its bits. On ordinary
// data that is the first. The batch's row dimension counts the bands of the operand that has more.
#include "balance.cuh"

enum { A, B, A_EXPONENTS, B_EXPONENTS, A_LEVELS, B_LEVELS, MISSING };
struct Settings { i64 a_lines, b_lines, a_bands, b_bands, team_bits, tiles; };
typedef Arguments<7, Settings> Args;

template <int SIDE, class T, class Value> DEVICE void survey(const Args& args, u32 lines, u32 bands) {
    const Team team(blockIdx.x, args.settings.team_bits, args.settings.tiles);
    Args::Place matrix = args.place(team.row);
    // Bands are equally long: a short last one would too often have only small values.
    const i64 k = i64(team.tile) * team.size + team.lane, band = matrix.row();
    const u32 first = band * (lines / bands) + min(u32(band), lines % bands);
    const u32 last = first + lines / bands - (band >= lines % bands);
    if (!matrix.exists || k >= args.columns() || band >= bands) return;
    matrix.index[RANK] = 0;
    const char* values = args.at(A + SIDE, matrix) + k * args.column_step(A + SIDE);
    const int* exponents = reinterpret_cast<const int*>(args.at(A_EXPONENTS + SIDE, matrix));

    auto level = [&](u32 line) {
        const Value value = cast<Value>(*reinterpret_cast<const T*>(values + line * args.row_step(A + SIDE)));
        const int missing = max(FULL_EXPONENT + exponents[line] - exponent_above(value), 0);
        return is_zero(value) ? 0 : is_finite(value) ? FULL_LEVEL - missing : FULL_LEVEL;
    };
    int best = level(first);
    for (u32 line = first + 1; line <= last && best < FULL_LEVEL; line += 8) {
#pragma unroll
        for (int i = 0; i < 8; ++i) best = max(best, level(min(line + i, last)));
    }
    if (best == 0) return;
    // The changes add up to what the final level misses, in whatever order the bands come.
    const int before = atomicMax(reinterpret_cast<int*>(args.at(A_LEVELS + SIDE, matrix)) + k, best);
    const i64 change = before >= best ? 0 : (before ? before : FULL_LEVEL) - best;
    if (change) atomicAdd(reinterpret_cast<u64*>(args.start[MISSING]) + SIDE, u64(change));
}

extern "C" __global__ void __launch_bounds__(256) survey_levels(const Args args) {
    if (blockIdx.y == 0) survey<0, A_TYPE, A_VALUE>(args, args.settings.a_lines, args.settings.a_bands);
    else survey<1, B_TYPE, B_VALUE>(args, args.settings.b_lines, args.settings.b_bands);
}
