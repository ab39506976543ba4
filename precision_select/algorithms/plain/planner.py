"""From a product and its precision to steps: what to convert, where cuBLAS writes, what is left to finish."""

import itertools
import math
from collections.abc import Iterable

from ...device.blas.gemms import gemm_steps
from ...device.plans import Factor, Plan, PlanBuilder, padded_pitch
from ...device.views import View, ceil_div, round_up, runs
from ...dtypes import C32, F32, DType, complex_of, is_complex
from ...precisions import TRAITS, Guard, Precision
from ..passes import staging, unpacking
from ..passes.centring import TAIL_LENGTH
from ..passes.finishing import mirror
from ..passes.staging import Side, StagedOperand, add_finish, without_hazards
from ..passes.symmetry import add_symmetric, lower_blocks
from ..product import Product, Target, fuses_addends
from .repairing import repair_tf32

# cuBLAS counts in 32 bits, and a split row is three times as long as its source.
MAX_EXTENT = 2**29
# Padding costs a pass over a matrix. It pays from this many multiplications, if each value is used this often.
PADDING_WORK = 2**27
PADDING_REUSE = 32


class GemmPlanner:
    def __init__(self, product: Product, precision: Precision, piece: int | None, target: Target) -> None:
        self.plan, self.target = PlanBuilder(), target
        self.precision, self.piece, self.traits = precision, piece, TRAITS[precision]
        complex_operands = is_complex(product.a.dtype) or is_complex(product.b.dtype)
        dtypes = (self.traits.input_dtype, self.traits.accumulate_dtype)
        self.input_dtype, self.sum_dtype = map(complex_of, dtypes) if complex_operands else dtypes
        self.is_embedded = complex_operands and self.traits.embeds_complex
        self.reals = 2 if self.is_embedded else 1  # in the GEMM, for each value
        if self.is_embedded and self.traits.has_narrow_sums:
            self.sum_dtype = C32

    def plan_for(self, product: Product) -> Plan:
        if product.is_gram and self._may_mirror(product):
            add_symmetric(self.plan, product, self.add)
        else:
            self.add(product._replace(is_gram=False))
        return self.plan.build()

    def _may_mirror(self, product: Product) -> bool:
        return self.needs_staging(product, product.a, product.out.columns) and not self.traits.rounds_in_gemm

    def add(self, product: Product) -> None:
        # The parts of an embedded result lie side by side in its rows.
        if self.is_embedded and not (product.out.runs_along_rows or product.b_is_encoded):
            product = product.transposed()
        m, n, k = product.out.rows, product.out.columns, product.a.columns
        product = without_hazards(self.plan, product, "c", "bias")
        rows = columns = MAX_EXTENT // self.reals if k <= MAX_EXTENT else 1
        room = unpacking.MAX_DEQUANTIZED_BYTES // (2 if product.a_is_encoded else 1)
        if product.a_is_encoded and self.needs_staging(product, product.a, n):
            rows = min(rows, self._columns_at_once(product.a.T, room))
        if product.b_is_encoded and not product.b_is_prepared and self.needs_staging(product, product.b, m):
            columns = min(columns, self._columns_at_once(product.b, room))
        if rows < m or columns < n:
            product = without_hazards(self.plan, product, "a", "b")
        in_use = self.plan.scratch_in_use
        for start, stop in runs(m, rows):
            self.plan.scratch_in_use = in_use
            self._add_band(product.rows(start, stop), columns)

    def _columns_at_once(self, weight: View, room: int) -> int:
        column_bytes = round_up(weight.rows * self.traits.parts, 64) * self.input_dtype.itemsize
        column_bytes += round_up(weight.rows, 64) * weight.dtype.itemsize if weight.packing else 0
        # Whole blocks, where the columns run along them; otherwise whole tiles of the GEMM if they fit.
        block = weight.format.block_values if weight.format and weight.runs_along_rows else 8
        fitting = room // column_bytes
        unit = 256 if fitting >= 256 else block
        chunks = ceil_div(weight.columns, max(fitting // unit, 1) * unit)
        return round_up(ceil_div(weight.columns, chunks), unit)

    def _pays_to_pad(self, product: Product, reuse: int) -> bool:
        work = math.prod(product.out.shape) * product.a.columns
        return self.traits.tensor_cores and work >= PADDING_WORK and reuse >= PADDING_REUSE

    def needs_staging(self, product: Product, operand: View, reuse: int) -> bool:
        return (
            self.is_embedded
            or operand.dtype != self.input_dtype
            or not operand.is_addressable
            or operand.slot in product.overlapped
            or staging.guard_of(operand, self.precision) is not Guard.NONE
            or (self.input_dtype.itemsize == 2 and not operand.is_aligned and self._pays_to_pad(product, reuse))
        )

    def _is_ragged(self, product: Product) -> bool:
        """Whether an aligned operand may be copied all the same, as the only way to align the result's extent."""
        shortest = min(*product.out.shape[-2:], product.a.columns)
        return self.input_dtype.itemsize == 2 and not product.out.is_aligned and self._pays_to_pad(product, shortest)

    def _add_band(self, band: Product, columns: int) -> None:
        """All of `a` is converted once; a weight in `b` a few columns at a time."""
        m, n, k = band.out.rows, band.out.columns, band.a.columns
        is_ragged = self._is_ragged(band)
        stages_a = self.needs_staging(band, band.a, n) or (is_ragged and not band.out.runs_along_rows and m % 8 > 0)
        stages_b = self.needs_staging(band, band.b, m) or (is_ragged and band.out.runs_along_rows and n % 8 > 0)
        stages_b = stages_b and not band.b_is_prepared
        b_can_grow = stages_b or band.b_is_prepared
        # Before Hopper, cuBLAS's fast kernels need the extents aligned too, not only the pitches.
        grows = self.traits.input_dtype.itemsize == 2 and self._pays_to_pad(band, PADDING_REUSE)
        is_centred = self._is_centred(band) and columns >= n
        has_tails = is_centred and not self._has_terms(band)
        if self.traits.parts > 1 or has_tails or (grows and stages_a and b_can_grow):
            k = round_up(k, 8) + TAIL_LENGTH * has_tails
        in_out = self._sums_fit_in_out(band, k, stages_a, b_can_grow)
        if grows and stages_a and not in_out and not (band.a.runs_along_rows and band.out.runs_along_rows):
            m = round_up(m, 8)
        # Balancing would gain nothing for an array and its transpose, whose small columns meet only each other.
        may_balance = stages_a and not (band.b_is_encoded or band.is_gram) and columns >= n
        balance = staging.reserve_balance(self.plan, band.a, band.b, self.precision) if may_balance else None
        shares_copy = band.is_gram and columns >= n and self.traits.parts == self.reals == 1
        a = self._stage(band.a, round_up(m, 8) if shares_copy else m, k, "left") if stages_a else StagedOperand(band.a)
        in_use = self.plan.scratch_in_use
        for start, stop in runs(n, columns):
            self.plan.scratch_in_use = in_use
            tile = band.columns(start, stop)
            width = round_up(tile.b.columns, 8 if grows and b_can_grow and not in_out else 1)
            if shares_copy:
                a, b = a._replace(values=a.values.resized(m, k)), StagedOperand(a.values.resized(width, k), a.exponents)
            elif stages_b:
                b = self._stage(tile.b.T, width, k, "right")
            else:
                b = StagedOperand(tile.b.T.resized(width, a.values.columns), tile.b_exponents and tile.b_exponents.T)
            if is_centred:
                a, b = staging.add_centring(self.plan, tile, a, b, has_tails)
            # Measuring the lines has left the end of `b` in the cache.
            staging.add_conversions(self.plan, a, b, (b, a) if is_centred else (b,) if start else (a, b), balance)
            self._add_sums(tile, a, b, in_out)
            if tile.is_mirrored:
                self.plan.steps.append(mirror(tile.out, a.terms if in_out and self._gemm_does_it_all(tile) else None))

    def _is_centred(self, product: Product) -> bool:
        return product.may_centre and self.traits.centres(product.a.dtype, product.b.dtype, *product.out.shape[-2:])

    def _has_terms(self, product: Product) -> bool:
        """Whether a later pass adds the terms of centring. Otherwise they become extra columns of K."""
        return self._is_centred(product) and (product.is_gram or self.traits.guard is not Guard.NONE)

    def _gemms(
        self, product: Product, a: StagedOperand, b: StagedOperand, piece: tuple[int, int], sums: View
    ) -> Iterable[tuple[View, View, View]]:
        whole = a.values.cut(-1, *piece), b.values.cut(-1, *piece).T, self._for_gemm(sums)
        return lower_blocks(*whole, self.reals) if product.is_mirrored else [whole]

    def _stage(self, operand: View, rows: int, k: int, side: Side) -> StagedOperand:
        source = operand.without_repeats()
        source = unpacking.unpacked(self.plan, source) if source.packing else source
        return staging.stage(self.plan, source, operand.shape[:-2], self.precision, self.input_dtype, rows, k, side)

    def _pieces(self, length: int) -> list[tuple[int, int]]:
        """Nearly equal runs of K. The split's cross terms are too small to need cutting."""
        longest = min(self.reals * (self.piece or MAX_EXTENT), MAX_EXTENT)
        cross = length - length // self.traits.parts
        count = ceil_div(length - cross, longest)
        step = min(round_up(ceil_div(length - cross, count), 64), longest)
        starts = list(range(cross + step, length, step))
        if cross > 2 * MAX_EXTENT:
            starts = [*range(MAX_EXTENT, cross, MAX_EXTENT), cross, *starts]
        return list(itertools.pairwise([0, *starts, length]))

    def _is_scaled(self, product: Product) -> bool:
        if product.b_exponents or staging.guard_of(product.a, self.precision) is not Guard.NONE:
            return True
        return not product.b_is_prepared and staging.guard_of(product.b, self.precision) is not Guard.NONE

    def _gemm_does_it_all(self, product: Product) -> bool:
        """Whether cuBLAS can apply alpha, c and the bias as it writes `out`."""
        out, c, bias = product.out, product.c, product.bias
        if self.is_embedded and (product.has_alpha or c or bias):
            return False
        # Mirroring can add the terms of centring, but only to plain sums.
        if self._has_terms(product) and not (product.is_mirrored and out.dtype == F32 and not product.has_alpha):
            return False
        return not self._is_scaled(product) and fuses_addends(product, self.input_dtype, self.target.fuses)

    def _sums_fit_in_out(self, product: Product, k: int, a_is_padded: bool, b_is_padded: bool) -> bool:
        out = product.out
        if not out.is_addressable or self.traits.has_narrow_sums:
            return False
        if self.is_embedded and out.row_pitch is None:
            return False
        if self.traits.rounds_in_gemm and product.c_is_out:  # a repair would need c as it was
            return False
        inputs_aligned = (a_is_padded or product.a.is_aligned) and (b_is_padded or product.b.is_aligned)
        if inputs_aligned and not out.is_aligned and self._pays_to_pad(product, k):
            return False
        if self._gemm_does_it_all(product):
            return out.dtype == self.sum_dtype or (out.dtype == self.input_dtype and len(self._pieces(k)) == 1)
        return out.dtype == self.sum_dtype and not product.c_is_out

    def _add_sums(self, product: Product, a: StagedOperand, b: StagedOperand, in_out: bool) -> None:
        sums = product.out if in_out else self._reserve_sums(product, a, b, self.sum_dtype)
        complete = in_out and self._gemm_does_it_all(product)
        alpha = Factor.GIVEN if complete and product.has_alpha else Factor.ONE
        c, bias = addends = (product.c, product.bias) if complete else (None, None)
        beta = Factor.GIVEN if c else Factor.ZERO
        if product.c_is_out:
            c = None
        for piece in self._pieces(a.values.columns):
            for views in self._gemms(product, a, b, piece, sums):
                self.plan.steps += gemm_steps(*views, self.precision.cublas_compute_type, alpha, beta, c, bias)
            beta, c, bias = Factor.ONE, None, None
        if self.traits.rounds_in_gemm:
            self.plan.steps.append(
                repair_tf32(a.values, b.values.T, sums, alpha is Factor.GIVEN, *addends, self.plan.reserve)
            )
        if not complete:
            add_finish(self.plan, product, sums, scales=(a, b))

    def _reserve_sums(self, product: Product, a: StagedOperand, b: StagedOperand, dtype: DType) -> View:
        pad = self._pays_to_pad(product, a.values.columns)
        if self.is_embedded:
            columns = b.values.rows // 2
            shape = (*product.out.shape[:-2], a.values.rows, columns)
            return self.plan.reserve(dtype, shape, padded_pitch(columns) if pad else None)
        return self.plan.reserve_like(product.out, dtype, a.values.rows, b.values.rows, pad)

    def _for_gemm(self, sums: View) -> View:
        return sums.as_reals(self.traits.accumulate_dtype) if self.is_embedded else sums
