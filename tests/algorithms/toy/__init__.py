"""A whole algorithm in one folder: float32 products by way of FP64, which it claims to take no time."""

from dataclasses import dataclass

import numpy as np

from precision_select.algorithms.method import Method
from precision_select.algorithms.passes.finishing import finish
from precision_select.algorithms.passes.staging import add_finish
from precision_select.device.blas.gemms import gemm_steps
from precision_select.device.plans import PlanBuilder
from precision_select.dtypes import F64
from precision_select.precisions import ComputeType, Precision


@dataclass(frozen=True)
class Widened(Method):
    precisions = (Precision.SPLIT_TF32,)

    @classmethod
    def accurate_candidates(cls, problem):
        return [cls(Precision.SPLIT_TF32)] if problem.is_float32 else []

    def remark(self, problem):
        return "it is a toy"

    def working_error(self, problem):
        return 1e-9

    def typical_error(self, problem):
        return 3e-8

    def _curve(self, problem, per_term, rates):
        return lambda rows: 1.0

    def cublas_plan(self, product, target):
        plan = PlanBuilder()
        a, b, sums = (plan.reserve(F64, view.shape) for view in product[:3])
        plan.steps += [finish(a, [product.a]), finish(b, [product.b])]
        plan.steps += gemm_steps(a, b, sums, ComputeType.CUBLAS_COMPUTE_64F)
        add_finish(plan, product, sums)
        return plan.build()

    def imitate(self, a, b):
        return a.astype(np.float64) @ b.mT
