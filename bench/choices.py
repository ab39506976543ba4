"""Whether measured choices keep a block from being slower, also under a calibration that is wrong; and what they cost.

Name some parts to run only those: named, random, programs, busy, blocks.
"""

import contextlib
import dataclasses
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import cupy
import torch

import precision_select as ps
from precision_select import caches
from precision_select.hardware.calibration import Calibration, calibration_of, card_key
from precision_select.hardware.catalogue import typical_rates
from precision_select.policies import timings

from .ecosystem import seconds
from .harness import print_table
from .workloads import WORKLOADS, Setup

Work = Callable[[], Any]
RANDOM_CASES = 200
_CONTROL = "no block at all, to show the noise"
# By how much each stored rate is wrong.
CALIBRATIONS = {
    "none": {},
    "FP64 50 times slower, FP32 sums half as fast": {
        "f64_f64": 1 / 50,
        "bf16_f32": 0.5,
        "f16_f32": 0.5,
        "tf32_f32": 0.5,
    },
    "tensor cores no faster than FP32": None,
}


@contextlib.contextmanager
def stored(errors: dict[str, float] | None) -> Iterator[str]:
    """A new folder for the calibration, as on a first run."""
    rates = typical_rates(ps.detect()[0])
    if errors is None:
        wrong = dict.fromkeys(("f16_f16", "bf16_f32", "f16_f32", "tf32_f32", "int8", "f8_f32"), rates.f32_f32)
    else:
        wrong = {name: getattr(rates, name) * factor for name, factor in errors.items()}
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, PRECISION_SELECT_CACHE=folder):
        if wrong:
            Calibration(card_key(0), folder).start_afresh(dataclasses.replace(rates, **wrong), {})
        forget()
        yield folder


def forget() -> None:
    """All but the file and the compiled kernels, as in a later process."""
    calibration_of.cache_clear()
    caches.clear()
    timings.Timings.count = 0


def plain_and_ours_us(work: Work, block: Callable[[], Any] = ps.accelerate, rounds: int = 5) -> tuple[float, float]:
    """The lower quartiles, as a busy host can only add time."""
    ways, times = (contextlib.nullcontext, block), ([], [])
    for way in ways:
        with way():
            work()
    calls = min(max(round(0.002 / seconds(work)), 1), 30)
    for _ in range(rounds):
        for way, own in zip(ways, times, strict=True):
            with way():
                work()  # Python forgets what it knew of a class whose methods were replaced
                own.append(1e6 * seconds(work, calls))
    plain, ours = (statistics.quantiles(own, method="inclusive")[0] for own in times)
    return plain, ours


def normal(library: Any, dtype: str, *shape: int) -> Any:
    tensor = torch.randn(shape, dtype=getattr(torch, dtype), device="cuda")
    return tensor if library is torch else cupy.from_dlpack(tensor)


def trained(function: Callable[..., Any], *tensors: Any) -> Work:
    tensors = [x.detach().requires_grad_() for x in tensors]
    gradient = torch.randn_like(function(*tensors))
    return lambda: torch.autograd.grad(function(*tensors), tensors, gradient)


def named_cases() -> Iterator[tuple[str, Work]]:
    """Estimates alone take these from the library, and lose."""
    for xp in (torch, cupy):
        x, y = (normal(xp, "complex64", 1_000_000, 64) for _ in range(2))
        yield f"{xp.__name__}: `x.T @ y`, both 1,000,000 x 64, complex64", lambda x=x, y=y: x.T @ y
        for dtype, shape in (
            ("complex64", (4096, 64, 64)),
            ("float32", (50_000, 16, 16)),
            ("complex64", (50_000, 16, 16)),
        ):
            x, y = (normal(xp, dtype, *shape) for _ in range(2))
            yield f"{xp.__name__}: a batch of {' x '.join(map(str, shape))}, {dtype}", lambda x=x, y=y: x @ y
    x, y = normal(torch, "complex64", 137, 512, 512).real, normal(torch, "float32", 512, 512, 512)
    yield "torch: `einsum` on a real part, 137 x 512 x 512 and 512³", lambda: torch.einsum("...km,mlk->...lm", x, y)
    points = normal(torch, "float32", 8192, 128)
    yield "torch: `cdist` of 8192 x 128, with its gradient", trained(lambda x: torch.cdist(x, x), points)
    a, b = normal(torch, "float32", 20_000, 256), normal(torch, "float32", 20_000, 1)
    yield "torch: `lstsq` of 20000 x 256", lambda: torch.linalg.lstsq(a, b)
    for side in (4096, 8192):
        x, y = (normal(torch, "float32", side, side) for _ in range(2))
        yield f"torch: {side}³", lambda x=x, y=y: x @ y


