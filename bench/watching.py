"""What it costs a program that `trial` watches the values which leave the GPU. Both ways take turns in one process."""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import cupy
import torch

from precision_select.accelerating.libraries import COMPILER
from precision_select.accelerating.patches import Patches
from precision_select.cli.trial.inside import cupy_values, torch_values
from precision_select.cli.trial.inside.watcher import Watcher

from .tables import print_table

ROUNDS = 15


def works(folder: Path) -> dict[str, tuple[Callable[[], object], int]]:
    """Each with the calls in one round."""
    x, rows = torch.randn(1000, device="cuda"), torch.randn(256, 1000, device="cuda")
    number, array = x[0], cupy.asarray(x)
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, device="cuda") for _ in range(4)))
    batch = torch.randn(256, 1024)
    state = {str(place): torch.randn(2**21, device="cuda") for place in range(8)}

    def step() -> float:
        model.zero_grad()
        loss = model(batch.to("cuda")).square().mean()
        loss.backward()
        return loss.item()

    return {
        "nothing but `item()`": (lambda: number.item(), 10_000),
        "`x.sum().item()`": (lambda: x.sum().item(), 5000),
        "`float(x.sum())` in CuPy": (lambda: float(array.sum()), 3000),
        "`cpu().numpy()` of 1 MB": (lambda: rows.cpu().numpy(), 300),
        "a small forward and backward pass, with `item()`": (step, 50),
        "`torch.save` of 64 MB": (lambda: torch.save(state, folder / "state.pt"), 1),
    }


def microseconds(work: Callable[[], object], calls: int) -> float:
    work()  # Python forgets what it knew of a class whose methods were replaced
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return 1e6 * (time.perf_counter() - start) / calls


def compared(name: str, work: Callable[[], object], calls: int, watcher: Watcher) -> list[str]:
    plain, watched = [], []
    for _ in range(ROUNDS):
        plain.append(microseconds(work, calls))
        patches = Patches()
        torch_values.install(patches, "torch", watcher)
        if COMPILER in sys.modules:
            torch_values.install(patches, COMPILER, watcher)
        cupy_values.install(patches, "cupy", watcher)
        watched.append(microseconds(work, calls))
        patches.undo()
    ratio = statistics.median(one / other for one, other in zip(watched, plain, strict=True))
    return [name, f"{statistics.median(plain):.1f}", f"{statistics.median(watched):.1f}", f"{ratio - 1:.1%}"]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        watcher = Watcher(Path(name), is_main=True, is_imitated=False)
        rows = (compared(title, *work, watcher) for title, work in works(Path(name)).items())
        print_table("Watching for a trial: us a call", ["Work", "Plain", "Watched", "Cost"], rows)


if __name__ == "__main__":
    main()
