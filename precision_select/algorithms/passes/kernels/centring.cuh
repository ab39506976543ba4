// Centring: each line of an operand is a rest plus a factor times one direction along K. Only the rests are rounded.
//
// With a = rest + r u' and b = rest + v s', the product is that of the rests, plus r (u' b), plus (a v - r u'v) s'.
// So each line has two `Terms`, its factor and such a dot product, and each result gets two products of them added.
#include "arguments.cuh"

struct alignas(8) Terms { f32 factor, dot; };

template <class Value> DEVICE Value with_terms(Value sum, Terms row, Terms column) {
    const Value second = multiply_add(cast<Value>(row.dot), cast<Value>(column.factor), sum);
    return multiply_add(cast<Value>(row.factor), cast<Value>(column.dot), second);
}

// One for each operand of a matrix.
struct Heading {
    f32 size;  // a typical line's factor, or 0 if the sample had no direction in common
    int has_huge_values;
};

// The sample has so many lines, and a sketch of each has so many sums.
constexpr int SAMPLED = 64;

DEVICE u32 hashed(u32 bits) {
    bits = (bits ^ bits >> 16) * 0x85EBCA6Bu;
    bits = (bits ^ bits >> 13) * 0xC2B2AE35u;
    return bits ^ bits >> 16;
}

// Four neighbours from each of 16 equal runs, which lie in one sector if K runs down the columns. Where in a run is
// random, as a fixed stride could miss a mean that only some lines have. It gives -1 where the run is too short.
DEVICE i64 sampled_line(u32 index, i64 lines) {
    const i64 fours = (lines + 3) / 4, run = index / 4, first = run * fours / 16, count = (run + 1) * fours / 16 - first;
    const i64 line = count ? 4 * (first + hashed(run + 1) % u32(count)) + index % 4 : lines;
    return line < lines ? line : -1;
}

// Take the outer product off eight neighbours of a row. Which factors are the direction depends on the orientation.
template <class Value> DEVICE void centre(Value (&values)[8], f32 of_row, const char* of_columns) {
    if constexpr (!is_complex<Value>) {
        if (is_zero(of_row)) return;
        f32 factors[8];
        load_vector(of_columns, factors);
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = multiply_add(cast<Value>(-of_row), cast<Value>(factors[i]), values[i]);
    }
}
