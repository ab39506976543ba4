"""A product's views as the Triton kernels take them: with two batch axes, and with addends of three shapes."""

from collections.abc import Collection, Mapping

from ...device.views import View
from ...dtypes import F32, DType


def axis_to_loop_over(view: View) -> int | None:
    """The shortest batch axis, if there are more than the two that one launch takes."""
    axes = [axis for axis, size in enumerate(view.shape[:-2]) if size > 1]
    return min(axes, key=view.shape.__getitem__) if len(axes) > 2 else None


def with_two_batch_axes(view: View) -> View:
    """It drops and adds axes of size 1."""
    kept = [(size, stride) for size, stride in zip(view.shape[:-2], view.strides, strict=False) if size > 1]
    sizes, strides = zip(*[(1, 0), (1, 0), *kept][-2:], strict=True)
    return view._replace(shape=(*sizes, *view.shape[-2:]), strides=(*strides, *view.strides[-2:]))


def addend_shape(view: View | None, dtypes: Collection[DType] = (F32,)) -> str | None:
    """How a kernel that reads these types reads it. None if it cannot, and empty if there is none."""
    if view is None:
        return ""
    if view.dtype not in dtypes:
        return None
    if view.columns == 1 or view.strides[-1] == 0:
        return "column"
    return None if view.strides[-1] != view.dtype.itemsize else "matrix" if view.strides[-2] else "row"


def element_strides(views: Mapping[str, View | None]) -> dict[str, int]:
    """Such as `out_outer`, `out_inner` and `out_row`, counted in elements."""
    return {
        f"{name}_{axis}": view.strides[place] // view.dtype.itemsize if view else 0
        for name, view in views.items()
        for place, axis in enumerate(("outer", "inner", "row"))
    }


def allows_groups(unit: int, out: View, *addends: View | None) -> bool:
    """Whether the rows of `out`, and of each addend that is a matrix, consist of aligned groups of `unit` values."""
    matrices = [out, *(x for x in addends if x and addend_shape(x, [x.dtype]) == "matrix")]
    return out.columns % unit == 0 and all(
        x.allows_vectors() and (x.rows == 1 or x.strides[-2] % (unit * x.dtype.itemsize) == 0) for x in matrices
    )
