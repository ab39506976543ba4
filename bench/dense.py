"""FP32 in and out, beside CuPy with and without TF32, and PyTorch."""

from collections.abc import Callable
from typing import Any

import cupy
import torch

import precision_select as ps

from .harness import cupy_tf32, label, normal, print_table, sweep_operands, timed_with_errors

AUTOMATIC = [
    *((side, side, side) for side in (4096, 8192, 4097)),
    (2048, 50257, 768),
    *((m, 14336, 4096) for m in (1, 16, 128, 512)),
]
GUARDED = [(4096, 4096, 4096), (4096, 4096, 14336)]


def in_bf16(a: Any, b: Any) -> Any:
    return torch.mm(a.bfloat16(), b.bfloat16(), out_dtype=torch.float32)


def in_unguarded_f16(a: Any, b: Any) -> Any:
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        return torch.mm(a.half(), b.half()).float()
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False


def row(name: str, a: Any, b: Any, in_torch: Callable[[Any, Any], Any], precision: str | None = None) -> list[Any]:
    ta, tb = torch.from_dlpack(a), torch.from_dlpack(b)
    contestants = {
        "ours": lambda: ps.matmul(a, b, precision=precision),
        "cupy": lambda: a @ b,
        "tf32": lambda: cupy_tf32(a, b),
        "torch": lambda: in_torch(ta, tb),
    }
    cells = timed_with_errors(contestants, a.astype("d") @ b.astype("d"))
    form = "`a @ b`" if b.flags.c_contiguous else "`a @ b.T`"
    return [name, form, f"`{ps.select(a, b, precision=precision).precision}`", *cells.values()]


def main() -> None:
    cases = [(shape, in_bf16, None) for shape in AUTOMATIC] + [(s, in_unguarded_f16, "f16_f16") for s in GUARDED]
    rows = [
        row(label(*shape), *sweep_operands(1, *shape, transposed), in_torch, precision)
        for shape, in_torch, precision in cases
        for transposed in (False, True)
    ]
    half = normal(32, 2048, 128).astype(cupy.float16)
    rows.append(row(f"float16, {label(32, 2048, 2048, 128)}", half, half.swapaxes(1, 2), torch.matmul))
    header = ["M x N x K", "Form", "Precision", "Ours", "CuPy", "CuPy with TF32", "PyTorch"]
    print_table("Dense products: µs (error)", header, rows)


if __name__ == "__main__":
    main()
