"""From views to cuBLAS's column-major arguments."""

import itertools
import math
from collections.abc import Iterator

from ...precisions import ComputeType
from ..plans import Factor, Gemm, GemmShape, Matrix
from ..views import View, merge_batches

# A grid's z dimension stops here, and not every cuBLAS kernel splits a longer batch by itself.
MAX_BATCH = 65535


def gemm_steps(
    a: View,
    b: View,
    d: View,
    compute_type: ComputeType,
    alpha: Factor = Factor.ONE,
    beta: Factor = Factor.ZERO,
    c: View | None = None,
    bias: View | None = None,
    scales: tuple[View, View] | None = None,
) -> Iterator[Gemm]:
    """d = alpha * a @ b + beta * (c or d) + bias, for addressable views with one batch shape.

    The longest batch dimension goes to cuBLAS, and any others become separate calls. `scales` are dense, one for each
    row of `a` and one for each column of `b`.
    """
    views = merge_batches([a, b, d, c or d])
    if _is_row_major(d):  # then it is the column-major transpose: d.T = b.T @ a.T
        views = [view.T for view in (views[1], views[0], *views[2:])]
        scales = scales and (scales[1], scales[0])
    batch = views[0].shape[:-2]
    strided = max(range(len(batch)), key=batch.__getitem__, default=None)
    lengths = [MAX_BATCH if axis == strided else 1 for axis in range(len(batch))]
    for starts in itertools.product(*map(range, [0] * len(batch), batch, lengths)):
        part = views
        for axis, (start, length) in enumerate(zip(starts, lengths, strict=True)):
            part = [view.cut(axis, start, start + length) for view in part]
        left, right, result, addend = part
        shape = GemmShape(
            a=_matrix(left, strided),
            b=_matrix(right, strided),
            d=_matrix(result, strided, addend),
            k=left.columns,
            batch=math.prod(result.shape[:-2]),
            input_dtype=a.dtype,
            output_dtype=d.dtype,
            compute_type=compute_type,
            has_bias=bias is not None,
            has_scales=scales is not None,
        )
        yield Gemm(
            shape,
            a=left.address,
            b=right.address,
            c=addend.address,
            d=result.address,
            bias=bias.address if bias else None,
            alpha=alpha,
            beta=beta,
            scales=scales and (scales[0].address, scales[1].address),
        )


def _is_row_major(view: View) -> bool:
    """A vector may fit both ways. It is then taken along its length, where the pitch is free to be aligned."""
    return view.row_pitch is not None and (view.runs_along_rows or view.T.row_pitch is None)


def _matrix(view: View, strided: int | None, c: View | None = None) -> Matrix:
    """The result comes with `c`, which shares its layout and so limits its alignment."""
    transposed = c is None and _is_row_major(view)
    stored = view if transposed else view.T
    size, pitch = view.dtype.itemsize, stored.row_pitch
    assert pitch is not None
    stride = 0 if strided is None or view.shape[strided] == 1 else view.strides[strided]
    if stored.rows == 1 and stride:
        pitch = max(min(pitch, stride // size), stored.columns)
    alignment = math.gcd(view.start_alignment, (c or view).start_alignment, stride)
    return Matrix(stored.columns, stored.rows, pitch, stride // size, alignment, transposed)
