"""FP32 in and out, a @ b.T, beside CuPy and PyTorch."""

from collections.abc import Iterator
from typing import Any

import cupy
import torch

import precision_select as ps
from precision_select.diagnostics.timing import interleaved_us

from .harness import SWEEP, host_us, label, normal, print_table, race, sweep_operands, verdict

# The shape, and the speed-ups to reach over CuPy and over the best PyTorch.
AUTOMATIC = [
    ((4096, 4096, 4096), 10, 0.97),
    ((8192, 8192, 8192), 10, 0.97),
    ((2048, 50257, 768), None, 2.2),
    ((4097, 4097, 4097), None, 3.3),
    *(((m, 14336, 4096), None, 1.2) for m in (1, 16, 128, 512)),
]
GUARDED = [((4096, 4096, 4096), 0.97), ((4096, 4096, 14336), 0.8)]


def row(name: str, precision: str, times: dict[str, float], cupy_target: float | None, target: float) -> list[Any]:
    ours, over_cupy = times["ours"], times["cupy"] / times["ours"]
    return [
        name,
        f"`{precision}`",
        *(f"{times[who]:.0f}" for who in ("ours", "cupy", "torch")),
        verdict(over_cupy, cupy_target) if cupy_target else f"{over_cupy:.3g}x",
        verdict(times["torch"] / ours, target),
    ]


def automatic(shape: tuple[int, int, int], cupy_target: float | None, target: float) -> list[Any]:
    a, b = sweep_operands(1, *shape)
    ta, tb = torch.from_dlpack(a), torch.from_dlpack(b.T)
    times = race(
        {
            "ours": lambda: ps.matmul(a, b),
            "cupy": lambda: a @ b,
            "torch": lambda: torch.mm(ta.bfloat16(), tb.bfloat16().T, out_dtype=torch.float32),
        }
    )
    return row(label(*shape), ps.select(a, b).precision, times, cupy_target, target)


def batched_float16() -> list[Any]:
    a = normal(32, 2048, 128).astype(cupy.float16)
    b, ta = a.swapaxes(1, 2), torch.from_dlpack(a)
    times = race({"ours": lambda: ps.matmul(a, b), "cupy": lambda: a @ b, "torch": lambda: torch.matmul(ta, ta.mT)})
    return row("float16, (32, 2048, 128) by its transpose", ps.select(a, b).precision, times, 8, 0.9)


def guarded(shape: tuple[int, int, int], target: float) -> list[Any]:
    a, b = sweep_operands(1, *shape)
    ta, tb = torch.from_dlpack(a), torch.from_dlpack(b.T)
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        times = race(
            {
                "ours": lambda: ps.matmul(a, b, precision="f16_f16"),
                "cupy": lambda: a @ b,
                "torch": lambda: torch.mm(ta.half(), tb.half().T).float(),
            }
        )
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
    return row(f"{label(*shape)}, guarded", "f16_f16", times, None, target)


def host_time() -> Iterator[list[Any]]:
    a, b = sweep_operands(1, 64, 64, 64)
    times = interleaved_us({"ours": lambda: ps.matmul(a, b), "cupy": lambda: a @ b}, 31, timer=host_us)
    ratio = verdict(times["ours"] / times["cupy"], 1.15, at_most=True)
    yield ["64 x 64 x 64", f"{times['ours']:.1f}", f"{times['cupy']:.1f}", ratio]
    tall = normal(400, 64)
    ours, theirs = (iter([tall[:rows] for rows in range(first, 400, 2)]) for first in (100, 101))
    first = host_us(lambda: ps.matmul(next(ours), b), 150), host_us(lambda: next(theirs) @ b, 150)
    yield ["a new shape each call", *(f"{value:.0f}" for value in first), f"{first[0] / first[1]:.3g}x"]


def swept(shape: tuple[int, ...]) -> list[Any]:
    a, b = sweep_operands(*shape)
    times = race({"ours": lambda: ps.matmul(a, b), "cupy": lambda: a @ b}, 9)
    speed_up = verdict(times["cupy"] / times["ours"], 0.85)
    return [label(*shape), f"`{ps.select(a, b).precision}`", f"{times['ours']:.0f}", f"{times['cupy']:.0f}", speed_up]


def main() -> None:
    rows = [*(automatic(*case) for case in AUTOMATIC), batched_float16(), *(guarded(*case) for case in GUARDED)]
    header = ["M x N x K", "Precision", "Ours, µs", "CuPy, µs", "PyTorch, µs", "Over CuPy", "Over PyTorch"]
    print_table("Dense products", header, rows)
    print_table("Host time a call", ["M x N x K", "Ours, µs", "CuPy, µs", "Ours over CuPy's"], host_time())
    print_table("Sweep", ["M x N x K", "Precision", "Ours, µs", "CuPy, µs", "Over CuPy"], map(swept, SWEEP))


if __name__ == "__main__":
    main()
