"""The two plans of `split_tf32`.

cuBLAS multiplies large matrices fastest, but needs split copies of them. Our own kernel needs none, and so wins where
a product is thin, small or has a long K.
"""

import itertools
import math

from ...device.blas.gemms import gemm_steps
from ...device.plans import Factor, Plan, PlanBuilder, padded_pitch
from ...device.views import View, ceil_div, round_up, runs
from ...dtypes import BF16, C64, F32, DType, is_complex
from ...hardware.gpu import most_shared_bytes
from ...precisions import TRAITS, ComputeType, Precision
from ..passes import staging, unpacking
from ..passes.centring import TAIL_LENGTH, find_centres
from ..passes.finishing import mirror
from ..passes.staging import Side, add_finish, without_hazards
from ..passes.symmetry import add_symmetric, lower_blocks
from ..product import Product, Target, fuses_addends
from .launches import SplitTiling, split_product, split_values

_LARGEST_FOR_CUBLAS = 2**28  # it counts in 32 bits, and a complex value's cross terms take four places

_LARGE, _SMALL = SplitTiling(128, 128, 2), SplitTiling(64, 64, 4)
_SMALL_TILE_SLOWDOWN = 1.2
_IDLE_SHARE = 0.4  # of a block's time, that a multiprocessor loses for each further block that it has room for
_SLICE_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 11, 13, 16, 22, 26, 33, 44, 66, 88, 132, 264)
# In steps along K of one tile on one multiprocessor: starting and storing it; and adding it to the others, for all.
_BLOCK_OVERHEAD, _ADDING, _ADDING_LAUNCH = 48, 0.6, 100 * 128 * 128
_MANY_WAVES = 16


def suits_cublas(product: Product) -> bool:
    is_huge = max(*product.out.shape[-2:], product.a.columns) > _LARGEST_FOR_CUBLAS
    return not (is_huge or product.a.is_packed or product.b.is_packed)


def _value_of(product: Product) -> DType:
    return C64 if is_complex(product.a.dtype) or is_complex(product.b.dtype) else F32


def _in_rows(product: Product) -> Product:
    return product if product.out.runs_along_rows else product.transposed()


