"""Turning a weight's stored form back into values."""

from ...device.launches import Launch
from ...device.plans import PlanBuilder
from ...device.views import EXPONENT, View
from ...dtypes import DType
from .conversions import convert_rows
from .finishing import finish

# Of a weight's values in scratch memory at any one time.
MAX_DEQUANTIZED_BYTES = 208 * 2**20  # with the workspace and some converted rows, 256 MiB


def stored_parts(view: View) -> list[View]:
    """What adds up to a view's values, but for their scales. The first has all that are not finite."""
    if view.packing is None:
        return [view]
    return [view._replace(dtype=view.packing.dtype, offset=view.offset + at, packing=None) for at in view.packing.parts]


def unpack_into(source: View, target: View) -> Launch:
    """The launch that writes one matrix's values. Source and target must both be row-major, or both not."""
    if source.format:
        return convert_rows(source, target) if source.runs_along_rows else convert_rows(source.T, target.T)
    packing, of_rows, of_columns = source.packing, None, None
    if packing and packing.exponents is not None:
        steps = tuple(EXPONENT.itemsize if stride == packing.pitch else 0 for stride in source.strides)
        first = (source.offset - packing.first_row_at) // packing.pitch * EXPONENT.itemsize
        exponents = View(packing.exponents, EXPONENT, source.shape, steps, first)
        of_rows, of_columns = (exponents, None) if steps[0] else (None, exponents)
    return finish(target, stored_parts(source), row_exponents=of_rows, column_exponents=of_columns)


def unpacked(plan: PlanBuilder, source: View, dtype: DType | None = None) -> View:
    """The values of a weight, which may be broadcast, in scratch memory."""
    matrix = source.first_matrix()
    target = plan.reserve_like(matrix, source.dtype if dtype is None else dtype, matrix.rows, matrix.columns, pad=True)
    plan.steps.append(unpack_into(matrix, target))
    return target.broadcast(source.shape)
