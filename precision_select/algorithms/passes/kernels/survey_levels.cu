// Find both operands' levels (see balance.cuh). Each has K along its rows, and blockIdx.y picks one.
// Where the conversion has not found a full level already, a thread walks down one band of that column, and stops at
// the first value that keeps all its bits. The batch's row dimension counts the bands of the operand that has more.
#define BALANCE IGNORES
#include "balance.cuh"

enum { A, B, A_EXPONENTS, B_EXPONENTS, A_LEVELS, B_LEVELS, MISSING };
struct Settings { i64 a_lines, b_lines, a_bands, b_bands, team_bits, tiles; };
typedef Arguments<7, Settings> Args;

template <int SIDE, class T, class Value>
DEVICE void walk(const Args& args, const Args::Place& matrix, i64 k, u32 first, u32 last, int* level_at) {
    const auto values = args.source<A + SIDE>(matrix) + k * args.column_step(A + SIDE);
    const int* exponents = reinterpret_cast<const int*>(args.at(A_EXPONENTS + SIDE, matrix));
    int best = 0;
    for (u32 start = first; start <= last && best < FULL_LEVEL; start += 8) {
        // FP8's range is short. A line whose large values happen to be small must not vouch for a column by itself.
        int largest = exponents[start];
#pragma unroll
        for (int i = 1; i < (FURTHER_SHIFT ? 8 : 0); ++i) largest = max(largest, exponents[min(start + i, last)]);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const u32 line = min(start + i, last);
            const char* address = located<T>(values + line * args.row_step(A + SIDE));
            const Value value = cast<Value>(*reinterpret_cast<const T*>(address));
            const int missing = max(FULL_EXPONENT + (FURTHER_SHIFT ? largest : exponents[line]) - exponent_above(value), 0);
            best = max(best, is_zero(value) ? 0 : is_finite(value) ? FULL_LEVEL - missing : NOT_FINITE);
        }
    }
    if (best == 0) return;
    // The changes add up to what the final level misses, in whatever order the bands come.
    const int before = atomicMax(level_at, best);
    const i64 change = before >= best || best == NOT_FINITE ? 0 : (before > NOT_FINITE ? before : FULL_LEVEL) - best;
    if (change) atomicAdd(reinterpret_cast<u64*>(args.start[MISSING]) + SIDE, u64(change));
}

template <int SIDE, class T, class Value> DEVICE void survey(const Args& args, u32 lines, u32 bands) {
    const Team team(blockIdx.x, args.settings.team_bits, args.settings.tiles);
    Args::Place matrix = args.place(team.row);
    const u32 band = matrix.row();
    if (!matrix.exists || band >= bands) return;
    matrix.index[RANK] = 0;
    int* levels = reinterpret_cast<int*>(args.at(A_LEVELS + SIDE, matrix));
    const i64 first_k = i64(team.tile) * PER_THREAD * team.size + team.lane;
    u32 open = 0;
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i)
        open |= u32(levels[min(first_k + i * team.size, args.columns() - 1)] < FULL_LEVEL) << i;
#pragma unroll 1
    for (i64 k = first_k; open && k < args.columns(); k += team.size, open >>= 1)
        if (open & 1) walk<SIDE, T, Value>(args, matrix, k, band * BAND, min((band + 1) * BAND, lines) - 1, levels + k);
}

extern "C" __global__ void __launch_bounds__(256) survey_levels(const Args args) {
    if (blockIdx.y == 0) survey<0, A_TYPE, A_VALUE>(args, args.settings.a_lines, args.settings.a_bands);
    else survey<1, B_TYPE, B_VALUE>(args, args.settings.b_lines, args.settings.b_bands);
}
