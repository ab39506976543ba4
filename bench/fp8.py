"""`f8_f32` beside PyTorch's BF16, with BF16 in and out. As an RTX 4090, a last pass of ours undoes the scales."""

from typing import Any

import torch

import precision_select as ps

from .harness import label, print_table, race


def row(m: int, n: int, k: int) -> dict[str, str]:
    x, w = (torch.randn(rows, k, device="cuda").bfloat16() for rows in (m, n))
    prepared, by_rows, exact = ps.prepare(w, precision="fp8"), w.T.contiguous(), x.double() @ w.double().T
    contestants: dict[str, Any] = {
        "BF16": lambda: torch.nn.functional.linear(x, w),
        "`linear`, prepared": lambda: ps.linear(x, prepared),
        "`linear`": lambda: ps.linear(x, w, precision="fp8"),
        "`x @ w.T`": lambda: ps.matmul(x, w.T, precision="fp8"),
        "`a @ b`": lambda: ps.matmul(x, by_rows, precision="fp8"),
        "prepared, as an RTX 4090": lambda: ps.linear(x, prepared, gpu="RTX 4090"),
        "`linear`, as an RTX 4090": lambda: ps.linear(x, w, precision="fp8", gpu="RTX 4090"),
    }
    errors = {name: float((run() - exact).norm() / exact.norm()) for name, run in contestants.items()}
    with ps.override("fp8"):
        chosen = ps.select(x, w.T).precision
    cells = {name: f"{time:.0f} ({errors[name]:.0e})" for name, time in race(contestants).items()}
    return {"M x N x K": label(m, n, k), **cells, "An override runs": chosen}


def main() -> None:
    shapes = *((m, 14336, 4096) for m in (4096, 1024, 256)), (4096, 4096, 14336), (4096, 4096, 4096), (4096, 1024, 4096)
    rows = [row(*shape) for shape in shapes]
    print_table("FP8: µs (error)", list(rows[0]), (list(one.values()) for one in rows))


if __name__ == "__main__":
    main()
