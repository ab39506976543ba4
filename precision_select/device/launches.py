"""A kernel launch, as plain data."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ..dtypes import C32, F8, SHORT_NAMES, DType
from ..specs import Shape
from .views import EXPONENT, TERMS, Address, Slot, View, merge_batches

THREADS = 256
# Gives a dense temporary.
Reserve: TypeAlias = Callable[[DType, Shape], View]

_TYPE_NAMES = {**SHORT_NAMES, F8: "f8", EXPONENT: "int", TERMS: "Terms", C32: "Complex<f16>"}
_NOWHERE = Address(Slot.SCRATCH, 0)


class Kernel(NamedTuple):
    """The compiler checks `views` against the file's enum of views, and `settings` against its `Settings`."""

    file: str
    entry: str
    macros: tuple[tuple[str, str], ...]
    views: tuple[str, ...]
    settings: tuple[str, ...]


class Extent(NamedTuple):
    x: int
    y: int = 1
    z: int = 1


_USUAL_BLOCK = Extent(THREADS)


class Launch(NamedTuple):
    """From `starts` on, these are the fields of `Arguments` in kernels/arguments.cuh."""

    kernel: Kernel
    grid: Extent
    block: Extent
    shared_bytes: int
    starts: tuple[Address, ...]
    shape: Shape
    strides: Shape
    settings: tuple[int, ...]


def launch(
    file: str,
    *,
    entry: str | None = None,
    grid: Extent,
    block: Extent = _USUAL_BLOCK,
    shared_bytes: int = 0,
    shape: Shape,
    views: Mapping[str, View | None],
    settings: Mapping[str, int],
    macros: Mapping[str, object],
) -> Launch:
    """`views` and `settings` go by their names in the kernel's source, and in its order."""
    of_foldings, foldings = _foldings(list(views.values()))
    defined = tuple((macro, str(value)) for macro, value in {"RANK": len(shape) - 2, **of_foldings, **macros}.items())
    return Launch(
        Kernel(f"{file}.cu", entry or file, defined, tuple(views), tuple(settings)),
        grid,
        block,
        shared_bytes,
        tuple(view.address if view else _NOWHERE for view in views.values()),
        shape,
        tuple(stride for view in views.values() for stride in (view.strides if view else [0] * len(shape))),
        (*settings.values(), *foldings),
    )


def _foldings(views: list[View | None]) -> tuple[dict[str, int], list[int]]:
    """The macros and the numbers for `foldings` in kernels/arguments.cuh."""
    folded = {place: view.folding for place, view in enumerate(views) if view and view.folding}
    if not folded:
        return {}, []
    count, numbers = max(len(folding.sizes) for folding in folded.values()), []
    for place, view in enumerate(views[: max(folded) + 1]):
        axes = list(zip(*folded[place], strict=True))[::-1] if place in folded else []
        numbers.append(view.offset if view else 0)
        for size, stride in axes + [(1, 0)] * (count - len(axes)):
            shift = 31 + (size - 1).bit_length()  # so a multiplication divides any index below 2^31
            numbers += size, 2**shift // size + 1, shift, stride
    return {"FOLDED": sum(1 << place for place in folded), "FOLDED_AXES": count}, numbers


def merged(**views: View | None) -> tuple[dict[str, View | None], Shape]:
    """The views with as few batch dimensions as they allow, and those dimensions."""
    present: Sequence[View] = merge_batches([view for view in views.values() if view])
    remaining = iter(present)
    return {name: view and next(remaining) for name, view in views.items()}, present[0].shape[:-2]


def type_name(dtype: DType) -> str:
    if dtype not in _TYPE_NAMES:
        raise NotImplementedError(f"the kernels do not know the type {dtype}")
    return _TYPE_NAMES[dtype]


def source_name(view: View) -> str:
    """The struct of kernels/sources.cuh that reads this view."""
    if view.format:
        return f"Blocks<{view.format.name}>"
    return f"Dense<{type_name(view.dtype)}, {int(view.allows_vectors())}>"


def team_size(wanted: int, largest: int) -> int:
    return min(1 << (wanted - 1).bit_length(), largest)