def random_cases() -> Iterator[tuple[str, Work]]:
    draw, count = random.Random(35), 0
    while count < RANDOM_CASES:
        xp, unit = draw.choice((torch, cupy)), draw.choice((1, 8, 64))
        dtype = draw.choice(["float32"] * 4 + ["complex64"] * 2 + ["float64", "float64", "complex128", "float16"])
        batch = draw.choice(((), (), (), (round(2 ** draw.uniform(1, 12)),)))
        m, n, k = (max(1, round(2 ** draw.uniform(4, 14.5) / unit)) * unit for _ in range(3))
        matrices = batch[0] if batch else 1
        if not 2**28 <= matrices * m * n * k <= 2**36 or matrices * max(m * k, k * n, m * n) > 2**26:
            continue
        layouts = [draw.choice(("rows", "rows", "transposed", "transposed", "cut", "spaced")) for _ in range(2)]
        a, b = (laid_out(xp, dtype, x, *batch, *shape) for x, shape in zip(layouts, ((m, k), (k, n)), strict=True))
        has_gradients = xp is torch and draw.random() < 0.5
        name = f"{xp.__name__}, {dtype}, {matrices} of {m} x {n} x {k}, {' and '.join(layouts)}"
        name += ", gradients" * has_gradients
        yield name, trained(lambda a, b: a @ b, a, b) if has_gradients else lambda a=a, b=b: a @ b
        count += 1


def laid_out(xp: Any, dtype: str, layout: str, *shape: int) -> Any:
    *batch, rows, columns = shape
    if layout == "transposed":
        return normal(xp, dtype, *batch, columns, rows).swapaxes(-1, -2)
    if layout == "spaced":
        return normal(xp, dtype, *batch, rows, 2 * columns)[..., ::2]
    return normal(xp, dtype, *batch, rows, columns + 3 * (layout == "cut"))[..., :columns]


def named() -> None:
    rows: dict[str, list[str]] = {}
    for errors in CALIBRATIONS.values():
        with stored(errors):
            for name, work in named_cases():
                plain, ours = plain_and_ours_us(work)
                rows.setdefault(name, [name, f"{plain:.0f}"]).append(f"{ours / plain:.2f}")
    print_table("Time over plain's, by stored calibration", ["Work", "Plain, µs", *CALIBRATIONS], rows.values())


def is_passed_on(work: Work) -> bool:
    with ps.accelerate(), ps.record() as recording:
        work()
    return all(row["passed_on"] for row in recording.rows)


