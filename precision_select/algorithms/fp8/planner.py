"""The plans of `f8_f32`. cuBLASLt wants K along both operands' lines, and extents of whole 16 bytes."""

from ...device.blas.gemms import gemm_steps
from ...device.plans import Factor, Plan, padded_pitch
from ...device.views import View, round_up, runs
from ...dtypes import BF16, F16, F32, is_double
from ..passes import staging
from ..passes.finishing import finish, mirror
from ..passes.staging import StagedOperand, add_finish
from ..plain.planner import GemmPlanner
from ..product import Product, fuses_addends
from .launches import line_scales, transpose_bytes


class Fp8Planner(GemmPlanner):
    def plan_for(self, product: Product) -> Plan:
        self.add(product)
        return self.plan.build()

    def _add_band(self, band: Product, columns: int) -> None:
        granule = self.traits.granule
        (m, n), k = band.out.shape[-2:], round_up(band.a.columns, granule)
        by_rows = band.out.runs_along_rows or self.is_embedded
        is_gram = band.is_gram and columns >= n and not self.is_embedded
        may_balance = not (band.b_is_encoded or band.is_gram) and columns >= n
        balance = staging.reserve_balance(self.plan, band.a, band.b, self.precision) if may_balance else None
        rows = m if by_rows else round_up(m, granule)
        a = self._stage(band.a, round_up(m, granule) if is_gram else rows, k, "left")
        in_use = self.plan.scratch_in_use
        for start, stop in runs(n, columns):
            self.plan.scratch_in_use = in_use
            tile = band.columns(start, stop)
            width = round_up(tile.b.columns, granule if by_rows else 1)
            if is_gram:
                b = StagedOperand(a.values, a.exponents)
            elif band.b_is_prepared:
                b = StagedOperand(tile.b.T.resized(width, k), tile.b_exponents and tile.b_exponents.T)
            else:
                b = self._stage(tile.b.T, width, k, "right")
            if self._is_centred(band) and columns >= n:
                a, b = staging.add_centring(self.plan, tile._replace(is_gram=is_gram), a, b, has_tails=False)
            staging.add_conversions(self.plan, a, b, (b,) if start else (b, a), balance)
            left = self._as_read(a)
            right = left.resized(width, k) if is_gram else self._as_read(b)
            self._add_product(tile, a._replace(values=left.resized(rows, left.columns)), b._replace(values=right))
            if is_gram and not tile.has_addends:
                self.plan.steps.append(mirror(tile.out if by_rows else tile.out.T))

    def _as_read(self, staged: StagedOperand) -> View:
        """Its values with K along their rows. Where cuBLAS has no FP8, they are widened, which changes none."""
        values = staged.values.without_repeats()
        *batch, rows, k = values.shape
        if not self.target.reads_fp8:
            copy = self.plan.reserve_like(values, BF16, rows, k, pad=True)
            self.plan.steps.append(finish(copy, [values]))
        elif staged.conversion and not staged.conversion.source.runs_along_rows:
            copy = self.plan.reserve(values.dtype, (*batch, round_up(rows, 8), k), padded_pitch(k))
            self.plan.steps.append(transpose_bytes(values.T, copy))
        else:
            return staged.values
        return copy.resized(rows, k).broadcast(staged.values.shape)

    def _add_product(self, product: Product, a: StagedOperand, b: StagedOperand) -> None:
        out, compute_type = product.out, self.precision.cublas_compute_type
        is_whole = (a.values.rows, b.values.rows) == out.shape[-2:] and not self.is_embedded
        in_out = is_whole and out.is_addressable and out.is_aligned and out.dtype in (BF16, F16, F32)
        if in_out and self._gemm_scales(product, is_centred=a.terms is not None):
            assert a.exponents and b.exponents
            scales = self.plan.reserve(F32, (out.rows, 1)), self.plan.reserve(F32, (out.columns, 1))
            self.plan.steps.append(line_scales((a.exponents, b.exponents), scales))
            alpha = Factor.GIVEN if product.has_alpha else Factor.ONE
            beta, c = Factor.GIVEN if product.c else Factor.ZERO, None if product.c_is_out else product.c
            self.plan.steps += gemm_steps(a.values, b.values.T, out, compute_type, alpha, beta, c, product.bias, scales)
            if a.terms:
                unscaled = a._replace(exponents=None), b._replace(exponents=None)
                add_finish(self.plan, product._replace(c=None, bias=None), out, scales=unscaled)
            return
        # Unscaled sums need FP32's range, but a 16-bit result has no use for its bits.
        dtype = BF16 if out.dtype.itemsize == 2 else self.sum_dtype
        in_out = in_out and out.dtype == dtype and not product.c_is_out
        sums = out if in_out else self._reserve_sums(product, a, b, dtype)
        self.plan.steps += gemm_steps(a.values, b.values.T, self._for_gemm(sums), compute_type)
        add_finish(self.plan, product, sums, scales=(a, b))

    def _gemm_scales(self, product: Product, is_centred: bool) -> bool:
        """Whether cuBLASLt can undo the guard as it writes `out`, and apply alpha, c and the bias."""
        out = product.out
        if not (self.target.fuses and self.target.scales_lines) or len(out.shape) > 2:
            return False
        if is_double(product.a.dtype) or is_double(product.b.dtype):  # its scales are FP32
            return False
        if (product.bias and out.dtype == F32) or (is_centred and (product.has_alpha or out.dtype == F16)):
            return False
        return fuses_addends(product, self.input_dtype, self.target.fuses)
