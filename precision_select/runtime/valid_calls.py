"""A call that has been validated. Calls that differ only in M share one, as when a model gets a longer sequence."""

import functools
from typing import Any

from ..algorithms.product import Product
from ..arrays.base import Signature
from ..device.symbolic import ForAnySize
from ..dtypes import working_dtype
from ..hardware.devices import require_gpu
from ..precisions import FEW_ROWS, MOST_FUSED_ROWS
from ..specs import Shape
from .operands import NO_OVERLAPS, Flags
from .product_views import product_of
from .requests import chooser_for
from .settings.options import Options
from .validation import Signatures, Validated, encoding_of, validate


class ValidCall:
    """With `any_rows` it stands for every M. Those share all but the arithmetic of deciding and planning."""

    def __init__(
        self, signatures: Signatures, validated: Validated, flags: Flags, options: Options, any_rows: bool = False
    ) -> None:
        if validated.device is not None:
            require_gpu("a product of GPU arrays")
        self.signatures, self.validated, self.flags, self.options = signatures, validated, flags, options
        self.any_rows, self.symbolic_plans = any_rows, dict[object, ForAnySize[Any]]()
        self.chooser = chooser_for(
            validated.problem, validated.device, options, validated.encoding, library=validated.library
        )

    @functools.cached_property
    def without_addends(self) -> "ValidCall":
        """The same call with no `c`, bias or `out`, and with a result in FP32 at least."""
        signatures = self.signatures._replace(c=None, bias=None, out=None)
        validated = validate(signatures, working_dtype(self.validated.problem.out_dtype))
        return ValidCall(signatures, validated, self.flags, self.options, self.any_rows)

    def result_shape(self, rows: int) -> Shape:
        result = self.validated.geometry.result
        return (*result[:-2], rows, result[-1]) if self.any_rows else result

    def signatures_for(self, rows: int) -> Signatures:
        return with_rows(self.signatures, rows) if self.any_rows else self.signatures

    def product(self, rows: int, ignores_out: bool, as_values: bool) -> Product:
        """As the planner sees it. `rows` may be a symbol."""
        signatures, validated, flags = self.signatures_for(rows), self.validated, self.flags
        if self.any_rows:
            validated = validated._replace(geometry=validated.geometry._replace(m=rows, result=self.result_shape(rows)))
        if ignores_out:
            signatures, flags = signatures._replace(out=None), flags._replace(overlaps=NO_OVERLAPS)
        return product_of(signatures, validated, flags, as_values, self.chooser.request.problem.may_centre)


def nominal_rows(signatures: Signatures) -> int:
    """The least M that `varying_rows` finds, which stands for them all."""
    encoding = encoding_of(signatures.b)
    return (MOST_FUSED_ROWS if encoding and encoding.is_quantized else FEW_ROWS) + 1


def varying_rows(signatures: Signatures) -> int | None:
    """M, if the call multiplies more than a few evenly spaced rows on a GPU by one matrix."""
    a, b, bias = signatures.a, signatures.b, signatures.bias
    assert isinstance(a, Signature) and isinstance(b, Signature)
    if a.device is None or len(a.shape) < 2 or len(b.shape) != 2 or (rows := a.shape[-2]) < nominal_rows(signatures):
        return None
    if a.detail or (bias and bias.detail) or not _is_stacked(a):
        return None
    for other in (signatures.c, signatures.out):
        if other and (other.detail or (_has_rows(other) and (other.shape[-2] != rows or not _is_stacked(other)))):
            return None
    return rows


def with_rows(signatures: Signatures, rows: int) -> Signatures:
    """The signatures with another M, for a call in which `varying_rows` found one."""
    a, c, out = signatures.a, signatures.c, signatures.out
    assert isinstance(a, Signature)
    return signatures._replace(a=_resized(a, rows), c=c and _resized(c, rows), out=out and _resized(out, rows))


def _has_rows(signature: Signature) -> bool:
    return len(signature.shape) > 1 and signature.shape[-2] != 1


def _is_stacked(signature: Signature) -> bool:
    """Whether rows are the outer axis, and each matrix starts where the one before it ends."""
    shape, strides = signature.shape, signature.strides
    step = shape[-2] * strides[-2]
    for axis in range(len(shape) - 3, -1, -1):
        if shape[axis] > 1 and strides[axis] != step:
            return False
        step *= shape[axis]
    return strides[-2] >= strides[-1] > 0


def _resized(signature: Signature, rows: int) -> Signature:
    if not _has_rows(signature):
        return signature
    shape, strides = (*signature.shape[:-2], rows, signature.shape[-1]), signature.strides[-2:]
    for size in shape[-2:0:-1]:
        strides = (size * strides[0], *strides)
    return signature._replace(shape=shape, strides=strides)
