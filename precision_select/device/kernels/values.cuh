// Element types, conversions between them, and loads and stores of several at once.
#include "primitives.cuh"

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef long long i64;

struct f8 { u8 bits; };  // E4M3
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
typedef float f32;
typedef double f64;
template <class Real> struct Complex { Real re, im; };
typedef Complex<f32> c64;
typedef Complex<f64> c128;

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool is_complex = false;
template <class Real> constexpr bool is_complex<Complex<Real>> = true;

DEVICE bool is_finite(f32 value) { return fabsf(value) <= 3.402823466e38f; }
DEVICE bool is_finite(f64 value) { return fabs(value) <= 1.7976931348623157e308; }
template <class Real> DEVICE bool is_finite(Complex<Real> value) { return is_finite(value.re) && is_finite(value.im); }

// By its bits, as a comparison would flush subnormals.
DEVICE bool is_zero(f32 value) { return __float_as_uint(value) << 1 == 0; }
DEVICE bool is_zero(f64 value) { return value == 0; }
template <class Real> DEVICE bool is_zero(Complex<Real> value) { return is_zero(value.re) && is_zero(value.im); }

// The least e with |value| < 2^e, taking subnormals as the smallest normal number.
DEVICE int exponent_above(f32 value) { return max(int(__float_as_uint(value) >> 23 & 0xFF), 1) - 126; }
DEVICE int exponent_above(f64 value) { return max(int(__double_as_longlong(value) >> 52 & 0x7FF), 1) - 1022; }
template <class Real> DEVICE int exponent_above(Complex<Real> value) {
    return max(exponent_above(value.re), exponent_above(value.im));
}

DEVICE f64 add(f64 a, f64 b) { return a + b; }
DEVICE f64 multiply(f64 a, f64 b) { return a * b; }
DEVICE f64 multiply_add(f64 a, f64 b, f64 c) { return fma(a, b, c); }

template <class Real> DEVICE Complex<Real> add(Complex<Real> a, Complex<Real> b) {
    return {add(a.re, b.re), add(a.im, b.im)};
}

template <class Real> DEVICE Complex<Real> multiply(Complex<Real> a, Complex<Real> b) {
    // A real factor must not turn an infinite part into NaN through 0 * inf.
    if (a.im == 0) return {multiply(a.re, b.re), multiply(a.re, b.im)};
    return {multiply_add(a.re, b.re, multiply(-a.im, b.im)), multiply_add(a.re, b.im, multiply(a.im, b.re))};
}

template <class Real> DEVICE Complex<Real> multiply_add(Complex<Real> a, Complex<Real> b, Complex<Real> c) {
    return add(multiply(a, b), c);
}

// As a GEMM does it, with no care for a real factor.
template <class Real> DEVICE Real add_product(Real a, Real b, Real sum) { return multiply_add(a, b, sum); }
template <class Real> DEVICE Complex<Real> add_product(Complex<Real> a, Complex<Real> b, Complex<Real> sum) {
    return {multiply_add(a.re, b.re, multiply_add(-a.im, b.im, sum.re)),
            multiply_add(a.re, b.im, multiply_add(a.im, b.re, sum.im))};
}

DEVICE u32 pack_bfloats(f32 low, f32 high) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
#else
    auto round = [](f32 value) {
        const u32 bits = __float_as_uint(value);
        return value != value ? 0x7FFFu : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    };
    return round(low) | round(high) << 16;
#endif
}

