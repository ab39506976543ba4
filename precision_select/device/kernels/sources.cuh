// Reading eight neighbouring values of a row, dense or quantized. Those past `columns` are zero.
// `fetch` only starts the loads, so that a thread can have several under way before it unpacks any.
//
// A thread reads in bundles: OCTETS octets, APART values apart, that come from the same bytes, which are then
// loaded once. An octet's column is the `start` of its bundle plus a constant, `beyond`.
#include "arguments.cuh"
#include "codebook_formats.cuh"
#include "dense.cuh"

template <class Format> struct Blocks {
    typedef Octet Raw;
    typedef Format Block;
    static constexpr u32 OCTETS = Format::OCTETS, APART = Format::APART;
    static constexpr bool SPANS_FP32 = false;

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

    static DEVICE Raw fetch_staged(Staged row, At column) {
        constexpr int values = Format::VALUES, bytes = Format::BYTES;
        return Format::decode(row + column / values * bytes, column % values);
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

    // The same values in fewer instructions, but that an infinite scale may give NaN and a zero may change its sign.
    static DEVICE void unpack_quickly(const Raw& raw, f32 (&values)[8]) {
        if constexpr (Format::OFFSET) {
            // These formats count from zero, and a byte read as a half is the byte times 2^-24.
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const u32 word = i < 4 ? raw.codes.low : raw.codes.high;
                const u32 pair = i % 2 ? __byte_perm(word, 0, 0x4341) : word & 0x00FF00FFu;
                const f32 level = half_to_float(u16(pair >> 16 * (i / 2 % 2)));
                values[i] = multiply_add(multiply(raw.scale, 0x1p24f), level, raw.offset);
            }
        } else if constexpr (Format::HAS_SHORT_SCALE) {
            // Each byte becomes the float BASE + byte, and the multiplication's addend takes BASE away, exactly.
            constexpr bool SEVEN_BITS = Format::ZERO < 128;
            constexpr f32 BASE = SEVEN_BITS ? 0x1p7f : 0x1p15f;
            const f32 addend = multiply(raw.scale, -(BASE + Format::ZERO));
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const u32 selector = SEVEN_BITS ? 0x7044 + i % 4 * 256 : 0x7404 + i % 4 * 16;
                const u32 bits = __byte_perm(i < 4 ? raw.codes.low : raw.codes.high, __float_as_uint(BASE), selector);
                values[i] = multiply_add(raw.scale, __uint_as_float(bits), addend);
            }
        } else unpack(raw, values);
    }

    template <class Value> static DEVICE Value element(const char* row, i64 column, i64) {
        Value values[8], found = {};
        unpack(fetch_present(row, column & ~7ll, 0), values);
#pragma unroll
        for (int i = 0; i < 8; ++i) found = i == column % 8 ? values[i] : found;
        return found;
    }
};

// A quantized weight that is kept as FP32. To the fused kernels it looks like blocks of eight.
template <int ALIGNMENT, bool IS_GUARDED> struct Expanded {
    typedef Layout<8, 32, 0, 2, false, 1, 8> Block;
    struct Raw { f32 levels[8], scale, offset; };
    static constexpr u32 OCTETS = 1, APART = 8;

    static DEVICE constexpr size_t bytes_of(size_t values) { return values * sizeof(f32); }

    static DEVICE Raw fetch_staged(Staged row, At column) {
        Raw raw = {};
        int exponent = -125;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const Staged place = row + column * int(sizeof(f32));
            const uint4 four = ALIGNMENT == 16 ? load<uint4>(place + i / 4 * 16) : uint4{};
            const u32 words[] = {four.x, four.y, four.z, four.w};
            raw.levels[i] = __uint_as_float(ALIGNMENT == 16 ? words[i % 4] : load<u32>(place + 4 * i));
            exponent = max(exponent, exponent_above(raw.levels[i]));
        }
        // Only FP16's guard needs a scale.
        exponent = IS_GUARDED ? min(exponent - 1, 126) : 0;
        f32 inverse;
        set_power_of_two(raw.scale, exponent), set_power_of_two(inverse, -exponent);
#pragma unroll
        for (int i = 0; i < 8; ++i) raw.levels[i] = multiply(raw.levels[i], inverse);
        return raw;
    }

    static DEVICE void unpack_quickly(const Raw& raw, f32 (&values)[8]) {
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = multiply(raw.levels[i], raw.scale);
    }
};

// The first column of a row's nth bundle.
template <class Index> DEVICE Index bundle_start(Index bundle) {
    constexpr u32 side_by_side = SOURCE::APART / 8;
    return bundle / side_by_side * (SOURCE::OCTETS * SOURCE::APART) + bundle % side_by_side * 8;
}
