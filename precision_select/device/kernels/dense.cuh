// Reading eight neighbouring values of a row of an array. See sources.cuh.
#include "arguments.cuh"

// VECTORS: the values are adjacent and every row starts on a 16-byte boundary.
template <class T, bool VECTORS> struct Dense {
    struct Raw { T values[8]; };
    static constexpr u32 OCTETS = 1, APART = 8;
    static constexpr bool SPANS_FP32 = sizeof(T) > 2;  // it can hold the largest FP32 values

    static DEVICE constexpr size_t bytes_of(size_t values) { return values * sizeof(T); }

    // For a caller that knows that all eight exist.
    template <class Address> static DEVICE Raw fetch_present(Address row, size_t start, u32 beyond) {
        Raw raw;
        load_vector(located<T>(row + bytes_of(start) + bytes_of(beyond)), raw.values);
        return raw;
    }

    template <class Address> static DEVICE Raw fetch(Address row, i64 column, i64 columns, i64 step, u32 = 0) {
        if (VECTORS && column + 8 <= columns) return fetch_present(row, column, 0);
        const int present = int(max(0ll, min(columns - column, 8ll)));
        // A step that the compiler knows saves the registers of eight addresses.
        if (VECTORS) step = sizeof(T);
        auto address = row + column * step;
        Raw raw;
#pragma unroll
        for (int i = 0; i < 8; ++i, address += step)
            raw.values[i] = i < present ? *reinterpret_cast<const T*>(located<T>(address)) : T{};
        return raw;
    }

    template <class Value> static DEVICE void unpack(const Raw& raw, Value (&values)[8]) {
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = cast<Value>(raw.values[i]);
    }

    template <class Value, class Address> static DEVICE Value element(Address row, i64 column, i64 step) {
        return cast<Value>(*reinterpret_cast<const T*>(located<T>(row + column * step)));
    }
};
