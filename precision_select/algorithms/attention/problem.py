"""Attention's sizes, and how long each way to run it is estimated to take."""

from typing import NamedTuple

from ...dtypes import F32
from ...hardware.rates import Rates
from ...precisions import Precision
from ..method import CALL_LAUNCHES, KERNEL_LATENCY_US, overlapped
from .tilings import PADDED_ROWS, padded_width

# Shares of the tensor cores' rate, and of FP32's, as seen on an H200. PyTorch's float32 kernel makes three TF32
# products, and is bound by its splitting where those are fast.
_EFFICIENCY, _PYTORCHS_EFFICIENCY = 0.65, 0.75
_PARTS_LAUNCHES, _BF16_LAUNCHES = 9, 8
_PARTS_PASSES, _BF16_PASSES = 3, 2  # over the float32 inputs


class AttentionProblem(NamedTuple):
    heads: int  # over the whole batch
    key_heads: int
    queries: int
    keys: int
    width: int  # the larger of the keys' and the values'
    is_causal: bool

    def time_us(self, precision: Precision, rates: Rates) -> float:
        """Of the forward pass: on our parts for `split_f32`, and otherwise on PyTorch's kernels."""
        queries, width, passes, launches = self.queries, self.width, 0, 1
        if precision is Precision.SPLIT_F32:
            tflops, passes, launches = _EFFICIENCY * rates.f16_f32 / 3, _PARTS_PASSES, _PARTS_LAUNCHES
            queries, width = max(queries, PADDED_ROWS), padded_width(width)
        elif precision is Precision.BF16_F32:
            tflops, passes, launches = _EFFICIENCY * rates.bf16_f32, _BF16_PASSES, _BF16_LAUNCHES
        elif precision is Precision.F64_F64:
            tflops = _PYTORCHS_EFFICIENCY * rates.f64_f64
        else:
            tflops = _PYTORCHS_EFFICIENCY * min(rates.tf32_f32 / 3 or rates.f32_f32, rates.f32_f32)
        seen = min(self.queries, self.keys) / 2 if self.is_causal else self.keys
        values = (self.heads * self.queries + 2 * self.key_heads * self.keys) * self.width
        device = 4e-6 * self.heads * queries * seen * width / tflops + KERNEL_LATENCY_US * launches
        device += passes * values * F32.itemsize * 1e-3 / rates.bandwidth_gb_s
        return overlapped(device, rates.launch_us * (CALL_LAUNCHES + launches))
