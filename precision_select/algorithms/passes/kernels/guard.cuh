// Choosing a row's scale, and storing its values in the input type.
// GUARD: 0 none, 1 by the largest finite value, 2 by the 2-norm. SPLIT: store high and low parts.
#include "arguments.cuh"
#include "sources.cuh"

// A line's largest value is brought just below 2^TOP, and keeps so many bits.
constexpr int TOP = same<TARGET, f8> ? 8 : 15, KEPT_BITS = same<TARGET, f8> ? 4 : 11;
constexpr bool MAY_ROUND_PAST_FP32 = !SPLIT && (SOURCE::SPANS_FP32 || same<TARGET, f8>);

// The size of some finite values, kept relative to the largest so that no square can overflow.
struct Size {
    int exponent;  // all are below 2^exponent
    f32 squares;   // the sum of (value / 2^(exponent - 2))^2

    static DEVICE Size of_nothing() { return {-1021, 0.0f}; }

    DEVICE f32 squares_at(int larger) const {
        f32 factor;
        set_power_of_two(factor, max(2 * (exponent - larger), -126));
        return squares * factor;
    }

    DEVICE void merge(Size other) {
        const int larger = max(exponent, other.exponent);
        if (GUARD == 2) squares = squares_at(larger) + other.squares_at(larger);
        exponent = larger;
    }

    template <class Real, int N> DEVICE void absorb(const Real (&values)[N]) {
        if constexpr (GUARD == 1 && same<Real, f32>) {
            // `fmaxf` passes over NaN, so only an infinity needs the look at each value that would slow FP8 down.
            f32 top = 0;
#pragma unroll
            for (int i = 0; i < N; ++i) top = fmaxf(top, fabsf(values[i]));
            if (is_finite(top)) return merge({exponent_above(top), 0.0f});
        }
        Real finite[N], largest = 0;
#pragma unroll
        for (int i = 0; i < N; ++i) {
            finite[i] = is_finite(values[i]) ? values[i] : 0;
            largest = max(largest, max(finite[i], -finite[i]));
        }
        Size added = {exponent_above(largest), 0.0f};
        if (GUARD == 2) {
            Real factor;
            set_power_of_two(factor, 2 - added.exponent);
#pragma unroll
            for (int i = 0; i < N; ++i) {
                const f32 relative = cast<f32>(multiply(finite[i], factor));
                added.squares += relative * relative;
            }
        }
        merge(added);
    }

    template <class Real, int N> DEVICE void absorb(const Complex<Real> (&values)[N]) {
        Real parts[2 * N];
        memcpy(parts, values, sizeof(parts));
        absorb(parts);
    }

    // The e for which values / 2^e have their largest just below 2^TOP, or their norm just below 2^7.
    DEVICE int scale_exponent() const {
        if (GUARD == 1) return exponent - TOP;
        return exponent - 2 + ((exponent_above(squares) + 1) >> 1) - 7;
    }
};

DEVICE Size size_of_team(Size size, const Team& team) {
    for (u32 distance = 1; distance < min(team.size, 32u); distance *= 2)
        size.merge({__shfl_xor_sync(~0u, size.exponent, distance), __shfl_xor_sync(~0u, size.squares, distance)});
    if (team.size > 32) {
        __shared__ Size of_warp[32];
        if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = size;
        __syncthreads();
        const Size* warps = of_warp + (threadIdx.x - team.lane) / 32;
        size = warps[0];
        for (u32 warp = 1; warp < team.size / 32; ++warp) size.merge(warps[warp]);
    }
    return size;
}

// Lanes merge in different orders, so their sums can differ in the last bit: the first one decides.
DEVICE int agreed_exponent(Size size, const Team& team) {
    return __shfl_sync(~0u, size.scale_exponent(), 0, min(team.size, 32u));
}

// The largest FP32 values would round up to infinity in fewer bits, so they are rounded down instead.
template <int BITS> constexpr f32 LARGEST = 0x1p127f * (2 - 2.0f / (1 << BITS));
template <int BITS> DEVICE f32 short_of_overflow(f32 value) {
    return fabsf(value) > LARGEST<BITS> && is_finite(value) ? copysignf(LARGEST<BITS>, value) : value;
}

