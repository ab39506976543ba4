"""The signs that the mathematics leaves free in QR and the SVD. They must not depend on who computed the result."""

import math
from typing import Any

from ..dtypes import F32, F64, unit_roundoff
from .arithmetic import Arithmetic
from .base import RejectedError, probes
from .launches import elimination, run_kernel

_NOISE = 8 * unit_roundoff(F32)  # of a pivot, beside its row


def householder_signs(arithmetic: Arithmetic, top: Any, diagonal: Any) -> Any:
    """In float64, the signs that Householder's method gives R's diagonal, where ours has it positive.

    `top` is the square top of our Q, and `diagonal` the matrix's own. As in LAPACK's `dorhr_col`, each sign is the
    opposite of a pivot's, in an elimination that takes the signs off the diagonal as it goes.
    """
    routines, top = arithmetic.routines, arithmetic.copy(top, "C", F32)
    noise, pivots = _NOISE * routines.largest(top, 1), routines.empty(top, (len(top), 1), "C")
    if arithmetic.device is None:
        for j in range(len(top)):
            pivots[j] = pivot = float(top[j, j])
            top[j + 1 :, j + 1 :] -= top[j + 1 :, j, None] * top[j, j + 1 :] / (pivot + (1 if pivot >= 0 else -1))
    else:
        run_kernel(elimination, routines.arrays, top, pivots)
    pivots = pivots[:, 0]
    # LAPACK counts +0 as positive, and does not reflect a column that has only zeros under its pivot.
    is_clear = (abs(pivots) > noise) | ((pivots == 0) & (1 / diagonal == math.inf))
    if not (is_clear & (abs(pivots) < 1 - _NOISE)).all():
        raise RejectedError("ours could not tell the signs that the library would choose")
    return 2 * arithmetic.cast(pivots < 0, F64) - 1


def with_fixed_signs(arithmetic: Arithmetic, u: Any, vt: Any) -> tuple[Any, Any]:
    """Each of the shorter singular vectors gets a positive product with one fixed random vector.

    A rule by the largest element would be left to rounding wherever two are equal and opposite.
    """
    short = arithmetic.routines.arrays.plain(vt) if len(u) >= vt.shape[1] else arithmetic.routines.adjoint(u)
    products = (short * probes(arithmetic, short.shape[1])[:, 0]).sum(1)
    products += products == 0
    signs = products / abs(products)  # of complex vectors, their phases
    if getattr(u, "requires_grad", False):
        return u * signs, vt * signs.conj()[:, None]
    u *= signs
    vt *= signs.conj()[:, None]
    return u, vt
