"""The values of one call, and what its route depends on beside their shapes, types and layouts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..arrays import is_deterministic
from ..arrays.base import SignatureKey, parse_signature
from ..caches import cached
from ..device.views import Addresses
from ..dtypes import find_dtype
from ..weights.encoding import Encoding


@dataclass(slots=True)  # every call makes one, and this is faster to make and to read than a NamedTuple
class Operands:
    """out = alpha * a @ b + beta * c + bias. The arrays' fields have the names of their slots."""

    a: Any
    b: Any
    c: Any = None
    bias: Any = None
    out: Any = None
    alpha: complex = 1.0
    beta: complex = 1.0
    linear: bool = False  # `b` is a weight of shape (n, k), to be transposed

    def without_out(self) -> "Operands":
        return Operands(self.a, self.b, self.c, self.bias, None, self.alpha, self.beta, self.linear)

    @property
    def inputs(self) -> tuple[Any, Any, Any, Any]:
        return self.a, self.b, self.c, self.bias

    @property
    def arrays(self) -> list[Any]:
        """The inputs and `out`, as far as they are given."""
        return [x for x in (self.a, self.b, self.c, self.bias, self.out) if x is not None]


class Overlaps(NamedTuple):
    inputs: frozenset[str] = frozenset()  # those that share memory with `out`
    c_is_out: bool = False  # both are the very same elements, which is no hazard


NO_OVERLAPS = Overlaps()


class Flags(NamedTuple):
    """What a route depends on that no array's signature shows."""

    has_alpha: bool = False
    alpha_is_zero: bool = False
    beta_is_zero: bool = False  # as in BLAS, c may then hold anything
    has_complex_factor: bool = False
    overlaps: Overlaps = NO_OVERLAPS
    share_start: bool = False  # `a` and `b` have one address, so they may be an array and its transpose
    is_deterministic: bool = False  # then no timing counts


NO_FLAGS = Flags()


def flags_of(alpha: complex, beta: complex, overlaps: Overlaps = NO_OVERLAPS, share_start: bool = False) -> Flags:
    has_complex_factor = complex in (type(alpha), type(beta))
    return Flags(alpha != 1, alpha == 0, beta == 0, has_complex_factor, overlaps, share_start, is_deterministic())


def find_overlaps(inputs: Mapping[str, SignatureKey | None], out: SignatureKey, addresses: Addresses) -> Overlaps:
    out_at, (out_start, out_end) = addresses["out"], _span(out)
    overlapped, c_is_out = [], False
    for slot, key in inputs.items():
        if key is None:
            continue
        if (at := addresses[slot]) == out_at != 0 and slot == "c" and key == out:
            c_is_out = True
            continue
        start, end = _span(key)
        if start < end and at + start < out_at + out_end and out_at + out_start < at + end and out_start < out_end:
            overlapped.append(slot)
    return Overlaps(frozenset(overlapped), c_is_out) if overlapped or c_is_out else NO_OVERLAPS


@cached()
def _span(key: SignatureKey) -> tuple[int, int]:
    """The first byte and the end of an array on a GPU, counted from its address. It is empty for anything else."""
    signature = parse_signature(key)
    dtype = find_dtype(signature.dtype)
    if signature.device is None or isinstance(signature.detail, Encoding) or dtype is None or 0 in signature.shape:
        return 0, 0
    axes = signature.detail or (signature.shape, signature.strides)
    reaches = [(size - 1) * stride for size, stride in zip(*axes, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + dtype.itemsize
