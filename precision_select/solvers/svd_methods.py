"""How a matrix that is not wide gets its SVD.

A float32 one gets V from the eigenvectors of its Gram matrix in FP64, and U from a QR factorization of A V.
A float64 one goes to cuSOLVER's polar method.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ..device.cusolver import polar_svd
from ..dtypes import is_double, real_of, unit_roundoff
from .arithmetic import Arithmetic
from .base import RejectedError, probes, require_close

# Up to this condition number, the Gram matrix in FP64 gives every singular value and vector to FP32's last bit.
_GRAM_CONDITION = 1e4
# A matrix is graded if the spread of its rows' sizes, times that of its columns', is over the first. The library may
# then get small singular values to their own last digits. Up to the second, we can too.
LEAST_GRADING, _MOST_GRADING = 100, 1e16
LEAST_POLAR_SIDE = 128
_LEAST_TERMS = 4096
_JACOBI_ROUNDINGS = 30  # for each row, which the library's error stays under
# Beside the largest singular value: one that the polar method takes for regular, and one that this does not disturb.
_FLOOR, _CLEAR_OF_FLOOR = 1e-11, 1e-10
NOISE = 8  # roundings of the largest singular value


class Decomposed(NamedTuple):
    """a = u @ diag(values) @ vᴴ. The values fall, and are on the host."""

    u: Any
    values: Any
    v: Any
    is_librarys: bool = False  # in part at least, so that it has the library's error


def is_too_graded(arithmetic: Arithmetic, grading: float) -> bool:
    can_keep = not is_double(arithmetic.dtype) or arithmetic.routines.svd_is_jacobi
    return grading > (_MOST_GRADING if can_keep else LEAST_GRADING)


def decomposed(arithmetic: Arithmetic, a: Any, grading: float) -> Decomposed:
    """With its check. `a` is not wide."""
    if is_too_graded(arithmetic, grading):  # it is the small factor of a tall matrix
        found = _by_the_library(arithmetic, a)
    else:
        found = (_by_polar if is_double(arithmetic.dtype) else _by_gram)(arithmetic, a, grading)
    values, x = found.values.astype(real_of(arithmetic.dtype)), probes(arithmetic, a.shape[1])
    a, u, v = (arithmetic.cast(y) for y in (a, found.u, found.v))
    terms = max((_JACOBI_ROUNDINGS * len(a)) ** 2 if found.is_librarys else len(a), _LEAST_TERMS)
    scaled = arithmetic.from_host(values)[:, None] * arithmetic.probed_adjoint(v, x)
    require_close(arithmetic, arithmetic.probed(u, scaled), arithmetic.probed(a, x), terms)
    for vectors in (u, v):
        require_close(arithmetic, arithmetic.probed_adjoint(vectors, arithmetic.probed(vectors, x)), x, terms)
    return Decomposed(u, values, v)


def _by_the_library(arithmetic: Arithmetic, a: Any) -> Decomposed:
    u, values, vt = arithmetic.routines.svd(a)
    return Decomposed(u, arithmetic.to_host(values), arithmetic.routines.adjoint(vt), is_librarys=True)


def _by_polar(arithmetic: Arithmetic, a: Any, grading: float) -> Decomposed:
    """The polar method is accurate only beside the largest singular value.

    For a graded matrix it only supplies a start. R of A V is then nearly diagonal, so the library's Jacobi method
    finishes in a sweep or two, and keeps what it would have kept.
    """
    routines, device = arithmetic.routines, arithmetic.device
    if device is None or a.shape[1] < LEAST_POLAR_SIDE or not arithmetic.has_cusolver:
        return _by_the_library(arithmetic, a)
    u, values, v, perturbation = polar_svd(routines.arrays, arithmetic.copy(a, "F"), arithmetic.dtype, device)
    values = arithmetic.to_host(values)
    if grading > LEAST_GRADING:
        q, r = routines.qr(arithmetic.product(a, v, "F"))
        of_r = _by_the_library(arithmetic, r)
        return of_r._replace(u=arithmetic.product(q, of_r.u, "F"), v=arithmetic.product(v, of_r.v, "F"))
    if perturbation <= NOISE * unit_roundoff(arithmetic.dtype) * values[0]:
        return Decomposed(u, values, v)
    # It has perturbed a singular matrix by far more than a rounding. With a small multiple of the identity under it,
    # the matrix is regular, and has the same V.
    m, stacked = len(a), routines.empty(a, (sum(a.shape), a.shape[1]), "F")
    arithmetic.assign(stacked[:m], a)
    stacked[m:] = 0
    routines.fill_diagonal(stacked[m:], _FLOOR * float(values[0]))
    _, values, v, _ = polar_svd(routines.arrays, stacked, arithmetic.dtype, device)
    # The identity blurs the vectors of the values near it. Those are so small that their Gram matrix can sort them out.
    values = arithmetic.to_host(values)
    if (clear := int((values > _CLEAR_OF_FLOOR * values[0]).sum())) < len(values):
        rest = arithmetic.product(a, v[:, clear:])
        turn = routines.eigh(arithmetic.product(routines.adjoint(rest), rest))[1]
        v[:, clear:] = arithmetic.product(v[:, clear:], turn)
    u, r = routines.qr(arithmetic.product(a, v, "F"))
    return _sorted(arithmetic, u, arithmetic.to_host(r.diagonal().real), v)


def _by_gram(arithmetic: Arithmetic, a: Any, grading: float) -> Decomposed:
    """The Gram matrix tells singular values apart down to 1e-8 of the largest, as the library does unless it is graded.

    For a graded one, the part of R that lies under the Gram matrix's reach is decomposed in the same way again.
    """
    routines, a = arithmetic.routines, arithmetic.cast(a, arithmetic.wide)
    squares, v = routines.eigh(arithmetic.product(routines.adjoint(a), a))
    columns, squares = arithmetic.product(a, v, "F"), arithmetic.to_host(squares)
    if not (resolved := int((squares > squares[0] / _GRAM_CONDITION**2).sum())):
        raise RejectedError("ours met zeros, or values that are not finite")
    if resolved == len(squares):
        return Decomposed(columns / arithmetic.from_host(values := np.sqrt(squares)), values, v)
    is_graded, rest = grading > LEAST_GRADING, slice(resolved, None)
    u, r = routines.qr(columns if is_graded else arithmetic.cast(columns))
    diagonal = arithmetic.to_host(r.diagonal().real).copy()
    if is_graded:
        share = math.sqrt(max(squares[resolved] / squares[0], unit_roundoff(arithmetic.wide)))
        of_rest = _by_gram(arithmetic, r[rest, rest], grading * share)
        u[:, rest] = arithmetic.product(u[:, rest], arithmetic.cast(of_rest.u, arithmetic.wide))
        v[:, rest], diagonal[rest] = arithmetic.product(v[:, rest], of_rest.v), of_rest.values
    return _sorted(arithmetic, u, diagonal, v)


def _sorted(arithmetic: Arithmetic, q: Any, diagonal: Any, v: Any) -> Decomposed:
    """From a QR factorization of A V whose R is diagonal to within rounding."""
    q *= arithmetic.from_host(np.copysign(1, diagonal))
    order = np.argsort(-abs(diagonal), kind="stable")
    taken = arithmetic.from_host(order)
    return Decomposed(q.T[taken].T, abs(diagonal)[order], v.T[taken].T)
