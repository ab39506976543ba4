"""The plans that measure a result's error in O(n^2): out @ V beside a @ (b @ V), for a few random vectors V."""

from ...device.plans import Plan, PlanBuilder
from ...device.views import Slot, View, dense_view, round_up, runs
from ...dtypes import F32, F64, DType, complex_of, is_complex
from ...precisions import PROBES, SKETCHED_ROUNDS
from ...specs import Shape
from ..passes import unpacking
from ..passes.finishing import finish
from ..product import Product
from .launches import PLANES, apply_probes, compare_probes, seed_probes

TOTALS = dense_view(Slot.TOTALS, F64, (1, PROBES + 4))


def check_plan(product: Product, sketch: View | None, careful: bool, round: int) -> Plan:
    """It fills TOTALS. A careful check works in FP64 and leaves out the columns that inputs make non-finite.

    The other works in FP32, also on FP64 values. Those beyond its range leave it without a verdict.

    `sketch` is the original of a prepared `b` times each round's vectors.
    """
    plan, (a, b, out, c, bias) = PlanBuilder(), product[:5]
    dtype = F64 if careful else F32
    dtype = complex_of(dtype) if is_complex(out.dtype) else dtype
    batch = out.shape[:-2]
    own_vectors = _reserve_planes(plan, dtype, batch if careful else (1,) * len(batch), round_up(out.columns, 8))
    vectors = own_vectors.broadcast((*batch, *own_vectors.shape[-2:]))
    c, bias = (view and (view if view.strides[-2] else view.resized(1, view.columns)) for view in (c, bias))

    first_sum = plan.scratch_in_use
    of_out = _reserve_sums(plan, out, vectors)
    of_b = _reserve_sums(plan, b, vectors._replace(strides=(0,) * len(vectors.shape)) if sketch else vectors)
    of_product = _reserve_sums(plan, a, of_b)
    of_c, of_bias = (view and _reserve_sums(plan, view, vectors) for view in (c, bias))
    running = plan.reserve(F64, (1, TOTALS.columns + 1))
    plan.steps.append(seed_probes(own_vectors, round, of_out, plan.scratch_in_use - first_sum))

    if careful:
        # A sketch was made with the weight's own columns left out, and no others.
        rows_for_all = [] if sketch else [view for view in (c, bias) if view and view.rows == 1]
        plan.steps += [apply_probes(unpacking.stored_parts(x)[0], vectors, None) for x in (b, *rows_for_all)]
    for x, sums in ((out, of_out), (c, of_c), (bias, of_bias), (None if sketch else b, of_b)):
        if x and sums:
            _apply(plan, x, vectors, sums, masked=careful)
    if sketch:
        plan.steps.append(finish(of_b.first_matrix(), [sketch.cut(0, round, round + 1).first_matrix()]))
    _apply(plan, a, of_b, of_product, masked=False)
    of_c, of_bias = (view and view.broadcast(of_out.shape) for view in (of_c, of_bias))
    plan.steps.append(compare_probes(of_out, of_product, of_c, of_bias, running, TOTALS))
    return plan.build()


def sketch_shape(n: int, k: int) -> Shape:
    """An (n, k) weight's sketch is one FP64 array: the planes for `x @ w.T`, and beside them those for `x @ w`."""
    return SKETCHED_ROUNDS, PLANES, round_up(k, 8) + round_up(n, 8)


def sketch_view(n: int, k: int, along_rows: bool) -> View:
    start, length = (0, k) if along_rows else (round_up(k, 8), n)
    return dense_view(Slot.SKETCH, F64, sketch_shape(n, k)).cut(-1, start, start + length)


def add_sketching(plan: PlanBuilder, weight: View) -> None:
    """Fill slot SKETCH from a dense (n, k) view."""
    whole = dense_view(Slot.SKETCH, F64, sketch_shape(*weight.shape))
    cleared_bytes = whole.shape[0] * whole.strides[0]
    for along_rows, b in ((True, weight.T), (False, weight)):
        vectors = _reserve_planes(plan, F64, (), round_up(b.columns, 8))
        for round in range(SKETCHED_ROUNDS):
            sums = sketch_view(weight.rows, weight.columns, along_rows).cut(0, round, round + 1).first_matrix()
            plan.steps.append(seed_probes(vectors, round, whole, cleared_bytes))
            plan.steps += [apply_probes(b, vectors, None), apply_probes(b, vectors, sums, masked=True)]
            cleared_bytes = 0


def _reserve_planes(plan: PlanBuilder, dtype: DType, batch: Shape, length: int) -> View:
    return plan.reserve(dtype, (*batch, PLANES, length), round_up(length, 8))


def _reserve_sums(plan: PlanBuilder, x: View, vectors: View) -> View:
    """Room for x @ vectors. Matrices of a batch that repeat both share it."""
    sizes = zip(x.without_repeats().shape[:-2], vectors.without_repeats().shape, strict=False)
    planes = _reserve_planes(plan, vectors.dtype, tuple(max(pair) for pair in sizes), x.rows)
    return planes.broadcast((*x.shape[:-2], PLANES, x.rows))


def _apply(plan: PlanBuilder, x: View, vectors: View, sums: View, masked: bool) -> None:
    batch = sums.without_repeats().shape[:-2]
    x, vectors, sums = (view._replace(shape=(*batch, *view.shape[-2:])) for view in (x, vectors, sums))
    if x.packing is None:
        plan.steps.append(apply_probes(x, vectors, sums, masked))
        return
    in_use, row_bytes = plan.scratch_in_use, round_up(x.columns, 64) * x.dtype.itemsize
    for start, stop in runs(x.rows, max(unpacking.MAX_DEQUANTIZED_BYTES // row_bytes // 64, 1) * 64):
        values = unpacking.unpacked(plan, x.cut(-2, start, stop))
        plan.steps.append(apply_probes(values, vectors, sums.cut(-1, start, stop), masked))
        plan.scratch_in_use = in_use
