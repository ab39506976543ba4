// Reading eight neighbouring values of a row, dense or quantized. Those past `columns` are zero.
// `fetch` only starts the loads, so that a thread can have several under way before it unpacks any.
#include "formats.cuh"

// VECTORS: the values are adjacent and every row starts on a 16-byte boundary.
template <class T, bool VECTORS> struct Dense {
    struct Raw { T values[8]; };

    static DEVICE Raw fetch(const char* row, i64 column, i64 columns, i64 step) {
        Raw raw;
        if (VECTORS && column + 8 <= columns) load_vector(row + column * sizeof(T), raw.values);
        else {
            const int present = int(max(0ll, min(columns - column, 8ll)));
            const char* first = row + column * step;
#pragma unroll
            for (int i = 0; i < 8; ++i)
                raw.values[i] = i < present ? *reinterpret_cast<const T*>(first + i * step) : T{};
        }
        return raw;
    }

    template <class Value> static DEVICE void unpack(const Raw& raw, Value (&values)[8]) {
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = cast<Value>(raw.values[i]);
    }

    // The same for a caller that knows the eight values exist: number `octet` of those after `row`.
    static constexpr u32 BYTES_OF_256 = 256 * sizeof(T);
    static DEVICE Raw fetch_present(const char* row, u32 octet) {
        Raw raw;
        load_vector(row + octet * sizeof(raw), raw.values);
        return raw;
    }
};

template <class Format> struct Blocks {
    typedef Octet Raw;

    static constexpr u32 BYTES_OF_256 = 256 / Format::VALUES * Format::BYTES;
    static DEVICE Raw fetch_present(const char* row, u32 octet) {
        constexpr u32 in_block = Format::VALUES / 8;
        return Format::decode(reinterpret_cast<const u8*>(row) + octet / in_block * Format::BYTES, octet % in_block * 8);
    }

    static DEVICE Raw fetch(const char* row, i64 column, i64 columns, i64) {
        const bool present = column < columns;
        const Octet octet = fetch_present(row, present ? u32(column >> 3) : 0);
        return {octet.codes, present ? octet.scale : 0.0f, present ? octet.offset : 0.0f};
    }

    template <class Value> static DEVICE void unpack(const Raw& raw, Value (&values)[8]) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            // A byte under the exponent of 2^23 is 2^23 plus the byte, which is faster than a conversion.
            const u32 bits = __byte_perm(i < 4 ? raw.codes.low : raw.codes.high, 0x4B000000u, 0x7440 + i % 4);
            const f32 level = __uint_as_float(bits) - f32(0x800000 + Format::ZERO);
            values[i] = cast<Value>(Format::OFFSET ? multiply_add(raw.scale, level, raw.offset) : multiply(raw.scale, level));
        }
    }
};
