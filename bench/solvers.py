"""Factorizations within a block, beside the library's own: times with the check, and both residuals.

`--sizes` adds a sweep over sizes and conditions.
"""

import contextlib
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import cupy
import cupyx.scipy.linalg
import torch

import precision_select as ps
from precision_select.accelerating.gains import Outlook
from precision_select.solvers.arithmetic import Arithmetic

from .ecosystem import seconds
from .harness import print_table
from .workloads import in_norm

_PROBES = 16
F32, F64, C64, C128 = torch.float32, torch.float64, torch.complex64, torch.complex128


def wide(x: Any) -> Any:
    return x.to(C128 if x.is_complex() else F64)


def normal(m: int, n: int, dtype: Any) -> Any:
    return torch.randn(m, n, dtype=dtype, device="cuda")


def definite(n: int, dtype: Any) -> list[Any]:
    a = normal(n, n, dtype)
    a = (a + a.T) / (3 * n**0.5)
    a.diagonal().add_(1)
    return [a]


def kernel(n: int, dtype: Any, jitter: float = 1e-2) -> list[Any]:
    points = torch.rand(n, 8, dtype=torch.float64, device="cuda")
    a = torch.cdist(points, points).square_().div_(-2).exp_().to(dtype)
    a.diagonal().add_(jitter)
    return [a]


def system(n: int, columns: int, dtype: Any) -> list[Any]:
    return [torch.linalg.cholesky(*kernel(n, dtype)), normal(n, columns, dtype)]


def tall(m: int, n: int, dtype: Any, condition: float = 1) -> list[Any]:
    exact = C128 if dtype.is_complex else F64
    mixing = torch.linalg.qr(normal(n, n, exact)).Q * condition ** -torch.linspace(0, 1, n).cuda()[:, None]
    return [(normal(m, n, exact) @ mixing).to(dtype)]


def square(n: int, dtype: Any, scale: float = 1) -> list[Any]:
    return [normal(n, n, dtype) * scale]


def conditioned(n: int, dtype: Any, condition: float) -> list[Any]:
    left, right = (torch.linalg.qr(normal(n, n, dtype)).Q for _ in range(2))
    return [left * condition ** -torch.linspace(0, 1, n).cuda() @ right]


def graded(n: int, dtype: Any, decades: float) -> list[Any]:
    return [normal(n, n, dtype) * torch.logspace(0, -decades, n, device="cuda")[:, None]]


def residual(a: Any, *factors: Any, is_orthogonal: bool = False) -> float:
    """Of a product of factors, in FP64. The first one's distance from orthogonality may count too."""
    found = x = normal(a.shape[1], _PROBES, wide(a[:1]).dtype)
    for factor in reversed(factors):
        found = wide(factor) @ found
    q = wide(factors[0]) if is_orthogonal else None
    return max(in_norm(found, wide(a) @ x), 0 if q is None else in_norm(q.mH @ (q @ x), x))


def backward_error(x: Any, a: Any, b: Any) -> float:
    a, x = wide(a), wide(x[:, :_PROBES])
    return float(torch.linalg.norm(a @ x - b[:, :_PROBES]) / (a.abs().square() @ x.abs().square()).sum().sqrt())


def inverse_error(x: Any, a: Any) -> float:
    """The smaller of its two residuals, as a solver leaves only one of them small."""
    identity = torch.eye(len(a), _PROBES, device="cuda")
    return min(backward_error(x, a, identity), backward_error(x.T, a.T, identity))


def exponential_error(x: Any, a: Any) -> float:
    """Against Taylor's series in FP64, for a matrix whose 2-norm is small."""
    a, expected = wide(a), (probes := normal(len(a), _PROBES, F64))
    for k in range(40, 0, -1):
        expected = probes + a @ expected / k
    return in_norm(wide(x) @ probes, expected)


def lu_residual(factors: Any, pivots: Any, a: Any) -> float:
    return residual(a, *torch.lu_unpack(factors, pivots))


class Routine(NamedTuple):
    in_torch: Callable[..., Any]
    in_cupy: Callable[..., Any] | None
    error: Callable[..., float]  # of the results, and then the arguments


