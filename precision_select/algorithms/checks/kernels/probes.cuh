// Probes lie side by side as planes: PROBES random vectors, or a matrix times them, and then one plane of weights for
// the squares. So a pass over a matrix gives its product with each vector, and its rows' weighted squared norms.
#include "arguments.cuh"

constexpr int PROBES = 8, SQUARES = PROBES, PLANES = PROBES + 1;

DEVICE f32 real_part(f32 value) { return value; }
DEVICE f64 real_part(f64 value) { return value; }
template <class Real> DEVICE Real real_part(Complex<Real> value) { return value.re; }

template <class Real> DEVICE Real squared(Real value) { return value * value; }
template <class Real> DEVICE Real squared(Complex<Real> value) { return value.re * value.re + value.im * value.im; }

template <class Real> DEVICE void add_to(Real* total, Real value) { atomicAdd(total, value); }
template <class Real> DEVICE void add_to(Complex<Real>* total, Complex<Real> value) {
    atomicAdd(&total->re, value.re), atomicAdd(&total->im, value.im);
}