template <class To, class From> DEVICE To cast(From value) {
    if constexpr (same<To, From>) return value;
    else if constexpr (is_complex<To> && is_complex<From>)
        return {cast<decltype(To::re)>(value.re), cast<decltype(To::re)>(value.im)};
    else if constexpr (is_complex<To>) return {cast<decltype(To::re)>(value), 0};
    else if constexpr (same<From, f16>) return cast<To>(half_to_float(value.bits));
    else if constexpr (same<From, f8>) {  // with one more bit of exponent it is a half, 256 times too small
        const u16 half = (value.bits & 0x7F) == 0x7F ? 0x7FFF : (value.bits & 0x80) << 8 | (value.bits & 0x7F) << 7;
        return cast<To>(256 * half_to_float(half));
    } else if constexpr (same<From, bf16>) return cast<To>(__uint_as_float(u32(value.bits) << 16));
    else if constexpr (same<From, f64>) return cast<To>(double_to_float(value));
    else if constexpr (same<To, f64>) return float_to_double(value);
    else if constexpr (same<To, f16>) return {u16(pack_halves(value, 0))};
    else {
        static_assert(same<To, bf16> && same<From, f32>, "no conversion between these types");
        return {u16(pack_bfloats(value, 0))};
    }
}

// The widest machine word for a run of this many bytes.
template <int BYTES> struct Word { typedef uint4 Type; };
template <> struct Word<8> { typedef uint2 Type; };
template <> struct Word<4> { typedef u32 Type; };

template <class T, int N> DEVICE void load_vector(const char* address, T (&values)[N]) {
    typedef typename Word<sizeof(values)>::Type W;
    W words[sizeof(values) / sizeof(W)];
#pragma unroll
    for (int i = 0; i < sizeof(values) / sizeof(W); ++i) words[i] = reinterpret_cast<const W*>(address)[i];
    memcpy(values, words, sizeof(values));
}

template <class T, class Value, int N> DEVICE void store_vector(char* address, const Value (&values)[N]) {
    typedef typename Word<sizeof(T) * N>::Type W;
    W words[sizeof(T) * N / sizeof(W)];
    if constexpr (same<T, f16> || same<T, bf16>) {
        u32 pairs[N / 2];
#pragma unroll
        for (int i = 0; i < N / 2; ++i) {
            const f32 low = cast<f32>(values[2 * i]), high = cast<f32>(values[2 * i + 1]);
            pairs[i] = same<T, f16> ? pack_halves(low, high) : pack_bfloats(low, high);
        }
        memcpy(words, pairs, sizeof(words));
    } else if constexpr (same<T, f8>) {
        // E4M3 has no infinity. Adding zero times the value makes it NaN, so that it cannot pass for a number.
        auto marked = [&](int i) { return multiply_add(cast<f32>(values[i]), 0.0f, cast<f32>(values[i])); };
        u32 fours[N / 4];
#pragma unroll
        for (int i = 0; i < N; i += 4)
            fours[i / 4] = pack_quarters(marked(i), marked(i + 1)) | u32(pack_quarters(marked(i + 2), marked(i + 3))) << 16;
        memcpy(words, fours, sizeof(words));
    } else {
        T stored[N];
#pragma unroll
        for (int i = 0; i < N; ++i) stored[i] = cast<T>(values[i]);
        memcpy(words, stored, sizeof(words));
    }
#pragma unroll
    for (int i = 0; i < sizeof(words) / sizeof(W); ++i) reinterpret_cast<W*>(address)[i] = words[i];
}

DEVICE void set_power_of_two(f32& value, int exponent) { value = __uint_as_float(u32(exponent + 127) << 23); }
DEVICE void set_power_of_two(f64& value, int exponent) { value = __longlong_as_double(i64(exponent + 1023) << 52); }

// ldexp as two multiplications, since one factor alone could be out of range.
template <class Real> struct PowerOfTwo {
    Real first, second;

    DEVICE explicit PowerOfTwo(int exponent) {
        constexpr int reach = same<Real, f32> ? 252 : 2044;
        exponent = max(-reach, min(exponent, reach));
        set_power_of_two(first, exponent >> 1);
        set_power_of_two(second, exponent - (exponent >> 1));
    }
    DEVICE Real times(Real value) const { return multiply(multiply(value, first), second); }
};

template <class Real> DEVICE Real scaled(Real value, int exponent) { return PowerOfTwo<Real>(exponent).times(value); }

template <class Real> DEVICE Complex<Real> scaled(Complex<Real> value, int exponent) {
    return {scaled(value.re, exponent), scaled(value.im, exponent)};
}