def kernel_plan(product: Product, target: Target) -> Plan:
    plan = PlanBuilder()
    product = _in_rows(without_hazards(plan, product, "a", "b", "c", "bias"))
    # A weight is unpacked a few lines at a time. A complex line on the right takes 16 bytes for each value.
    at_once = max(unpacking.MAX_DEQUANTIZED_BYTES // (24 * round_up(product.a.columns, 64)) // 256, 1) * 256
    (m, n), in_use = product.out.shape[-2:], plan.scratch_in_use
    bands = [product.rows(*run) for run in runs(m, at_once)] if product.a.is_packed else [product]
    for band in bands:
        for tile in [band.columns(*run) for run in runs(n, at_once)] if product.b.is_packed else [band]:
            plan.scratch_in_use = in_use
            _add_tiles(plan, tile, target)
    return plan.build()


def _add_tiles(plan: PlanBuilder, product: Product, target: Target) -> None:
    value, out = _value_of(product), product.out
    is_symmetric = product.is_gram and value == F32
    a = _as_real_lines(plan, product.a, value, "left")
    b = a if is_symmetric else _as_real_lines(plan, product.b.T, value, "right")
    tiling, slices = _tiling_for(a, b, is_symmetric, target.gpu.compute_capability, target.multiprocessors)
    if value == F32:
        is_direct = all(view.dtype == F32 for view in (out, product.c, product.bias) if view)
    else:
        is_direct = out.dtype == C64 and out.row_pitch is not None and not (product.has_alpha or product.has_addends)
    if is_direct and slices == 1:
        outs = [out if value == F32 else out.as_reals(F32)]
        plan.steps.append(split_product(a, b, outs, tiling, is_symmetric, product.has_alpha, product.c, product.bias))
    else:
        sums = [plan.reserve(value, out.shape) for _ in range(slices)]
        outs = sums if value == F32 else [view.as_reals(F32) for view in sums]
        plan.steps.append(split_product(a, b, outs, tiling, is_symmetric))
        add_finish(plan, product, *sums)
    if product.is_gram and not (is_symmetric or product.has_addends):
        plan.steps.append(mirror(out))


def _as_real_lines(plan: PlanBuilder, lines: View, value: DType, side: Side) -> View:
    """In FP32, where the kernel can address them. They are copied only if they have to be."""
    if lines.is_packed:
        lines = unpacking.unpacked(plan, lines)
    if lines.dtype == value and not lines.folding:
        if value == F32:
            return lines
        if side == "left" and lines.row_pitch is not None:
            return lines.as_reals(F32)
    source, batch = lines.without_repeats(), lines.shape[:-2]
    staged = staging.stage(plan, source, batch, Precision.SPLIT_TF32, value, lines.rows, lines.columns, side)
    staging.add_conversion(plan, staged, None)
    return staged.values


def _tiling_for(
    a: View, b: View, is_symmetric: bool, capability: tuple[int, int], multiprocessors: int
) -> tuple[SplitTiling, int]:
    """Also the number of slices of K, which give a small result enough blocks to fill the card."""
    # Copying single values takes registers that a large tile does not have.
    fits = a.is_aligned and b.is_aligned and 2 * _LARGE.shared_bytes < most_shared_bytes(capability)
    batch, k = math.prod(a.shape[:-2]), a.columns
    tiles = {x: batch * x.tiles(a.rows, b.rows, is_symmetric) for x in ((_LARGE, _SMALL) if fits else (_SMALL,))}
    if tiles[_SMALL] >= 4 * _MANY_WAVES * multiprocessors:
        is_large = fits and 4 * tiles[_LARGE] * 10 < tiles[_SMALL] * 12
        return _LARGE if is_large else _SMALL, 1

    def time(choice: tuple[SplitTiling, int]) -> float:
        tiling, slices = choice
        blocks, area = int(tiles[tiling]) * slices, tiling.rows * tiling.columns
        turns, slowdown = ceil_div(blocks, multiprocessors), _SMALL_TILE_SLOWDOWN if tiling is _SMALL else 1
        missing = -turns % tiling.resident
        adding = _ADDING_LAUNCH + _ADDING * blocks * area if slices > 1 else 0
        return (turns + _IDLE_SHARE * missing) * slowdown * area * (k / slices + _BLOCK_OVERHEAD) + adding

    return min(itertools.product(tiles, [count for count in _SLICE_COUNTS if count <= max(k // 64, 1)]), key=time)


def cublas_plan(product: Product, piece: int, cublas_fuses: bool) -> Plan:
    plan = PlanBuilder()

    def add(product: Product) -> None:
        _add_on_cublas(plan, _in_rows(product), piece, cublas_fuses)

    product = without_hazards(plan, product, "c", "bias")
    add_symmetric(plan, product, add) if product.is_gram else add(product)
    return plan.build()


def _add_on_cublas(plan: PlanBuilder, product: Product, piece: int, cublas_fuses: bool) -> None:
    value, out = _value_of(product), product.out
    parts, is_mirrored = 1 + is_complex(value), product.is_gram and not product.has_addends
    is_plain = not (product.has_alpha or product.has_addends)
    is_complete = is_plain or (parts == 1 and fuses_addends(product, F32, cublas_fuses))
    in_out = out.dtype == value and out.is_addressable and out.row_pitch is not None and out.is_aligned
    in_out = in_out and (is_complete or not product.c_is_out)
    m, n = (size if in_out else round_up(size, 8) for size in out.shape[-2:])
    sums = out if in_out else plan.reserve(value, (*out.shape[:-2], m, n), padded_pitch(n))
    high_a, cross_a, high_b, cross_b = _add_splitting(plan, product, value)

    # The cross terms come second: only a sum that is whole can be sure to stay within FP32's integers.
    first, *others = ((high_a.cut(-1, *run), high_b.cut(-1, *run)) for run in _pieces(high_a.columns, piece))
    c, bias = (product.c, product.bias) if in_out and is_complete else (None, None)
    alpha = Factor.GIVEN if in_out and is_complete and product.has_alpha else Factor.ONE
    beta, c = Factor.GIVEN if c else Factor.ZERO, None if product.c_is_out else c
    for left, right in (first, (cross_a, cross_b), *others):
        compute = ComputeType.CUBLAS_COMPUTE_32F if left.dtype == BF16 else ComputeType.CUBLAS_COMPUTE_32F_FAST_TF32
        whole = left.cut(-2, 0, m), right.cut(-2, 0, n * parts).T, sums if parts == 1 else sums.as_reals(F32)
        for views in lower_blocks(*whole, parts) if is_mirrored else [whole]:
            plan.steps += gemm_steps(*views, compute, alpha, beta, c, bias)
        beta, c, bias = Factor.ONE, None, None
    if not (in_out and is_complete):
        add_finish(plan, product, sums)
    if is_mirrored:
        plan.steps.append(mirror(out))


def _pieces(length: int, longest: int) -> list[tuple[int, int]]:
    return list(runs(length, min(round_up(ceil_div(length, ceil_div(length, longest)), 32), longest)))


def _add_splitting(plan: PlanBuilder, product: Product, value: DType) -> tuple[View, View, View, View]:
    """The high parts and the cross terms' factors of `a`, and then of `b`. All have K along their rows."""
    a, b, parts = product.a, product.b.T, 1 + is_complex(value)
    k, shares_copy = round_up(a.columns, 8) * parts, product.is_gram and parts == 1
    is_centred = product.may_centre and TRAITS[Precision.SPLIT_TF32].centres(a.dtype, b.dtype, a.rows, b.rows)

    def plane(x: View, twins: int, dtype: DType, length: int) -> View:
        rows, pitch = twins * round_up(x.rows, 8), round_up(length, 128 // dtype.itemsize)
        own = plan.reserve(dtype, (*x.without_repeats().shape[:-2], rows, length), pitch)
        return own.broadcast((*x.shape[:-2], rows, length))

    cross_a, cross_b = (plane(x, twins, BF16, 2 * k + TAIL_LENGTH * is_centred) for x, twins in ((a, 1), (b, parts)))
    high_a = plane(a, 1, F32, k)
    high_b = high_a if shares_copy else plane(b, parts, F32, k)
    of_a = of_b = None
    if is_centred:
        tails = cross_a.cut(-1, 2 * k, cross_a.columns), cross_b.cut(-1, 2 * k, cross_b.columns)
        traits = TRAITS[Precision.SPLIT_TF32]
        steps, of_a, of_b = find_centres(a, None if shares_copy else b, traits, tails, plan.reserve)
        plan.steps += steps
    if not shares_copy:
        plan.steps.append(split_values(b, value, high_b, None, cross_b, of_b))
    plan.steps.append(split_values(a, value, high_a, cross_a, cross_b if shares_copy else None, of_a))
    return high_a, cross_a, high_b, cross_b
