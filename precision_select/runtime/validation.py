"""Checking a call's arrays against each other, and describing the product to the policies."""

import functools
import math
from typing import Any, NamedTuple

from ..algorithms.problem import Operand, Problem
from ..arrays.base import NUMPY, Library, Signature
from ..device.views import Slot
from ..dtypes import F32, DType, is_complex, parse_dtype, promote
from ..errors import BadTypeError, BadValueError, MismatchError, must_be
from ..formats import Format
from ..specs import Geometry, Shape, Spec, broadcasts_to, product_geometry, swap_last
from ..weights.encoding import Encoding
from .operands import Operands


class Signatures(NamedTuple):
    """The signatures of a call's arrays. In `linear`, `b` is the weight, not yet transposed."""

    a: Signature | Spec
    b: Signature | Spec
    c: Signature | None = None
    bias: Signature | None = None
    out: Signature | None = None
    linear: bool = False

    @property
    def named(self) -> dict[str, Signature]:
        """The arrays and weights, by the names that the caller knows."""
        names = ("x", "w") if self.linear else ("a", "b")
        given = zip((*names, "c", "bias", "out"), (self.a, self.b, self.c, self.bias, self.out), strict=True)
        return {name: signature for name, signature in given if isinstance(signature, Signature)}


class Validated(NamedTuple):
    """What validating a call has found out."""

    geometry: Geometry
    problem: Problem
    library: Library  # of the result
    device: int | None  # None for the host, and for specs alone
    swapped: bool  # the weight is on the left, so `problem` describes the transposed product
    encoding: Encoding | None  # of that weight, or of the one on the right
    along_rows: bool  # K runs along that weight's stored rows
    scaled_weights: tuple[Slot, ...]
    weights_with_factor: tuple[Slot, ...]

    def whole_alpha(self, operands: Operands) -> complex:
        """The call's alpha, times its weights' factors."""
        factors = (getattr(operands, slot)._factors[0] for slot in self.weights_with_factor)
        return math.prod(factors, start=operands.alpha)

    @property
    def weight_slot(self) -> Slot:
        return Slot.A if self.swapped else Slot.B

    @property
    def is_sketched(self) -> bool:
        """Whether a check compares with the sketch that a prepared weight kept of its original."""
        return self.encoding is not None and self.encoding.sketched


def encoding_of(operand: Signature | Spec) -> Encoding | None:
    return operand.detail if isinstance(operand, Signature) and isinstance(operand.detail, Encoding) else None


def validate(signatures: Signatures, requested_dtype: DType | None) -> Validated:
    named = signatures.named
    library, device = common_place(named)
    dtypes = {name: parse_dtype(signature.dtype, f"the dtype of {name}") for name, signature in named.items()}
    geometry = _geometry(signatures)
    a_type, b_type = _operand_type(signatures.a), _operand_type(signatures.b)
    dense = [found for found in (a_type, b_type) if not isinstance(found, Format)]
    out_dtype = result_dtype(dense or [F32], dtypes.get("out"), requested_dtype)
    _check_addends(signatures, geometry, dtypes, out_dtype)

    a, b = (Operand(t, math.prod(x.shape[:-2])) for t, x in ((a_type, signatures.a), (b_type, signatures.b)))
    m, n = geometry.m, geometry.n
    swapped = is_encoded(signatures.a) and not is_encoded(signatures.b)
    if swapped:
        a, b, m, n = b, a, n, m
    elif isinstance(a_type, Format):
        a = Operand(F32)  # of two weights, the left one is dequantized first
    encoding = encoding_of(signatures.a if swapped else signatures.b)
    along_rows = encoding is None or encoding.transposed != (swapped or signatures.linear)
    if isinstance(b.type, Format) and encoding is None:
        b.type.check_row(geometry.k, "a quantized Spec")
    may_fuse = along_rows and (swapped or not is_encoded(signatures.a))
    problem = Problem(a, b, math.prod(geometry.batch), m, n, geometry.k, out_dtype, may_fuse)
    if not (signatures.linear or problem.is_quantized or encoding_of(signatures.a) or encoding_of(signatures.b)):
        problem = problem._replace(may_centre=True)
    encodings = {Slot.A: encoding_of(signatures.a), Slot.B: encoding_of(signatures.b)}
    scaled = tuple(slot for slot, found in encodings.items() if found and found.scaled)
    with_factor = tuple(slot for slot, found in encodings.items() if found and found.has_factor)
    return Validated(geometry, problem, library, device, swapped, encoding, along_rows, scaled, with_factor)


