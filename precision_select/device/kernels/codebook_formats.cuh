// The decoders of the formats whose values come from a codebook, four or eight at a time.
// A kernel that reads one of them is given that format's CODEBOOK_WORDS, as formats.py lays them out.
#include "formats.cuh"

#ifdef CODEBOOK_WORDS
alignas(8) __device__ const u32 CODEBOOK[] = {CODEBOOK_WORDS};

template <class T> DEVICE T codebook_entry(u32 index) { return __ldg(reinterpret_cast<const T*>(CODEBOOK) + index); }

DEVICE Bytes entry_of_eight(u32 index) {
    const uint2 words = codebook_entry<uint2>(index);
    return {words.x, words.y};
}

DEVICE Bytes entries_of_four(u32 first, u32 second) { return {codebook_entry<u32>(first), codebook_entry<u32>(second)}; }

template <class Address> DEVICE u32 load_word(Address address) {
    return __byte_perm(load<u16>(address), load<u16>(address + 2), 0x5410);
}

// The four octets of a group of 32 values have a byte each in such a word, which is then loaded once for them all.
DEVICE u32 own_byte(u32 word, At at) { return __byte_perm(word, 0, 0x4440 + at / 8 % 4); }

// Magnitudes are stored with 64 added. Bit i of `signs` turns the ith into 64 minus its magnitude.
DEVICE Bytes with_signs(Bytes magnitudes, u32 signs) {
    auto four = [](u32 word, u32 nibble) {
        const u32 negative = nibble * 0x00204081u & 0x01010101u;
        return (word ^ negative * 0x7F) + negative;
    };
    return {four(magnitudes.low, signs & 15), four(magnitudes.high, signs >> 4 & 15)};
}

// Only seven signs are stored. The eighth makes the number of negative values even.
DEVICE u32 completed_signs(u32 bits) { return (bits & 127) | __popc(bits & 127) << 7; }

// A group's scale is an odd multiple of the block's.
DEVICE f32 odd(u32 index) { return f32(2 * index + 1); }

template <u32 BYTES> using Signed = Layout<256, BYTES, 64, 6, false, 2, 16>;

// half scale; for each group, 4 bytes of indices, and a word of 4 x 7 signs and a 4-bit scale
struct iq2_xxs : Signed<66> {
    template <class Address> static DEVICE Octet decode(Address block, At at) {
        const Bytes group = load_bytes<2>(block + 2 + at / 32 * 8);
        return {with_signs(entry_of_eight(own_byte(group.low, at)), completed_signs(group.high >> at / 8 % 4 * 7)),
                load_half(block) * 0.125f * odd(group.high >> 28)};
    }
};

template <class Address> DEVICE u32 nibble_at(Address bytes, At index) {
    return load<u8>(bytes + index / 2) >> index % 2 * 4 & 15;
}

// half scale; for each octet, a 9-bit index and 7 signs; 16 four-bit scales
struct iq2_xs : Signed<74> {
    template <class Address> static DEVICE Octet decode(Address block, At at) {
        const u32 bits = load<u16>(block + 2 + at / 8 * 2);
        return {with_signs(entry_of_eight(bits & 511), completed_signs(bits >> 9)),
                load_half(block) * 0.125f * odd(nibble_at(block + 66, at / 16))};
    }
};

// half scale, 32 bytes of indices, 32 of signs, 8 of the indices' upper bit pairs, 16 four-bit scales
struct iq2_s : Signed<82> {
    template <class Address> static DEVICE Octet decode(Address block, At at) {
        const u32 upper = load<u8>(block + 66 + at / 32) >> at / 8 % 4 * 2 & 3;
        const u32 index = own_byte(load_word(block + 2 + at / 32 * 4), at) | upper << 8;
        return {with_signs(entry_of_eight(index), own_byte(load_word(block + 34 + at / 32 * 4), at)),
                load_half(block) * 0.125f * odd(nibble_at(block + 74, at / 16))};
    }
};

// half scale, 64 bytes of indices; for each group, a word of 4 x 7 signs and a 4-bit scale
struct iq3_xxs : Signed<98> {
    template <class Address> static DEVICE Octet decode(Address block, At at) {
        const u32 indices = load<u16>(block + 2 + at / 8 * 2), group = load_word(block + 66 + at / 32 * 4);
        return {with_signs(entries_of_four(indices & 255, indices >> 8), completed_signs(group >> at / 8 % 4 * 7)),
                load_half(block) * 0.25f * odd(group >> 28)};
    }
};

// half scale, 64 bytes of indices, 8 of their ninth bits, 32 of signs, 8 four-bit scales
struct iq3_s : Signed<110> {
    template <class Address> static DEVICE Octet decode(Address block, At at) {
        const u32 indices = load<u16>(block + 2 + at / 8 * 2), ninth = load<u8>(block + 66 + at / 32) >> at / 8 % 4 * 2;
        const Bytes magnitudes = entries_of_four((indices & 255) | (ninth << 8 & 256), indices >> 8 | (ninth << 7 & 256));
        return {with_signs(magnitudes, own_byte(load_word(block + 74 + at / 32 * 4), at)),
                load_half(block) * odd(nibble_at(block + 106, at / 32))};
    }
};

// The levels -1, 0 and 1, moved up or down by an eighth. In eighths and with 9 added, they are the codes.
template <u32 BYTES> using Shifted = Layout<256, BYTES, 9, 4, false, 2, 16>;

DEVICE Bytes shifted_levels(u32 index, bool is_down) {
    const u32 entry = codebook_entry<u32>(index), shift = is_down ? 0 : 0x02020202u;
    return {(entry & 0x18181818u) | shift, (entry >> 2 & 0x18181818u) | shift};
}

// half scale, 32 bytes of indices; for each group, 4 x 3 upper bits of them, a 3-bit scale and the shift's sign
struct iq1_s : Shifted<50> {
    template <class Address> static DEVICE Octet decode(Address block, At at) {
        const u32 group = load<u16>(block + 34 + at / 32 * 2);
        const u32 index = own_byte(load_word(block + 2 + at / 32 * 4), at) | (group >> at / 8 % 4 * 3 & 7) << 8;
        return {shifted_levels(index, group >> 15), load_half(block) * 0.125f * odd(group >> 12 & 7)};
    }
};

// 32 bytes of indices; for each octet, 3 upper bits and the shift's sign; four times 4 three-bit scales and a quarter
// of the half scale
struct iq1_m : Shifted<56> {
    template <class Address> static DEVICE Octet decode(Address block, At at) {
        const u32 upper = load<u16>(block + 32 + at / 32 * 2) >> at / 8 % 4 * 4;
        const u32 index = own_byte(load<u32>(block + at / 32 * 4), at) | (upper & 7) << 8;
        const Bytes scales = load_bytes<8>(block + 48);
        const u32 quarters = __byte_perm(scales.low, scales.high, 0x7531) >> 4 & 0x0F0F0F0Fu;
        const f32 scale = half_to_float(u16(__byte_perm(quarters | quarters >> 4, 0, 0x4420)));
        const u32 of_group = load<u16>(block + 48 + at / 64 * 2) >> at / 16 % 4 * 3 & 7;
        return {shifted_levels(index, upper & 8), scale * 0.125f * odd(of_group)};
    }
};
#endif
