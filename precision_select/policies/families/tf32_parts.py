"""The model of `split_tf32`, whose piece says whether our own kernel runs it or cuBLAS does."""

import math

from ...hardware.rates import Rates
from ...precisions import CUBLAS_PIECE, KERNEL_PIECE, Method
from .base import CALL_LAUNCHES, CENTRING_KERNELS, GEMM_LAUNCHES, KERNEL_LATENCY_US, Curve
from .gemms import GemmModel

# Our kernel's time for a term, in those of a TF32 GEMM and of an FP32 one: its splitting is ordinary arithmetic.
_KERNEL_IN_TF32, _KERNEL_IN_FP32 = 2.2, 0.25
_TILE, _RAMP_US, _UNALIGNED_SLOWDOWN = 64, 7, 1.35
# cuBLAS reads and writes the result for each piece, hardly overlapped. A smaller result leaves a large card part idle.
_PIECE_TRAFFIC, _FILLING_RESULT = 1.8, 128**3


class Tf32PartsModel(GemmModel):
    shape_picks_piece = True

    def _bound(self, piece: int | None) -> float:
        """There is none in norm, as it does not hold for the least values."""
        return math.inf

    @property
    def default_piece(self) -> int:
        return KERNEL_PIECE

    def pieces(self, first: int | None, needs_fp32_inputs: bool) -> list[int | None]:
        # cuBLAS's sums lean towards zero. Programs square again and again, which doubles that each time.
        if self.problem.is_quantized or first == KERNEL_PIECE or (self.problem.is_squaring and not first):
            return [KERNEL_PIECE]
        return [CUBLAS_PIECE, KERNEL_PIECE]

    def is_offered(self, fastest: bool) -> bool:
        return False

    def remark(self, method: Method) -> str | None:
        return "one kernel splits and multiplies" if method.piece == KERNEL_PIECE else None

    def _curve(self, method: Method, per_term: float, rates: Rates) -> Curve:
        return (self._in_kernel if method.piece == KERNEL_PIECE else self._on_cublas)(per_term, rates)

    def _in_kernel(self, per_term: float, rates: Rates) -> Curve:
        problem, per_byte = self.problem, 1e-3 / rates.bandwidth_gb_s
        a, b, n, k, stacked = problem.a, problem.b, problem.n, problem.k, max(problem.stacked, 1)
        per_term *= _KERNEL_IN_TF32 + _KERNEL_IN_FP32 * rates.tf32_f32 / rates.f32_f32
        per_term *= _UNALIGNED_SLOWDOWN if k % 4 or n % 4 else 1
        copies = 0 if problem.is_float32 else 2
        of_a, of_b = a.matrices * k * a.bytes_per_value, b.matrices * k * n * b.bytes_per_value * (1 + 2 * copies)
        of_result = problem.batch * n * problem.out_dtype.itemsize
        host = rates.launch_us * (CALL_LAUNCHES + 1 + copies)

        def curve(m: int) -> float:
            tiles = problem.batch / stacked * math.ceil(stacked * m / _TILE) * math.ceil(n / _TILE)
            arithmetic = tiles * _TILE**2 * math.ceil(k / KERNEL_PIECE) * KERNEL_PIECE * per_term
            device = max(arithmetic, (of_a * m + of_b) * per_byte) + of_result * m * per_byte + _RAMP_US
            return (device**6 + host**6) ** (1 / 6)

        return curve

    def _on_cublas(self, per_term: float, rates: Rates) -> Curve:
        problem, per_byte = self.problem, 1e-3 / rates.bandwidth_gb_s
        a, b, n, k, parts = problem.a, problem.b, problem.n, problem.k, 1 + problem.is_complex
        per_term *= 1 + 2 * rates.tf32_f32 / rates.bf16_f32
        pieces, kernels = (
            math.ceil(k * parts / CUBLAS_PIECE),
            2 + CENTRING_KERNELS * problem.is_centred_in(self.precision),
        )
        of_a = a.matrices * k * (a.bytes_per_value + 8 * parts)
        of_b = b.matrices * k * n * (b.bytes_per_value + 8 * parts**2)
        result_passes = 1 + _PIECE_TRAFFIC * pieces + (2 if n % 4 else 0)
        host = rates.launch_us * (CALL_LAUNCHES + kernels + GEMM_LAUNCHES * (pieces + 1))

        def curve(m: int) -> float:
            results = problem.batch * m * n
            gemms = max(max(results, _FILLING_RESULT / parts) * k * per_term, (of_a * m + of_b) * per_byte * 2 / 3)
            passes = (of_a * m + of_b + results * 4 * parts * result_passes) * per_byte
            return ((gemms + passes + KERNEL_LATENCY_US * (kernels + pieces + 1)) ** 6 + host**6) ** (1 / 6)

        return curve
