// One decoder for each GGUF format. `decode` gives the eight values that start at index `at` of a block.
// Those that need a codebook are in codebook_formats.cuh.
#include "values.cuh"

// An index, as a thread's own part and a constant part that share no bit. Kept apart through arithmetic with
// powers of two, they let the compiler see which octets of a thread come from the same address.
struct At {
    u32 own, constant;

    DEVICE At operator/(int power) const { return {own / power, constant / power}; }
    DEVICE At operator%(int power) const { return {own % power, constant % power}; }
    DEVICE At operator*(int power) const { return {own * power, constant * power}; }
    DEVICE operator u32() const { return own + constant; }
};

DEVICE const u8* operator+(const u8* address, At at) { return address + at.own + at.constant; }

// A place in shared memory, in the same two parts.
struct Staged {
    u32 own, constant;

    DEVICE Staged operator+(int bytes) const { return {own, constant + bytes}; }
    DEVICE Staged operator+(At at) const { return {own + at.own, constant + at.constant}; }
};

template <class T> DEVICE T load(const u8* address) { return __ldg(reinterpret_cast<const T*>(address)); }
template <class T> DEVICE T load(Staged place) {
    return *reinterpret_cast<const T*>(dynamic_shared() + place.own + place.constant);
}

// Eight bytes, worked on side by side.
struct Bytes {
    u32 low, high;

    // The field of `width` bits that starts at bit `from` of each byte, moved to bit `to`.
    DEVICE Bytes field(u32 from, u32 width, u32 to = 0) const {
        const u32 mask = ((1u << width) - 1) * 0x01010101u;
        return {(low >> from & mask) << to, (high >> from & mask) << to};
    }
    DEVICE Bytes operator|(Bytes other) const { return {low | other.low, high | other.high}; }
};

// value = scale * (code - the format's ZERO) + offset
struct Octet {
    Bytes codes;
    f32 scale, offset;
};

template <int ALIGNMENT> DEVICE Bytes load_unaligned(const u8* address) {
    auto word = [](const u8* at) -> u32 {
        if (ALIGNMENT == 2) return __byte_perm(load<u16>(at), load<u16>(at + 2), 0x5410);
        return load<u8>(at) | load<u8>(at + 1) << 8 | load<u8>(at + 2) << 16 | load<u8>(at + 3) << 24;
    };
    return {word(address), word(address + 4)};
}

// Here it is safe to read the words around them.
template <int> DEVICE Bytes load_unaligned(Staged place) {
    const u32 start = place.own + place.constant % 4;
    const Staged words = {start & ~3u, place.constant & ~3u};
    const u32 first = load<u32>(words), second = load<u32>(words + 4), third = load<u32>(words + 8);
    return {__funnelshift_r(first, second, 8 * start), __funnelshift_r(second, third, 8 * start)};
}

template <int ALIGNMENT, class Address> DEVICE Bytes load_bytes(Address address) {
    if constexpr (ALIGNMENT >= 8) {
        const uint2 words = load<uint2>(address);
        return {words.x, words.y};
    } else if constexpr (ALIGNMENT == 4) return {load<u32>(address), load<u32>(address + 4)};
    else return load_unaligned<ALIGNMENT>(address);
}

template <class Address> DEVICE f32 load_half(Address address) { return half_to_float(load<u16>(address)); }

// Bit i of the mask becomes bit 4 of byte i.
DEVICE Bytes fifth_bits(u32 mask) {
    auto spread = [](u32 nibble) { return (nibble * 0x00204081u & 0x01010101u) << 4; };
    return {spread(mask & 15), spread(mask >> 4 & 15)};
}

// Replace each 4-bit code by its entry in a table of 16 bytes.
DEVICE Bytes look_up(Bytes codes, u32 t0, u32 t1, u32 t2, u32 t3) {
    auto four = [=](u32 word) {
        const u32 low_bits = word & 0x07070707u;
        const u32 selector = __byte_perm(low_bits | low_bits >> 4, 0, 0x4420);
        const u32 upper_half = (word >> 3 & 0x01010101u) * 0xFF;
        return (__byte_perm(t0, t1, selector) & ~upper_half) | (__byte_perm(t2, t3, selector) & upper_half);
    };
    return {four(codes.low), four(codes.high)};
}

// Four table entries, stored with 128 added.
DEVICE constexpr u32 entries(int a, int b, int c, int d) {
    return u32(a + 128) | u32(b + 128) << 8 | u32(c + 128) << 16 | u32(d + 128) << 24;
}

DEVICE Bytes nonlinear_levels(Bytes codes) {
    return look_up(codes, entries(-127, -104, -83, -65), entries(-49, -35, -22, -10), entries(1, 13, 25, 38),
                   entries(53, 69, 89, 113));
}

// E2M1 floats, doubled to make them integers; the scales are halved in return.
DEVICE Bytes doubled_fp4(Bytes codes) {
    return look_up(codes, entries(0, 1, 2, 3), entries(4, 6, 8, 12), entries(0, -1, -2, -3), entries(-4, -6, -8, -12));
}

