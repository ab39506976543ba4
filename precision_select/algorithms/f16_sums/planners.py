"""The plans of `f16_f16`: short sums in our kernel, or long ones on cuBLAS."""

from ...device.blas.gemms import gemm_steps
from ...device.views import View
from ...dtypes import BF16, C64, F16, F32
from ...precisions import Precision
from ..passes.finishing import finish
from ..passes.staging import StagedOperand, add_finish
from ..plain.planner import GemmPlanner
from ..product import Product, Target
from .launches import Fp16Tiles, can_finish, is_in_octets, sum_in_fp16

# FP16 pieces held at once: three take the 6 bytes for each result element that we allow ourselves.
_HELD_PIECES = 3


class ShortSumsPlanner(GemmPlanner):
    """It converts operands as for cuBLAS, unless they have 16 bits already. The kernel takes the GEMM's place."""

    def __init__(self, product: Product, tiling: Fp16Tiles, target: Target) -> None:
        super().__init__(product, Precision.F16_F16, None, target)
        self._tiling = tiling

    def _may_mirror(self, product: Product) -> bool:
        return True

    def needs_staging(self, product: Product, operand: View, reuse: int) -> bool:
        """Two arrays are converted together or not at all, as only then can they be balanced."""
        reads_a = self._reads_in_place(product, product.a, product.out.columns)
        if product.b_is_encoded:
            return not reads_a or operand is not product.a
        return not (reads_a and self._reads_in_place(product, product.b.T, product.out.rows))

    def _reads_in_place(self, product: Product, lines: View, reuse: int) -> bool:
        is_readable = lines.dtype in (F16, BF16) and lines.is_addressable and lines.slot not in product.overlapped
        return is_readable and not self.is_embedded and (is_in_octets(lines) or not self._pays_to_pad(product, reuse))

    def _is_ragged(self, product: Product) -> bool:
        return False

    def _add_sums(self, product: Product, a: StagedOperand, b: StagedOperand, in_out: bool) -> None:
        slope = self.reals * product.is_mirrored
        if not self.is_embedded and can_finish(product):
            self.plan.steps += sum_in_fp16(a, b, product, self._tiling, slope)
            return
        sums = self.plan.reserve(C64 if self.is_embedded else F32, product.out.shape)
        target = Product(product.a, product.b, sums.as_reals(F32) if self.is_embedded else sums)
        # The last pass undoes the scales, as its type may have more range than FP32.
        self.plan.steps += sum_in_fp16(a, b, target, self._tiling, slope, unscales=False)
        add_finish(self.plan, product, sums, scales=(a, b))


class LongSumsPlanner(GemmPlanner):
    def _add_sums(self, product: Product, a: StagedOperand, b: StagedOperand, in_out: bool) -> None:
        """Each piece of K gets a buffer of its own, and the buffers are added in FP32."""
        pieces, out = self._pieces(a.values.columns), product.out
        held, carry, carried = min(len(pieces), _HELD_PIECES), None, C64 if self.is_embedded else F32
        if len(pieces) > held and out.dtype == carried and not product.c_is_out:
            carry = out
        elif len(pieces) > held:
            held, carry = 1, self.plan.reserve_like(out, carried, out.rows, out.columns, pad=False)
        buffers = [self._reserve_sums(product, a, b, self.sum_dtype) for _ in range(held)]
        for first in range(0, len(pieces), held):
            written = []
            for buffer, piece in zip(buffers, pieces[first : first + held], strict=False):
                for views in self._gemms(product, a, b, piece, buffer):
                    self.plan.steps += gemm_steps(*views, self.precision.cublas_compute_type)
                written.append(buffer.resized(out.rows, out.columns))
            so_far = carry if first else None
            if carry and first + held < len(pieces):
                self.plan.steps.append(finish(carry, written, carry=so_far))
            else:
                add_finish(self.plan, product, *written, carry=so_far, scales=(a, b))
