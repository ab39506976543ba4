"""The products, the decision alone, and a weight prepared for one.

All take these keywords:

op         a name for the operation, which built-in requirements and override patterns match
require    "f32_accumulate", "f32" or "f64": a floor under the precision
tolerance  the relative error to stay within, in the fastest precision that does
precision  a name, a `Precision` or an earlier `Decision`; "accurate", for the accuracy of the operands' own type;
           or "fastest", to let the tolerance alone decide
gpu        decide as if on this card: a class, a model or a `Gpu`
out_dtype  the result's type, if not NumPy's promotion of the operands'
check      whether a result with a tolerance is measured, and redone if it missed; that waits for the GPU
"""

from typing import Any

from .hardware.gpu import Gpu
from .policies.decisions import Decision
from .runtime import lookup, preparing
from .runtime.front_ends import contract, multiply
from .runtime.lookup import parse_factor
from .runtime.operands import Operands
from .runtime.settings.options import Keywords
from .weights.weight import Weight


def matmul(
    a: Any,
    b: Any,
    out: Any = None,
    *,
    op: str | None = None,
    require: str | None = None,
    tolerance: float | None = None,
    precision: str | Decision | None = None,
    gpu: Gpu | str | None = None,
    out_dtype: Any = None,
    check: bool = True,
) -> Any:
    """`a @ b`, by NumPy's rules for shapes. By default float32 runs in the card's 16 bits, at an error of about 2e-3.

    - `precision`: a name, a `Precision` or an earlier `Decision`. `"accurate"` keeps the operands' own accuracy,
      `"fastest"` lets the tolerance alone decide, and `"auto"` is the same as none.
    - `tolerance`: a relative error to stay within, which is measured. With `check=False` an estimate is trusted, and
      the call never waits for the GPU.
    - `require`: the minimum precision, `"f32_accumulate"`, `"f32"` or `"f64"`.
    - `op`: a name, which override patterns and built-in minimums match.
    - `gpu`: decide as if on this card.
    - `out_dtype`: by default NumPy's promotion, where float16 with bfloat16 is float32.
    - `out`: the array to write, in any layout. It may overlap an input.
    """
    return multiply(Operands(a, b, None, None, out), Keywords(op, require, tolerance, precision, gpu, out_dtype, check))


def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: complex = 1.0,
    beta: complex = 1.0,
    out: Any = None,
    op: str | None = None,
    require: str | None = None,
    tolerance: float | None = None,
    precision: str | Decision | None = None,
    gpu: Gpu | str | None = None,
    out_dtype: Any = None,
    check: bool = True,
) -> Any:
    """`alpha * a @ b + beta * c`. `c` is broadcast, not read if beta is 0, and written only as `out=c`."""
    alpha, beta = parse_factor(alpha, "alpha"), parse_factor(beta, "beta")
    return multiply(
        Operands(a, b, c, None, out, alpha, beta), Keywords(op, require, tolerance, precision, gpu, out_dtype, check)
    )


def linear(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    out: Any = None,
    op: str | None = None,
    require: str | None = None,
    tolerance: float | None = None,
    precision: str | Decision | None = None,
    gpu: Gpu | str | None = None,
    out_dtype: Any = None,
    check: bool = True,
) -> Any:
    """`x @ w.T + bias`, for x of shape (..., k), an array or `Weight` w of shape (n, k) and a bias of shape (n,)."""
    operands = Operands(x, w, None, bias, out, 1.0, 1.0, True)
    return multiply(operands, Keywords(op, require, tolerance, precision, gpu, out_dtype, check))


def einsum(
    *operands: Any,
    out: Any = None,
    op: str | None = None,
    require: str | None = None,
    tolerance: float | None = None,
    precision: str | Decision | None = None,
    gpu: Gpu | str | None = None,
    out_dtype: Any = None,
    check: bool = True,
) -> Any:
    """Like `numpy.einsum`, with subscripts or sublists. It multiplies the operands in pairs, in an efficient order.

    A tolerance is shared among those products, and measured on the whole result too.
    """
    return contract("einsum", operands, out, Keywords(op, require, tolerance, precision, gpu, out_dtype, check))


def tensordot(
    a: Any,
    b: Any,
    axes: Any = 2,
    *,
    out: Any = None,
    op: str | None = None,
    require: str | None = None,
    tolerance: float | None = None,
    precision: str | Decision | None = None,
    gpu: Gpu | str | None = None,
    out_dtype: Any = None,
    check: bool = True,
) -> Any:
    """numpy.tensordot: the sum over the last `axes` of a and the first of b, or over a pair of lists of axes."""
    return contract("tensordot", (a, b, axes), out, Keywords(op, require, tolerance, precision, gpu, out_dtype, check))


def select(
    a: Any,
    b: Any,
    *,
    op: str | None = None,
    require: str | None = None,
    tolerance: float | None = None,
    precision: str | Decision | None = None,
    gpu: Gpu | str | None = None,
    out_dtype: Any = None,
    check: bool = True,
) -> Decision:
    """Return the `Decision` that `matmul` would start with. Nothing runs, and no GPU is needed."""
    return lookup.select(a, b, Keywords(op, require, tolerance, precision, gpu, out_dtype, check))


def prepare(
    array: Any,
    *,
    op: str | None = None,
    require: str | None = None,
    tolerance: float | None = None,
    precision: str | Decision | None = None,
    gpu: Gpu | str | None = None,
    out_dtype: Any = None,
) -> Weight:
    """Convert, pad and scale a dense (n, k) weight once, for the precision that `select`'s keywords give.

    The weight keeps no reference to `array`. `out_dtype` only tells `tolerance` what the results will be.
    """
    return preparing.prepare(array, Keywords(op, require, tolerance, precision, gpu, out_dtype))
