// The 2-norms of values of any magnitude, with no FP64 arithmetic, which is 64 times slower on a GeForce.
#include "arguments.cuh"

// A finite value as +-mantissa * 2^(exponent - 52), with bit 52 set. Zero, and what is not finite, have no mantissa.
struct Parted {
    static constexpr int NO_EXPONENT = -20000;
    u64 mantissa;
    int exponent;
    bool is_negative, is_finite;

    DEVICE explicit Parted(f64 value) {
        const i64 bits = __double_as_longlong(value);
        const int stored = bits >> 52 & 0x7FF;
        mantissa = bits & (1ull << 52) - 1, is_negative = bits < 0, is_finite = stored != 0x7FF;
        if (stored == 0 || !is_finite) {
            const int missing = __clzll(mantissa) - 11;
            mantissa = is_finite ? mantissa << missing : 0;
            exponent = mantissa ? -1022 - missing : NO_EXPONENT;
        } else mantissa |= 1ull << 52, exponent = stored - 1023;
    }
};

// The root of squares * 4^exponent. Rounding leaves it short by less than the margin in moduli.py.
struct alignas(8) Norm {
    int exponent = Parted::NO_EXPONENT;
    f32 squares = 0;

    static DEVICE Norm of(const Parted& value) {
        const f32 size = value.mantissa ? __uint_as_float(0x3F000000u + u32(value.mantissa >> 29)) : 0;
        return {value.exponent, size * size};
    }

    DEVICE f32 squares_at(int larger) const {
        f32 factor;
        set_power_of_two(factor, max(2 * (exponent - larger), -126));
        return squares * factor;
    }

    DEVICE void merge(Norm other) {
        const int larger = max(exponent, other.exponent);
        squares = squares_at(larger) + other.squares_at(larger), exponent = larger;
    }
};

// A row of `a` or a column of `b`, or a line across K.
struct alignas(16) Line {
    Norm norm;
    int scale;       // the power of two that brings it nearest under the limit
    u16 first, end;  // of the slabs that have values which are not finite; equal if there is none
};

// Balancing multiplies column k of `a` by 2^shift and row k of `b` by 2^-shift. The flag before the shifts says
// whether there are any.
struct Shifts {
    const int* flag;
    int sign;

    DEVICE bool exist() const { return *flag; }
    DEVICE int at(i64 k) const { return sign * flag[1 + k]; }
};

template <int PART> DEVICE f64 part_of(f64 value) { return value; }
template <int PART> DEVICE f64 part_of(c128 value) { return PART ? value.im : value.re; }
