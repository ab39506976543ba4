"""`f8_f32`: one GEMM on operands that are scaled line by line and rounded to FP8."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from ...device.blas.interface import BlasApi
from ...device.plans import Plan
from ...device.resources import DeviceResources
from ...dtypes import F8
from ...precisions import Precision
from ..plain.method import Gemms
from ..plain.planner import MAX_EXTENT
from ..problem import Problem
from ..product import Product, Target
from .planner import Fp8Planner


@dataclass(frozen=True)
class Fp8(Gemms):
    precisions, planner = (Precision.F8_F32,), Fp8Planner

    @classmethod
    def candidates(
        cls, problem: Problem, precision: Precision, start: Self | None, needs_fp32_inputs: bool
    ) -> list[Self]:
        """Its error is all in the inputs, so cutting K gains nothing."""
        return [cls(precision)]

    def is_offered(self, problem: Problem, fastest: bool) -> bool:
        return fastest

    def cublas_plan(self, product: Product, target: Target) -> Plan:
        if product.a.columns > MAX_EXTENT // 2 and not product.b_is_prepared:  # cuBLAS counts in 32 bits
            return Gemms(Precision.BF16_F32).cublas_plan(product, target)
        return super().cublas_plan(product, target)

    def examine(self, device: DeviceResources, api: BlasApi, may_wait: Callable[[], bool]) -> str | None:
        return device.cublas_fault(F8) if api.reads_fp8 else "it needs nvmath-python, and a kernel in cuBLASLt"
