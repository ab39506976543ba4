"""The plan of `split_f64`: the product in blocks that fit a fixed memory, each scaled and balanced by itself.

With a certificate, each piece of a block is first tested. Its doubted tiles are computed again at the block's end.
"""

import itertools
import math
from collections.abc import Iterator

from ...device.blas.gemms import gemm_steps
from ...device.plans import Gate, Plan, PlanBuilder
from ...device.views import View, ceil_div, round_up, runs
from ...dtypes import F64, I8, I32, is_complex, is_double, working_dtype
from ...precisions import ComputeType
from ..passes import unpacking
from ..passes.doubts import count_doubts
from ..passes.finishing import mirror
from ..passes.staging import add_finish, without_hazards
from ..passes.symmetry import add_symmetric
from ..product import Product
from .launches import DOUBTED_SIDE, doubt_tiles, mend_lines, rebuild_sums, redo_tiles, take_residues
from .moduli import certificate_for, norm_limit, piece_length
from .norms import OperandNorms, find_scales, reserve_shifts, reserve_survey, survey_bytes

_MIB = 2**20
# All scratch memory but cuBLASLt's workspace, and then the most for each thing that a block holds throughout.
MOST_BYTES = 2000 * _MIB
_LEFT_BYTES, _RESULT_BYTES, _SURVEY_BYTES, _UNPACKED_BYTES = 1000 * _MIB, 256 * _MIB, 64 * _MIB, 64 * _MIB
# A band has few enough rows that a tile of this width fits in what is left.
_TILE, _TILE_BYTES = 256, 384 * _MIB
# INT8 kernels need their extents aligned, and neighbouring row counts can then share an algorithm.
_LINES = 32
# One batch of all moduli saves host time, but cuBLAS runs large products 10 to 30% faster one by one.
_LONE_GEMM_WORK = 2**34
# The lower triangle of a Gram matrix is covered by this many tiles of columns, unless they would be narrower than that.
_TRIANGLE_TILES, _NARROWEST_TRIANGLE_TILE = 8, 512
# Our kernel for doubted tiles keeps up with the library where the arithmetic is slow, and is far behind elsewhere.
_MOST_WHERE_SLOW, _MOST_OTHERWISE = 0.5, 0.005


def residue_plan(product: Product, count: int, is_certified: bool, has_slow_fp64: bool) -> Plan:
    plan = PlanBuilder()

    def add(product: Product) -> None:
        planner = _Planner(plan, product, count, is_certified, has_slow_fp64)
        planner.add(product if product.out.runs_along_rows or product.out.columns == 1 else product.transposed())
        if planner.is_mirrored:
            plan.steps.append(mirror(product.out))

    product = without_hazards(plan, product, "a", "b", "c", "bias")
    add_symmetric(plan, product, add) if product.is_gram else add(product)
    return plan.build()


