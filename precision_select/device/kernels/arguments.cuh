// The one parameter that every kernel takes, as packed by enqueue.py.
// RANK is the number of batch dimensions.
#include "values.cuh"

// Bit n of FOLDED: view n is folded from up to FOLDED_AXES axes. See `Folding` in specs.py.
#ifndef FOLDED
#define FOLDED 0
#define FOLDED_AXES 1
#endif

struct Folding {
    i64 offset;                                                         // of the view
    struct { i64 size, multiplier, shift, stride; } axes[FOLDED_AXES];  // innermost first
};

// Stands for an address in the dense array that a folded view pretends to be.
struct FoldedAddress {
    const char* array;
    i64 offset;
    const Folding& folding;

    DEVICE FoldedAddress operator+(i64 bytes) const { return {array, offset + bytes, folding}; }
    DEVICE void operator+=(i64 bytes) { offset += bytes; }
};

template <class T> DEVICE const char* located(const char* address) { return address; }

template <class T> DEVICE const char* located(const FoldedAddress& address) {
    u32 index = u64(address.offset) / sizeof(T);
    const char* found = address.array;
#pragma unroll
    for (int i = 0; i < FOLDED_AXES; ++i) {
        const auto& axis = address.folding.axes[i];
        const u32 outer = i + 1 == FOLDED_AXES ? 0 : u64(index) * u32(axis.multiplier) >> axis.shift;
        found += (index - outer * u32(axis.size)) * axis.stride;
        index = outer;
    }
    return found;
}

template <int VIEWS, class Settings> struct Arguments {
    char* start[VIEWS];
    f64 alpha[2], beta[2];
    i64 shape[RANK + 2];           // batch..., rows, columns
    i64 strides[VIEWS][RANK + 2];  // in bytes
    Settings settings;             // i64 fields only
#if FOLDED
    Folding foldings[1 + (FOLDED > 1)];
#endif

    DEVICE i64 rows() const { return shape[RANK]; }
    DEVICE i64 columns() const { return shape[RANK + 1]; }
    DEVICE i64 row_step(int view) const { return strides[view][RANK]; }
    DEVICE i64 column_step(int view) const { return strides[view][RANK + 1]; }

    // One row of one matrix of the batch.
    struct Place {
        i64 index[RANK + 1];
        bool exists;
        DEVICE i64 row() const { return index[RANK]; }
    };

    // The place of a row, counted through all matrices. Past the end it is the last row of its kind.
    DEVICE Place place(i64 count) const {
        Place found;
#pragma unroll
        for (int axis = RANK; axis > 0; --axis) {
            found.index[axis] = count % shape[axis];
            count /= shape[axis];
        }
        found.exists = count < shape[0];
        found.index[0] = found.exists ? count : shape[0] - 1;
        return found;
    }

    DEVICE char* at(int view, const Place& place) const {
        char* address = start[view];
#pragma unroll
        for (int axis = 0; axis <= RANK; ++axis) address += place.index[axis] * strides[view][axis];
        return address;
    }

    // As `at`, for an operand. What is read there has to be `located` first.
    template <int VIEW> DEVICE auto source(const Place& place) const {
        const char* address = at(VIEW, place);
#if FOLDED
        if constexpr (FOLDED >> VIEW & 1) {
            const char* array = start[VIEW] - foldings[VIEW].offset;
            return FoldedAddress{array, address - array, foldings[VIEW]};
        } else
#endif
            return address;
    }
};

template <class Value> DEVICE Value scalar(const f64 (&parts)[2]) {
    if constexpr (is_complex<Value>) return cast<Value>(c128{parts[0], parts[1]});
    else return cast<Value>(parts[0]);
}

// Threads work on a row in teams of 2^team_bits, and a row is cut into `tiles`, a block each.
struct Team {
    i64 row;
    u32 tile, lane, size;

    DEVICE Team(u32 block, u32 team_bits, u32 tiles) {
        size = 1u << team_bits;
        lane = threadIdx.x & (size - 1);
        tile = block % tiles;
        row = i64(block / tiles) * (blockDim.x >> team_bits) + (threadIdx.x >> team_bits);
    }
};