CHOLESKY = Routine(
    lambda a: [torch.linalg.cholesky_ex(a).L], lambda a: [cupy.linalg.cholesky(a)], lambda x, a: residual(a, x, x.mH)
)
TRIANGULAR = Routine(
    lambda a, b: [torch.linalg.solve_triangular(a, b, upper=False)],
    lambda a, b: [cupyx.scipy.linalg.solve_triangular(a, b, lower=True)],
    backward_error,
)
QR = Routine(
    lambda a: torch.linalg.qr(a), lambda a: cupy.linalg.qr(a), lambda q, r, a: residual(a, q, r, is_orthogonal=True)
)
SVD = Routine(
    lambda a: torch.linalg.svd(a, False),
    lambda a: cupy.linalg.svd(a, False),
    lambda u, s, vt, a: residual(a, u, s[:, None] * vt, is_orthogonal=True),
)
LSTSQ = Routine(
    lambda a, b: torch.linalg.lstsq(a, b)[:1],
    lambda a, b: cupy.linalg.lstsq(a, b)[:1],
    lambda x, a, b: in_norm(x, torch.linalg.lstsq(a.double(), b.double()).solution),
)
SOLVE = Routine(lambda a, b: [torch.linalg.solve(a, b)], lambda a, b: [cupy.linalg.solve(a, b)], backward_error)
PINV = Routine(
    lambda a: [torch.linalg.pinv(a)],
    lambda a: [cupy.linalg.pinv(a)],
    lambda x, a: in_norm(x, torch.linalg.lstsq(wide(a), torch.eye(len(a)).to(wide(a[:1]))).solution),
)
INV = Routine(lambda a: [torch.linalg.inv(a)], lambda a: [cupy.linalg.inv(a)], inverse_error)
CHOLESKY_INVERSE = Routine(
    lambda a: [torch.cholesky_inverse(a)], None, lambda x, a: inverse_error(x, wide(a) @ wide(a).mH)
)
EXP = Routine(lambda a: [torch.linalg.matrix_exp(a)], None, exponential_error)
LU = Routine(lambda a: torch.linalg.lu_factor(a), None, lu_residual)
SLOGDET = Routine(lambda a: torch.linalg.slogdet(a)[1:], None, lambda x, a: in_norm(x, torch.linalg.slogdet(a.T)[1]))
CASES = [
    *((f"Cholesky, {n}", CHOLESKY, partial(definite, n, F32)) for n in (16384, 32768)),
    ("Cholesky of a kernel matrix, 16384", CHOLESKY, partial(kernel, 16384, F32)),
    ("triangular solve, 8192 x 8192", TRIANGULAR, partial(system, 8192, 8192, F32)),
    ("QR, 100000 x 512", QR, partial(tall, 100_000, 512, F32)),
    ("the same, condition 1e5", QR, partial(tall, 100_000, 512, F32, 1e5)),
    ("QR, 100000 x 512, float64", QR, partial(tall, 100_000, 512, F64)),
    ("the same, condition 1e12", QR, partial(tall, 100_000, 512, F64, 1e12)),
    ("QR, 8192 x 1024", QR, partial(tall, 8192, 1024, F32)),
    ("SVD, 100000 x 512", SVD, partial(tall, 100_000, 512, F32)),
    ("the same, condition 1e5", SVD, partial(tall, 100_000, 512, F32, 1e5)),
    ("least squares, 100000 x 512", LSTSQ, lambda: [*tall(100_000, 512, F32), normal(100_000, 1, F32)]),
    *((f"SVD, {n} x {n}", SVD, partial(square, n, F32)) for n in (1024, 4096)),
    ("SVD, 512 x 512, complex64, rows graded over 1e6", SVD, partial(graded, 512, C64, 6)),
    ("SVD, 512 x 512, complex128", SVD, partial(square, 512, C128)),
    ("the same, condition 1e10", SVD, partial(conditioned, 512, C128, 1e10)),
    ("the same, singular", SVD, partial(conditioned, 512, C128, 1e20)),
    ("the same, rows graded over 1e6", SVD, partial(graded, 512, C128, 6)),
    ("SVD, 2048 x 2048, float64", SVD, partial(square, 2048, F64)),
    ("the same, condition 1e12", SVD, partial(conditioned, 2048, F64, 1e12)),
    ("`pinv`, 1500 x 1024", PINV, partial(tall, 1500, 1024, F32)),
    ("`inv`, 16384", INV, partial(square, 16384, F32)),
    ("`solve`, 8192 x 8192", SOLVE, lambda: [normal(8192, 8192, F32), normal(8192, 8192, F32)]),
    ("`cholesky_inverse`, 8192", CHOLESKY_INVERSE, lambda: system(8192, 1, F32)[:1]),
    ("`matrix_exp`, 4096", EXP, partial(square, 4096, F32, 1 / 64)),
    ("the same, with a 1-norm of 3", EXP, partial(square, 4096, F32, 1 / 1200)),
    ("the same, with a 1-norm of 0.03", EXP, partial(square, 4096, F32, 1e-5)),
]
IN_SLOW_FP64 = [
    ("Cholesky, 8192", CHOLESKY, partial(kernel, 8192, F64)),
    ("triangular solve, 8192 x 8192", TRIANGULAR, partial(system, 8192, 8192, F64)),
    ("`solve`, 8192 x 1", SOLVE, lambda: [normal(8192, 8192, F64), normal(8192, 1, F64)]),
    ("`solve`, 8192 x 2048", SOLVE, lambda: [normal(8192, 8192, F64), normal(8192, 2048, F64)]),
    ("QR, 100000 x 512", QR, partial(tall, 100_000, 512, F64)),
    ("`lu_factor`, 8192", LU, partial(square, 8192, F64)),
    ("`inv`, 8192", INV, partial(square, 8192, F64)),
    ("`slogdet`, 8192", SLOGDET, partial(square, 8192, F64)),
    ("`solve`, 8192 x 1, complex128", SOLVE, lambda: [normal(8192, 8192, C128), normal(8192, 1, C128)]),
    ("Cholesky, 8192, complex128", CHOLESKY, lambda: [(x := normal(8192, 9000, C128)) @ x.mH]),
    ("`matrix_exp`, 4096", EXP, partial(square, 4096, F64, 1 / 64)),
]
SIZES = [
    *((f"Cholesky, {n}", CHOLESKY, partial(kernel, n, F32)) for n in (512, 4096, 8192, 10001, 12288)),
    ("least squares, 20000 x 256", LSTSQ, lambda: [*tall(20_000, 256, F32, 1e3), normal(20_000, 1, F32)]),
    ("the same, 2048 right-hand sides", LSTSQ, lambda: [*tall(20_000, 256, F32, 1e3), normal(20_000, 2048, F32)]),
    ("Cholesky, 12288, not definite", CHOLESKY, partial(kernel, 12288, F32, -1e-3)),
    *(
        (f"triangular solve, {n} x {columns}", TRIANGULAR, partial(system, n, columns, F32))
        for n, columns in ((2048, 2048), (2048, 32768), (4096, 4096), (4099, 8191), (8192, 1024), (16384, 512))
    ),
    *(
        (f"QR, {m} x {n}, {str(dtype)[6:]}, condition {condition:.0e}", QR, partial(tall, m, n, dtype, condition))
        for m, n in ((2048, 64), (2048, 512), (20_000, 128), (1_000_000, 32), (30_001, 301), (16384, 2048))
        for dtype, condition in ((F32, 1), (F32, 1e9), (F64, 1e5), (F64, 1e18))
    ),
]