def is_encoded(operand: Signature | Spec) -> bool:
    """Whether it is a prepared or a quantized weight."""
    encoding = encoding_of(operand)
    return isinstance(_operand_type(operand), Format) or (encoding is not None and encoding.prepared is not None)


def _operand_type(operand: Signature | Spec) -> DType | Format:
    if isinstance(operand, Spec):
        return operand.dtype
    encoding = encoding_of(operand)
    return encoding.type if encoding else parse_dtype(operand.dtype, "the dtype")


def common_place(named: dict[str, Signature]) -> tuple[Library, int | None]:
    if not named:
        return NUMPY, None
    arrays = {name: signature for name, signature in named.items() if not encoding_of(signature)}
    first_name, first = next(iter((arrays or named).items()))
    for name, other in named.items():
        is_weight = name not in arrays
        if is_weight and name in ("c", "bias", "out"):
            raise BadTypeError(f"{name} must be an array; got a Weight")
        if other.device != first.device or not (is_weight or other.library is first.library):
            error = BadTypeError if other.library is not first.library else MismatchError
            advice = (
                "move the Weight with its to(device), or pass device= to load_gguf"
                if is_weight
                else "move it with cupy.asarray (inside `with cupy.cuda.Device(n)`), cupy.asnumpy, "
                "torch.as_tensor or Tensor.to"
            )
            raise error(f"{name} must be where {first_name} is ({_place(first)}); got {_place(other)}: {advice}")
    return first.library, first.device


def _place(signature: Signature) -> str:
    return f"{signature.library.name} on {'the host' if signature.device is None else f'GPU {signature.device}'}"


def _geometry(signatures: Signatures) -> Geometry:
    a, b = signatures.a.shape, signatures.b.shape
    for name, signature in signatures.named.items():
        if encoding_of(signature) and len(signature.shape) != 2:
            accepted = f"one weight, such as {name}[0] of a stack of experts"
            raise MismatchError(f"{name} must be {accepted}; got a stack of shape {signature.shape}")
    if not signatures.linear:
        return product_geometry(a, b)
    if len(b) != 2:
        raise MismatchError(must_be("the shape of w", "(n, k)", b))
    if not a or a[-1] != b[1]:
        raise MismatchError(must_be("the shape of x", f"(..., {b[1]}), as w has shape {b}", a))
    return product_geometry(a, swap_last(b))


def result_dtype(of_operands: list[DType], of_out: DType | None, requested: DType | None) -> DType:
    natural = functools.reduce(promote, of_operands)
    dtype = natural if of_out is None else of_out
    if requested is not None:
        dtype = requested
        if of_out is not None and dtype != of_out:
            raise BadTypeError(f"out_dtype must be the dtype of out, {of_out.name}; got {dtype.name}")
    if is_complex(natural) and not is_complex(dtype):
        name = "out_dtype" if of_out is None else "the dtype of out"
        raise BadTypeError(f"{name} must be complex, as an operand is; got {dtype.name}")
    return dtype


def _check_addends(signatures: Signatures, geometry: Geometry, dtypes: dict[str, DType], out_dtype: DType) -> None:
    for name in ("c", "bias"):
        if name in dtypes and is_complex(dtypes[name]) and not is_complex(out_dtype):
            raise BadTypeError(f"the dtype of {name} must be real, as the result is; got {dtypes[name].name}")
    result: Shape = geometry.result
    if signatures.c and not broadcasts_to(signatures.c.shape, result):
        raise MismatchError(must_be("the shape of c", f"one that broadcasts to {result}", signatures.c.shape))
    if signatures.bias and signatures.bias.shape != (geometry.n,):
        raise MismatchError(must_be("the shape of bias", str((geometry.n,)), signatures.bias.shape))
    if signatures.out:
        check_out(signatures.out, result)


def check_out(out: Signature, result: Shape) -> None:
    if out.shape != result:
        raise MismatchError(must_be("the shape of out", str(result), out.shape))
    if 0 not in result and any(stride == 0 and size > 1 for stride, size in zip(out.strides, result, strict=False)):
        raise MismatchError(must_be("out", "an array of its own, not a broadcast view", f"strides {out.strides}"))


def check_writable(library: Library, out: Any) -> None:
    """Raise unless an array on the host can be written."""
    if not library.is_writable(out):
        raise BadValueError("out must be writable; got a read-only or broadcast array")