// 2 * RUN codes in RUN bytes: first all the low nibbles, then all the high ones.
template <int ALIGNMENT, int RUN, class Address> DEVICE Bytes nibbles(Address codes, At at) {
    return load_bytes<ALIGNMENT>(codes + at / (2 * RUN) * RUN + at % RUN).field(at / RUN % 2 * 4, 4);
}

// 128 two-bit codes in each 32 bytes, a plane of 32 at a time.
template <int ALIGNMENT, class Address> DEVICE Bytes bit_pairs(Address codes, At at, u32 to = 0) {
    return load_bytes<ALIGNMENT>(codes + at / 128 * 32 + at % 32).field(at / 32 % 4 * 2, 2, to);
}

// The values and bytes of a block; the code that means zero; the power of two that no code is further from it;
// whether octets have an offset; and how many octets, how many values apart, come from the same bytes.
template <u32 V, u32 B, u32 Z, int BITS, bool HAS_OFFSET, u32 SHARING, u32 DISTANCE> struct Layout {
    static constexpr u32 VALUES = V, BYTES = B, ZERO = Z, OCTETS = SHARING, APART = DISTANCE;
    static constexpr int LEVEL_BITS = BITS;
    static constexpr bool OFFSET = HAS_OFFSET;
    static constexpr bool HAS_SHORT_SCALE = true;  // times 257 * 128 or, with ZERO below 128, 128 + ZERO, it is exact
};

// half scale, 16 bytes of nibbles
struct q4_0 : Layout<32, 18, 8, 3, false, 2, 16> {
    template <class Address> static DEVICE Octet decode(Address block, At at) {
        return {nibbles<2, 16>(block + 2, at), load_half(block)};
    }
};

// half scale, half offset, 16 bytes of nibbles
struct q4_1 : Layout<32, 20, 0, 4, true, 2, 16> {
    template <class Address> static DEVICE Octet decode(Address block, At at) {
        return {nibbles<4, 16>(block + 4, at), load_half(block), load_half(block + 2)};
    }
};

// half scale, 32 fifth bits, 16 bytes of nibbles
struct q5_0 : Layout<32, 22, 16, 4, false, 2, 16> {
    template <class Address> static DEVICE Octet decode(Address block, At at) {
        return {nibbles<2, 16>(block + 6, at) | fifth_bits(load<u8>(block + 2 + at / 8)), load_half(block)};
    }
};

// half scale, half offset, 32 fifth bits, 16 bytes of nibbles
struct q5_1 : Layout<32, 24, 0, 5, true, 2, 16> {
    template <class Address> static DEVICE Octet decode(Address block, At at) {
        const Bytes codes = nibbles<8, 16>(block + 8, at) | fifth_bits(load<u8>(block + 4 + at / 8));
        return {codes, load_half(block), load_half(block + 2)};
    }
};

// half scale, 32 signed bytes
struct q8_0 : Layout<32, 34, 128, 7, false, 1, 8> {
    template <class Address> static DEVICE Octet decode(Address block, At at) {
        const Bytes codes = load_bytes<2>(block + 2 + at);
        return {{codes.low ^ 0x80808080u, codes.high ^ 0x80808080u}, load_half(block)};
    }
};

// 16 bytes of 4-bit scale and minimum, 64 bytes of bit pairs, half scale, half scale of the minima
struct q2_k : Layout<256, 84, 0, 2, true, 4, 32> {
    template <class Address> static DEVICE Octet decode(Address block, At at) {
        const u32 group = load<u8>(block + at / 16);
        return {bit_pairs<4>(block + 16, at), load_half(block + 80) * f32(group & 15),
                -load_half(block + 82) * f32(group >> 4)};
    }
};

// 32 bytes of third bits, 64 of bit pairs, 16 six-bit scales (8 bytes of nibbles, 4 of bit pairs), half scale
struct q3_k : Layout<256, 110, 4, 2, false, 4, 32> {
    template <class Address> static DEVICE Octet decode(Address block, At at) {
        const At group = at / 16;
        const int low = load<u8>(block + 96 + group % 8) >> (group / 8 * 4) & 15;
        const int high = load<u8>(block + 104 + group % 4) >> (group / 4 * 2) & 3;
        const Bytes codes = bit_pairs<2>(block + 32, at) | load_bytes<2>(block + at % 32).field(at / 32, 1, 2);
        return {codes, load_half(block + 108) * f32((low | high << 4) - 32)};
    }
};

// The head of Q4_K and Q5_K: two halves, then 8 six-bit scales and minima. The first four of each fill the low
// bits of a word; the last four keep their nibbles in the third word and their top bits above the first four.
template <class Address> DEVICE Octet with_six_bit_scales(Address block, At at, Bytes codes) {
    const uint4 head = load<uint4>(block);
    const At group = at / 32;
    auto pick = [=](u32 word, u32 nibble_word) {
        const u32 late = (nibble_word & 0x0F0F0F0Fu) | (word >> 2 & 0x30303030u);
        return f32(__byte_perm(word & 0x3F3F3F3Fu, late, group) & 0xFF);
    };
    return {codes, half_to_float(u16(head.x)) * pick(head.y, head.w),
            -half_to_float(u16(head.x >> 16)) * pick(head.z, head.w >> 4)};
}