def in_both(routine: Routine, arrays: list[Any]) -> Iterator[Callable[[], Any]]:
    yield partial(routine.in_torch, *arrays)
    if routine.in_cupy:
        yield partial(routine.in_cupy, *map(cupy.from_dlpack, arrays))
    cupy.get_default_memory_pool().free_all_blocks()
    torch.cuda.empty_cache()


def compared(name: str, routine: Routine, make: Callable[[], list[Any]], rounds: int = 3) -> list[object]:
    row, arrays = [name], make()
    for work in in_both(routine, arrays):
        ways, errors = (contextlib.nullcontext, ps.accelerate), []
        for way in ways:
            with way():
                found = work()
            errors.append(routine.error(*(x if torch.is_tensor(x) else torch.from_dlpack(x) for x in found), *arrays))
            del found
        calls, times = max(round(0.01 / seconds(work)), 1), [[], []]
        for _ in range(rounds):
            for way, own in zip(ways, times, strict=True):
                with way():
                    own.append(seconds(work, calls))
        theirs, ours = map(statistics.median, times)
        row += [
            f"{1000 * theirs:.1f} ({errors[0]:.0e})",
            f"{1000 * ours:.1f} ({errors[1]:.0e})",
            f"{theirs / ours:.2f}",
        ]
    return row + [""] * (7 - len(row))


def as_on_a_geforce(name: str, routine: Routine, make: Callable[[], list[Any]]) -> list[object]:
    arrays, gains = make(), []
    (m, n), columns = arrays[0].shape, arrays[-1].shape[1]
    whole = {CHOLESKY: n**3 / 6, TRIANGULAR: n * n * columns / 2, SOLVE: n**3 / 3 + n * n * columns, QR: 2 * m * n * n}
    whole |= {LU: n**3 / 3, SLOGDET: n**3 / 3, INV: n**3, EXP: 7 * n**3}
    deciding = mock.patch.object(Outlook, "of", side_effect=lambda gain: gains.append(gain) or Outlook.LIKELY)
    counting = mock.patch.object(Arithmetic, "_count", autospec=True, side_effect=Arithmetic._count)
    with ps.accelerate(), ps.override(gpu="RTX 4090"), ps.record() as recording, counting as count, deciding:
        found = routine.in_torch(*arrays)
    counts = (call.args[2] for call in count.call_args_list if call.args[1] == "f64_f64")
    errors = (f"{routine.error(*x, *arrays):.0e}" for x in (routine.in_torch(*arrays), found))
    return [name, *errors, recording.rows[0]["passed_on"] or f"{sum(counts) / whole[routine]:.1%}", f"{gains[0]:.1f}"]


def main() -> None:
    torch.manual_seed(0)
    header = ["Work", "PyTorch", "within a block", "Gain", "CuPy", "within a block", "Gain"]
    print_table("Factorizations, float32 unless said: ms (residual)", header, (compared(*case) for case in CASES))
    print_table(
        "Float64 as on an RTX 4090",
        ["Work", "The library's residual", "Ours", "Multiplications still in FP64", "Estimated gain"],
        (as_on_a_geforce(*case) for case in IN_SLOW_FP64),
    )
    if "--sizes" in sys.argv:
        print_table("Sizes and conditions", header, (compared(*case) for case in SIZES))


if __name__ == "__main__":
    main()