// Divide values that share a scale by 2^exponent.
template <class Real, int N> DEVICE void apply_scale(Real (&values)[N], int exponent) {
    if constexpr (same<Real, f32> && MAY_ROUND_PAST_FP32) {
        if (exponent >= 128 - TOP) {
#pragma unroll
            for (int i = 0; i < N; ++i) values[i] = short_of_overflow<KEPT_BITS>(values[i]);
        }
    }
    const PowerOfTwo<Real> scale(-exponent);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = scale.times(values[i]);
}

template <class Real, int N> DEVICE void apply_scale(Complex<Real> (&values)[N], int exponent) {
    Real parts[2 * N];
    memcpy(parts, values, sizeof(parts));
    apply_scale(parts, exponent);
    memcpy(values, parts, sizeof(parts));
}

// Multiply one value by 2^exponent.
template <class Real> DEVICE Real shifted(Real value, int exponent) {
    if constexpr (same<Real, f32> && MAY_ROUND_PAST_FP32) value = short_of_overflow<KEPT_BITS>(value);
    return scaled(value, exponent);
}

template <class Real> DEVICE Complex<Real> shifted(Complex<Real> value, int exponent) {
    return {shifted(value.re, exponent), shifted(value.im, exponent)};
}

// Where the split's parts go, and the second row of an embedded one, in bytes from the start of the row.
struct Parts { i64 high, finite_high, low, twin; };

template <class Value> DEVICE void store_octet(char* address, Value (&values)[8], const Parts& parts) {
    if constexpr (SPLIT) {
        // The cross terms get a copy of the high part without infinities, or inf * 0 would be NaN.
        f32 high[8], finite_high[8], low[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            high[i] = cast<f32>(values[i]);
            finite_high[i] = is_finite(high[i]) ? cast<f32>(cast<f16>(high[i])) : 0.0f;
            low[i] = is_finite(high[i]) ? high[i] - finite_high[i] : 0.0f;
        }
        store_vector<f16>(address + parts.high, high);
        store_vector<f16>(address + parts.finite_high, finite_high);
        store_vector<f16>(address + parts.low, low);
    } else if constexpr (same<TARGET, bf16> && SOURCE::SPANS_FP32) {
        f32 narrow[8], largest = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            narrow[i] = cast<f32>(values[i]);
            largest = fmaxf(largest, fabsf(narrow[i]));
        }
        if (largest > LARGEST<8>) {
#pragma unroll
            for (int i = 0; i < 8; ++i) narrow[i] = short_of_overflow<8>(narrow[i]);
        }
        store_vector<bf16>(address, narrow);
    } else store_vector<TARGET>(address, values);
}

// How a row of complex values is stored as reals. See `Embedding` in conversions.py.
enum { AS_THEY_ARE, LEFT_ROWS, LEFT_COLUMNS, RIGHT_ROWS, RIGHT_COLUMNS };
constexpr int STORED_BYTES = sizeof(TARGET) * (EMBEDDING == AS_THEY_ARE || EMBEDDING == LEFT_COLUMNS ? 1 : 2);

template <class Value> DEVICE void store_inputs(char* address, Value (&values)[8], const Parts& parts) {
    if constexpr (EMBEDDING == AS_THEY_ARE) store_octet(address, values, parts);
    else if constexpr (EMBEDDING == LEFT_COLUMNS) {
        decltype(Value::re) re[8], im[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) re[i] = values[i].re, im[i] = values[i].im;
        store_octet(address, re, parts), store_octet(address + parts.twin, im, parts);
    } else {
#pragma unroll
        for (int half = 0; half < 2; ++half, address += 8 * sizeof(TARGET)) {
            decltype(Value::re) first[8], second[8];
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const Value value = values[4 * half + i];
                first[2 * i] = value.re, first[2 * i + 1] = EMBEDDING == RIGHT_ROWS ? -value.im : value.im;
                second[2 * i] = EMBEDDING == RIGHT_ROWS ? value.im : -value.im, second[2 * i + 1] = value.re;
            }
            store_octet(address, first, parts);
            if (EMBEDDING != LEFT_ROWS) store_octet(address + parts.twin, second, parts);
        }
    }
}