def _even_runs(length: int, longest: int, unit: int) -> Iterator[tuple[int, int]]:
    """Cut a length into nearly equal runs, which are multiples of the unit if that is not too long."""
    if length <= longest:
        return runs(length, length)
    unit = unit if longest >= unit else _LINES
    return runs(length, round_up(ceil_div(length, ceil_div(length, max(longest // unit, 1) * unit)), unit))


class _Planner:
    def __init__(
        self, plan: PlanBuilder, product: Product, count: int, is_certified: bool, has_slow_fp64: bool
    ) -> None:
        self.plan, self.count, self.is_certified = plan, count, is_certified
        self.is_double = is_double(product.a.dtype) or is_double(product.b.dtype)
        self.gate = Gate(_MOST_WHERE_SLOW if self.is_double and has_slow_fp64 else _MOST_OTHERWISE)
        self.is_mirrored = product.is_mirrored
        # Once `out` has been written over an input, the library can no longer start again from that.
        self.may_give_up, self.spoils_inputs = True, product.c_is_out or bool(product.overlapped)
        self.value = working_dtype(product.a.dtype, product.b.dtype, F64)
        self.parts = 1 + is_complex(self.value)
        longest = piece_length(product.out.columns) // self.parts
        self.pieces = list(_even_runs(product.a.columns, longest, 256))
        self.k = min(self.pieces[0][1], product.a.columns)
        self.is_direct = product.out.dtype == self.value and not product.c_is_out

    def _padded(self, k: int) -> int:
        """The bytes of a line of residues."""
        return round_up(k * self.parts, 128 if k > 1024 else _LINES)

    def add(self, product: Product) -> None:
        *batch, m, n = product.out.shape
        if math.prod(batch) > 1 and (parts := ceil_div(self._whole_bytes(product), _LEFT_BYTES)) > 1:
            axis = next(axis for axis, size in enumerate(batch) if size > 1)
            for start, stop in runs(batch[axis], ceil_div(batch[axis], parts)):
                self.add(product.matrices(axis, start, stop))
            return
        rows, columns = (m, n) if math.prod(batch) > 1 else self._block_shape(product)
        in_use = self.plan.scratch_in_use
        for band, strip in itertools.product(_even_runs(m, rows, _TILE), _even_runs(n, columns, _TILE)):
            if self.is_mirrored:
                band, strip = (max(band[0], strip[0]), band[1]), (strip[0], min(strip[1], band[1]))
            if band[0] < band[1]:
                self._add_block(product.rows(*band).columns(*strip), in_use)
            self.plan.scratch_in_use = in_use

    def _whole_bytes(self, product: Product) -> int:
        *batch, m, n = product.out.shape
        m, n, (for_line, once) = round_up(m, _LINES), round_up(n, _LINES), survey_bytes(self.k)
        lines = (m + n * self.parts) * (self.count * self._padded(self.k) + for_line + self.k * F64.itemsize)
        return math.prod(batch) * (lines + m * n * self.parts * (4 * self.count + F64.itemsize) + 2 * once)

    def _block_shape(self, product: Product) -> tuple[int, int]:
        for_line, width = survey_bytes(self.k)[0], round_up(min(product.out.columns, _TILE), _LINES)
        rows = _LEFT_BYTES // (self.count * self._padded(self.k) + for_line)
        rows = min(rows, _TILE_BYTES // (width * self.parts * 4 * self.count), product.out.rows)
        columns, unpacked = _SURVEY_BYTES // for_line, max(_UNPACKED_BYTES // (self.k * F64.itemsize), _TILE)
        rows = min(rows, unpacked) if product.a.is_packed else rows
        columns = min(columns, unpacked) if product.b.is_packed else columns
        return rows, columns if self.is_direct else min(columns, _RESULT_BYTES // (rows * self.value.itemsize))

    def _add_block(self, block: Product, kept: int) -> None:
        """`kept` bytes of scratch memory hold copies of what `out` overlaps. They do not count against the limit."""
        plan = self.plan
        result = block.out if self.is_direct else plan.reserve(self.value, block.out.shape)
        *batch, m, n = block.out.shape
        tiles = ceil_div(m, DOUBTED_SIDE), ceil_div(n, DOUBTED_SIDE)
        doubts = plan.reserve(I8, (*batch, *tiles)) if self.is_certified else None
        in_use = plan.scratch_in_use
        for start, stop in self.pieces:
            plan.scratch_in_use = in_use
            a, b = (
                reserve_survey(unpacking.unpacked(plan, x) if x.is_packed else x, sign, plan.reserve)
                for x, sign in ((block.a.cut(-1, start, stop), 1), (block.b.T.cut(-1, start, stop), -1))
            )
            shifts = reserve_shifts(a.values, plan.reserve)
            plan.steps += find_scales(a, b, shifts, norm_limit(self.count, a.values.columns * self.parts), self.value)
            if doubts:
                self._add_certificate(a, b, shifts, doubts, start > 0)
            self._add_piece(a, b, shifts, result, start > 0, kept, self.is_mirrored and block.is_gram)
            self.may_give_up = not self.spoils_inputs
        if doubts:
            plan.steps.append(redo_tiles(result, block.a, block.b.T, doubts))
        if not self.is_direct or block.has_alpha or block.c or block.bias:
            add_finish(plan, block, result)

    def _add_certificate(self, a: OperandNorms, b: OperandNorms, shifts: View, doubts: View, adds: bool) -> None:
        plan, (*batch, m, k) = self.plan, a.values.shape
        certificate, before = certificate_for(self.count, k, self.parts, self.is_double), plan.scratch_in_use
        rows, length = round_up(m, _LINES), round_up(k, 128 if k > 1024 else _LINES)
        left = plan.reserve(I8, (1, *batch, rows, length))
        plan.steps.append(take_residues(a, shifts, left, self.value, certificate.coarseness))
        in_use, fitting = plan.scratch_in_use, _TILE_BYTES // (math.prod(batch) * (length + 4 * rows))
        for start, stop in _even_runs(b.values.rows, max(fitting // _LINES, 1) * _LINES, _TILE):
            plan.scratch_in_use, tile = in_use, b.cut(start, stop)
            lines = round_up(tile.values.rows, _LINES)
            right, sums = plan.reserve(I8, (1, *batch, lines, length)), plan.reserve(I32, (*batch, rows, lines))
            plan.steps.append(take_residues(tile, shifts, right, self.value, certificate.coarseness))
            plan.steps += gemm_steps(left, right.T, sums.broadcast((1, *sums.shape)), ComputeType.CUBLAS_COMPUTE_32I)
            own = doubts.cut(-1, start // DOUBTED_SIDE, ceil_div(stop, DOUBTED_SIDE))
            plan.steps.append(doubt_tiles(sums, a, tile, own, certificate, adds))
        if self.may_give_up:
            plan.steps += count_doubts(doubts), self.gate
        plan.scratch_in_use = before

    def _add_piece(
        self, a: OperandNorms, b: OperandNorms, shifts: View, result: View, adds: bool, kept: int, is_triangle: bool
    ) -> None:
        plan, (*batch, m, k) = self.plan, a.values.shape
        rows, length = round_up(m, _LINES), self._padded(k)
        left = plan.reserve(I8, (self.count, *batch, rows, length))
        plan.steps.append(take_residues(a, shifts, left, self.value))
        in_use, for_column = plan.scratch_in_use, self.count * math.prod(batch) * self.parts * (length + 4 * rows)
        fitting = (MOST_BYTES + kept - in_use) // for_column // _LINES * _LINES
        if is_triangle:
            fitting = min(fitting, max(round_up(ceil_div(m, _TRIANGLE_TILES), _TILE), _NARROWEST_TRIANGLE_TILE))
        for start, stop in _even_runs(result.columns, fitting, _TILE):
            plan.scratch_in_use, top = in_use, start if is_triangle else 0
            band, tile, target = a.cut(top, m), b.cut(start, stop), result.cut(-2, top, m).cut(-1, start, stop)
            lines = round_up(target.columns, _LINES) * self.parts
            if is_triangle and self.parts == 1:
                right = left.cut(-2, start, start + lines)
            else:
                right = plan.reserve(I8, (self.count, *batch, lines, length))
                plan.steps.append(take_residues(tile, shifts, right, self.value))
            sums = plan.reserve(I32, (self.count, *batch, rows - top, lines))
            at_once = 1 if math.prod(batch) * sums.rows * lines * length >= _LONE_GEMM_WORK else self.count
            for planes in runs(self.count, at_once):
                factors = left.cut(0, *planes).cut(-2, top, rows), right.cut(0, *planes).T
                plan.steps += gemm_steps(*factors, sums.cut(0, *planes), ComputeType.CUBLAS_COMPUTE_32I)
            plan.steps += rebuild_sums(sums, target, band, tile, adds), mend_lines(target, band, tile)
