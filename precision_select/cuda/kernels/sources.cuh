// Reading eight neighbouring values of a row, dense or quantized. Those past `columns` are zero.
// `fetch` only starts the loads, so that a thread can have several under way before it unpacks any.
//
// A thread reads in bundles: OCTETS octets, APART values apart, that come from the same bytes, which are then
// loaded once. An octet's column is the `start` of its bundle plus a constant, `beyond`.
#include "arguments.cuh"
#include "formats.cuh"

// VECTORS: the values are adjacent and every row starts on a 16-byte boundary.
template <class T, bool VECTORS> struct Dense {
    struct Raw { T values[8]; };
    static constexpr u32 OCTETS = 1, APART = 8;
    static constexpr bool LOOKS_UP = false;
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

template <class Format> struct Blocks {
    typedef Octet Raw;
    static constexpr u32 OCTETS = Format::OCTETS, APART = Format::APART;
    static constexpr bool LOOKS_UP = Format::LOOKS_UP, SPANS_FP32 = false;

    static DEVICE constexpr size_t bytes_of(size_t values) { return values / Format::VALUES * Format::BYTES; }

    static DEVICE Raw fetch_present(const char* row, size_t start, u32 beyond) {
        const u8* block = reinterpret_cast<const u8*>(row) + bytes_of(start);
        return Format::decode(block, {u32(start) % Format::VALUES, beyond});
    }

    static DEVICE Raw fetch(const char* row, i64 start, i64 columns, i64, u32 beyond = 0) {
        const bool present = start < columns;
        const Octet octet = fetch_present(row, present ? start : 0, beyond);
        return {octet.codes, present ? octet.scale : 0.0f, present ? octet.offset : 0.0f};
    }

    template <class Value> static DEVICE void unpack(const Raw& raw, Value (&values)[8]) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            // A byte under the exponent of 2^23 is 2^23 plus the byte, which is faster than a conversion.
            const u32 bits = __byte_perm(i < 4 ? raw.codes.low : raw.codes.high, 0x4B000000u, 0x7440 + i % 4);
            const f32 level = __uint_as_float(bits) - f32(0x800000 + Format::ZERO);
            const f32 value = Format::OFFSET ? multiply_add(raw.scale, level, raw.offset) : multiply(raw.scale, level);
            values[i] = cast<Value>(value);
        }
    }

    template <class Value> static DEVICE Value element(const char* row, i64 column, i64) {
        Value values[8], found = {};
        unpack(fetch_present(row, column & ~7ll, 0), values);
#pragma unroll
        for (int i = 0; i < 8; ++i) found = i == column % 8 ? values[i] : found;
        return found;
    }
};

// The first column of a row's nth bundle.
template <class Index> DEVICE Index bundle_start(Index bundle) {
    constexpr u32 side_by_side = SOURCE::APART / 8;
    return bundle / side_by_side * (SOURCE::OCTETS * SOURCE::APART) + bundle % side_by_side * 8;
}