// that head, 128 bytes of nibbles
struct q4_k : Layout<256, 144, 0, 4, true, 2, 32> {
    template <class Address> static DEVICE Octet decode(Address block, At at) {
        return with_six_bit_scales(block, at, nibbles<8, 32>(block + 16, at));
    }
};

// that head, 32 bytes of fifth bits, 128 bytes of nibbles
struct q5_k : Layout<256, 176, 0, 5, true, 2, 32> {
    template <class Address> static DEVICE Octet decode(Address block, At at) {
        const Bytes fifth = load_bytes<8>(block + 16 + at % 32).field(at / 32, 1, 4);
        return with_six_bit_scales(block, at, nibbles<8, 32>(block + 48, at) | fifth);
    }
};

// 128 bytes of nibbles, 64 of upper bit pairs, 16 signed scales, half scale
struct q6_k : Layout<256, 210, 32, 5, false, 4, 32> {
    template <class Address> static DEVICE Octet decode(Address block, At at) {
        const int group = load<signed char>(block + 192 + at / 16);
        return {nibbles<2, 64>(block, at) | bit_pairs<2>(block + 128, at, 4), load_half(block + 208) * f32(group)};
    }
};

// half scale, 16 bytes of nibbles
struct iq4_nl : Layout<32, 18, 128, 7, false, 2, 16> {
    template <class Address> static DEVICE Octet decode(Address block, At at) {
        return {nonlinear_levels(nibbles<2, 16>(block + 2, at)), load_half(block)};
    }
};

// half scale, 8 six-bit scales (2 bytes of bit pairs, 4 of nibbles), 128 bytes of nibbles
struct iq4_xs : Layout<256, 136, 128, 7, false, 2, 16> {
    template <class Address> static DEVICE Octet decode(Address block, At at) {
        const Bytes head = load_bytes<8>(block);
        const At group = at / 32;
        const int scale = (head.high >> group * 4 & 15) | (head.low >> (16 + group * 2) & 3) << 4;
        return {nonlinear_levels(nibbles<8, 16>(block + 8, at)), half_to_float(u16(head.low)) * f32(scale - 32)};
    }
};

// E8M0 scale, 16 bytes of nibbles
struct mxfp4 : Layout<32, 17, 128, 4, false, 2, 16> {
    static constexpr bool HAS_SHORT_SCALE = false;
    template <class Address> static DEVICE Octet decode(Address block, At at) {
        return {doubled_fp4(nibbles<1, 16>(block + 1, at)), scaled(1.0f, int(load<u8>(block)) - 128)};
    }
};

// four unsigned E4M3 scales, 32 bytes of nibbles
struct nvfp4 : Layout<64, 36, 128, 4, false, 2, 8> {
    template <class Address> static DEVICE Octet decode(Address block, At at) {
        const u32 bits = load<u8>(block + at / 16);
        // E4M3 has the layout of a half's top bits, with a bias smaller by 8. Its NaN code reads as zero.
        const f32 scale = bits == 0x7F ? 0.0f : half_to_float(u16((bits & 0x7F) << 7)) * 128.0f;
        return {doubled_fp4(nibbles<4, 8>(block + 4, at)), scale};
    }
};

// A byte is a fraction of 256, whose digits in base 3 are the codes. This is the digit in one `place` of four bytes.
DEVICE u32 ternary_digits(u32 bytes, u32 place) {
    const u32 power = __byte_perm(0x1B090301u, 0x51, 0x5550 + place);
    auto two = [=](u32 pair) { return (pair * power & 0x00FF00FFu) * 3; };
    return __byte_perm(two(bytes & 0x00FF00FFu), two(__byte_perm(bytes, 0, 0x4341)), 0x7351);
}

// runs of 32 and 16 bytes of five digits and of 4 bytes of four, each a place at a time; half scale
struct tq1_0 : Layout<256, 54, 1, 1, false, 1, 8> {
    template <class Address> static DEVICE Octet decode(Address block, At at) {
        const u32 index = at;
        const bool is_first = index < 160, is_last = index >= 240;
        const u32 place = is_first ? index / 32 : is_last ? (index - 240) / 4 : (index - 160) / 16;
        const Bytes bytes = load_bytes<2>(block + At{is_first ? index % 32 : is_last ? 44 : 32 + index % 16, 0});
        return {{ternary_digits(is_last ? bytes.high : bytes.low, place), ternary_digits(bytes.high, place + is_last)},
                load_half(block + 52)};
    }
};

// 64 bytes of bit pairs, half scale
struct tq2_0 : Layout<256, 66, 1, 1, false, 4, 32> {
    template <class Address> static DEVICE Octet decode(Address block, At at) {
        return {bit_pairs<2>(block, at), load_half(block + 64)};
    }
};
