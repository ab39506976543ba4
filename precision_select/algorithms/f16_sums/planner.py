"""The plans of `f16_f16`. cuBLAS sums each piece of K in FP16, and a last pass adds the pieces in FP32."""

from ...device.blas.gemms import gemm_steps
from ...device.plans import Plan, PlanBuilder
from ...device.views import View, ceil_div, round_up, runs
from ...dtypes import C64, F32
from ...precisions import Precision
from ..passes import staging
from ..passes.finishing import finish
from ..passes.staging import StagedOperand, add_finish
from ..plain.planner import GemmPlanner
from ..product import Product

# FP16 pieces held at once: three take the 6 bytes for each result element that we allow ourselves.
_HELD_PIECES = 3


class F16SumsPlanner(GemmPlanner):
    def _sums_fit_in_out(self, product: Product, k: int, a_is_padded: bool, b_is_padded: bool) -> bool:
        return False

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


def scaled_sums_plan(x: View, w: View, precision: Precision, sums: View, of_rows: View, of_columns: View) -> Plan:
    """A guarded x @ w.T up to its last pass. It fills each matrix of `sums` from a piece of K, and the exponents."""
    plan, k, count = PlanBuilder(), round_up(x.columns, 8), sums.shape[0]
    balance = staging.reserve_balance(plan, x, w, precision)
    a = staging.stage(plan, x, (), precision, precision.input_dtype, x.rows, k, "left", of_rows)
    b = staging.stage(plan, w, (), precision, precision.input_dtype, w.rows, k, "right", of_columns)
    staging.add_conversions(plan, a, b, (a, b), balance)
    for index, piece in enumerate(runs(k, round_up(ceil_div(k, count), 64))):
        buffer = sums.cut(0, index, index + 1).first_matrix()
        plan.steps += gemm_steps(
            a.values.cut(-1, *piece), b.values.cut(-1, *piece).T, buffer, precision.cublas_compute_type
        )
    return plan.build()
