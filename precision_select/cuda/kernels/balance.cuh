// Balancing along K: column k of `a` is multiplied by 2^e and row k of `b` by 2^-e, which leaves the product as it is.
//
// Each operand has a level for each k: how near the best of its values there comes to keeping all its bits once
// its line is scaled. e evens the two levels out. A flag says whether any level is low; mostly none is.
#include "arguments.cuh"

// A level is this less the bits that are missing, or 0 where all values are zero.
constexpr int FULL_LEVEL = 4096;
// While a line is measured, its first scale is undone but for this. Nothing then overflows, and little underflows.
constexpr int HEADROOM = 100;

template <class Args> DEVICE bool is_flagged(const Args& args, int view) {
    return *reinterpret_cast<const int*>(args.start[view]) != 0;
}

struct Shifts {
    const int *own, *other;

    template <class Args> DEVICE Shifts(const Args& args, int own_view, const typename Args::Place& matrix)
        : own(reinterpret_cast<const int*>(args.at(own_view, matrix))),
          other(reinterpret_cast<const int*>(args.at(own_view + 1, matrix))) {}

    // The division rounds towards zero, so the two operands' shifts cancel.
    DEVICE int at(i64 k) const { return (other[k] - own[k]) / 2; }
};
