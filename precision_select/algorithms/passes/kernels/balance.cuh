// Balancing along K: column k of `a` is multiplied by 2^e and row k of `b` by 2^-e, which leaves the product as it is.
//
// Each operand has a level for each k: how near the best of its values there comes to keeping all its bits once its
// line is scaled. The operand that misses more bits in all has its levels made up. The other then holds the sizes
// of the terms themselves, so what it loses is too small to count. Meeting halfway would fail for a diagonal factor.
#include "arguments.cuh"

// A level is this less the bits that are missing, or 0 where all values are zero. An infinity or a NaN must not
// spoil the other lines, so it counts only where all else is zero. That k is not shifted, as inf * 0 would be NaN.
constexpr int FULL_LEVEL = 4096, NOT_FINITE = 1;
// While a line is measured, its first scale is undone but for this. Nothing then overflows, and little underflows.
constexpr int HEADROOM = 100;

// BALANCE says what a conversion does about it.
enum { IGNORES, STARTS_LEVELS, REDOES };
constexpr bool BALANCED = BALANCE == REDOES;

// The first conversion gives the survey a start from scaled values that it has anyway: full, or not known yet.
template <class Real> DEVICE int starting_level(Real scaled) {
    return is_finite(scaled) && exponent_above(scaled) >= FULL_EXPONENT ? FULL_LEVEL : 0;
}

// A conversion's views A_LEVELS, B_LEVELS and MISSING come in a row. The setting `side` is 0 for `a` and 1 for `b`.
template <class Args> DEVICE int* levels_of(const Args& args, int first_view, const typename Args::Place& at, bool b) {
    return reinterpret_cast<int*>(b ? args.at(first_view + 1, at) : args.at(first_view, at));
}

template <class Real> DEVICE void start_levels(int* levels, const Real (&scaled)[8]) {
    int found[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) found[i] = starting_level(scaled[i]);
    store_vector<int>(reinterpret_cast<char*>(levels), found);
}

// The first conversion of `b` clears both totals.
template <class Args> DEVICE void start_missing(const Args& args, int missing_view) {
    u64* missing = reinterpret_cast<u64*>(args.start[missing_view]);
    if (BALANCE == STARTS_LEVELS && args.settings.side && blockIdx.x == 0 && threadIdx.x == 0)
        missing[0] = missing[1] = 0;
}

// The view MISSING holds each operand's total. On ordinary data both are zero.
template <class Args> DEVICE bool needs_balancing(const Args& args, int missing_view) {
    const u64* missing = reinterpret_cast<const u64*>(args.start[missing_view]);
    return missing[0] | missing[1];
}

struct Shifts {
    const int* levels = nullptr;
    int sign = 0;

    Shifts() = default;
    template <class Args> DEVICE Shifts(const Args& args, int first_view, const typename Args::Place& matrix) {
        const u64* missing = reinterpret_cast<const u64*>(args.start[first_view + 2]);
        const bool of_b = missing[1] > missing[0];
        levels = levels_of(args, first_view, matrix, of_b);
        sign = of_b == args.settings.side ? 1 : -1;
    }

    DEVICE int at(i64 k) const {
        const int level = levels[k];
        return level == NOT_FINITE || level == FULL_LEVEL ? 0 : sign * (FULL_LEVEL - level + FURTHER_SHIFT);
    }
};