def randoms() -> None:
    rows, worst = [], []
    for title, errors in {**CALIBRATIONS, _CONTROL: {}}.items():
        with stored(errors) as folder:
            found, block = [], contextlib.nullcontext if title == _CONTROL else ps.accelerate
            for name, work in random_cases():
                plain, ours = plain_and_ours_us(work, block)
                if ours > 1.05 * plain + 10:  # among so many, some have met a disturbance
                    plain, ours = plain_and_ours_us(work, block, rounds=31)
                name += ", passed on" * (ours > 1.05 * plain + 10 and is_passed_on(work))
                found.append((ours - 1.05 * plain, ours / plain, plain, name))
            kinds, ratios = len(Calibration(card_key(0), folder).timings), [x[1] for x in found]
        over = [x for x in sorted(found, reverse=True) if x[0] > 10]
        worst += [[title, name, f"{plain:.0f}", f"{ratio:.2f}"] for _, ratio, plain, name in over[:8]]
        gaining = sum(ratio < 0.9 for ratio in ratios)
        rows.append(
            [
                title,
                len(over),
                gaining,
                f"{statistics.geometric_mean(ratios):.2f}",
                f"{kinds} of {timings.Timings.count}",
            ]
        )
    header = [
        "Stored calibration",
        "Over 1.05 times plain and 10 µs",
        "Gaining 10%",
        "Mean time over plain's",
        "Kinds kept",
    ]
    print_table(f"{RANDOM_CASES} random products", header, rows)
    print_table("Those over the limit", ["Stored calibration", "Work", "Plain, µs", "Time over plain's"], worst)


def run_once(work: Work) -> tuple[Any, float]:
    """Its result in a block, and the seconds that went on timing."""
    waits = []
    with mock.patch.object(timings, "note_wait", lambda start: waits.append(time.time() - start)), ps.accelerate():
        return work(), sum(waits)


def programs() -> None:
    rows = []
    for workload in WORKLOADS:
        work = workload.prepared(Setup("cuda", torch.float32))
        with stored({}):
            run_once(work)  # this compiles
        with stored({}):
            first, first_seconds = run_once(work)
            forget()
            second, second_seconds = run_once(work)
            repeats = (
                "yes"
                if not workload.error(second, first)
                else "plain differs too"
                if workload.error(work(), work())
                else "**no**"
            )
            row = [workload.name, f"{first_seconds:.2f}", f"{second_seconds:.2f}", repeats]
        for errors in CALIBRATIONS.values():
            with stored(errors):
                plain, ours = plain_and_ours_us(work, rounds=3)
                row.append(f"{ours / plain:.2f}")
        rows.append(row)
        torch.cuda.empty_cache()
    header = ["Program", "First run's timing, s", "Second run's", "The same bits", *CALIBRATIONS]
    print_table("Programs: time over plain's, by stored calibration", header, rows)


_HOG = "import cupy\nx = cupy.ones((8192, 8192), 'f')\nprint(flush=True)\nwhile True: (x @ x).sum().get()"


def busy() -> None:
    rows = []
    with subprocess.Popen([sys.executable, "-c", _HOG], stdout=subprocess.PIPE) as hog:
        try:
            hog.stdout.readline(), time.sleep(2)
            with stored({}) as folder, ps.accelerate():
                for side in (1536, 2048, 3072, 4096):
                    normal(cupy, "float32", side, side) @ normal(cupy, "float32", side, side)
                rows.append([timings.Timings.count, len(Calibration(card_key(0), folder).timings)])
        finally:
            hog.kill()
    print_table("Beside another process that fills the card", ["Kinds timed", "Kinds kept"], rows)


_ENTERING = """
import timeit, precision_select as ps
for imports in {}:
    exec(imports)
    nothing = ps.accelerate()(lambda: None)
    print(f"{{1e6 * min(timeit.repeat(nothing, number=200, repeat=9)) / 200:.0f}}")
"""


def blocks() -> None:
    rows = []
    for imports in (["import cupy"], ["import torch", "import torch._dynamo", "import cupy, cupyx.scipy.linalg"]):
        times = subprocess.check_output([sys.executable, "-c", _ENTERING.format(imports)], text=True).split()
        rows += [["; ".join(imports[: place + 1]), found] for place, found in enumerate(times)]
    print_table("Entering and leaving a block", ["After", "µs"], rows)


PARTS = {"named": named, "random": randoms, "programs": programs, "busy": busy, "blocks": blocks}


def main(names: tuple[str, ...] = ()) -> None:
    for name in names or PARTS:
        PARTS[name]()


if __name__ == "__main__":
    main(tuple(sys.argv[1:]))
