"""INT8 GEMMs on a cuBLAS that has faults in them, as every release of CUDA 13.0 does.

The first gives wrong results (CUB-8874). The later ones refuse some batches, and widths over 65,536 (5541380). NVIDIA
names no shapes or cards for either, so we go by what the library does and not by its version.
"""

from collections.abc import Callable, Iterator

from ..enqueue import Enqueue
from ..plans import Gemm
from ..views import Address, Addresses
from .interface import RefusedError

_WIDEST = 2**15
_NOT_SUPPORTED = 15  # cublasStatus_t


def divisible(step: Gemm, bind: Callable[[Gemm], Enqueue]) -> Enqueue:
    """The step, or smaller ones in its place once cuBLAS has refused it: now, or when it first runs."""

    def in_parts(refusal: Exception) -> list[Enqueue]:
        if not (parts := [*_narrower(step)] or [*_unbatched(step)]):
            raise refusal
        return [divisible(part, bind) for part in parts]

    whole: Enqueue | None = None
    try:
        whole, parts = bind(step), []
    except RefusedError as refusal:
        parts = in_parts(refusal)

    def enqueue(addresses: Addresses, stream: int, alpha: complex, beta: complex) -> None:
        nonlocal parts
        if whole and not parts:
            try:
                return whole(addresses, stream, alpha, beta)
            except Exception as error:  # each binding has a type of its own
                if getattr(error, "status", None) != _NOT_SUPPORTED:
                    raise
                parts = in_parts(error)
        for part in parts:
            part(addresses, stream, alpha, beta)

    return enqueue


def _narrower(step: Gemm) -> Iterator[Gemm]:
    """Both operands have K down their columns, so a cut of the result is a cut of their columns."""
    shape, (a, b, d) = step.shape, step.shape[:3]
    for row in range(0, d.rows, _WIDEST) if max(d.rows, d.columns) > _WIDEST else ():
        for column in range(0, d.columns, _WIDEST):
            rows, columns = min(d.rows - row, _WIDEST), min(d.columns - column, _WIDEST)
            cut = shape._replace(
                a=a._replace(columns=rows), b=b._replace(columns=columns), d=d._replace(rows=rows, columns=columns)
            )
            yield _moved(step._replace(shape=cut), row * a.ld, column * b.ld, row + column * d.ld)


def _unbatched(step: Gemm) -> Iterator[Gemm]:
    shape, (a, b, d) = step.shape, step.shape[:3]
    single = shape._replace(a=a._replace(stride=0), b=b._replace(stride=0), d=d._replace(stride=0), batch=1)
    for index in range(shape.batch) if shape.batch > 1 else ():
        yield _moved(step._replace(shape=single), index * a.stride, index * b.stride, index * d.stride)


def _moved(step: Gemm, in_a: int, in_b: int, in_d: int) -> Gemm:
    """By so many elements. Cuts and strides are multiples of the matrices' alignments, which therefore stay."""
    a, b, d = (Address(at.slot, at.offset + size) for at, size in ((step.a, in_a), (step.b, in_b), (step.d, 4 * in_d)))
    return step._replace(a=a, b=b, c=d, d=d)
