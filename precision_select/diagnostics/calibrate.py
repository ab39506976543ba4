"""Measuring the current card."""

import datetime
import sys
from collections.abc import Callable
from typing import Any

from ..dispatch import forget_decisions
from ..dtypes import F32
from ..execution import launches
from ..execution.gemms import gemm_steps
from ..execution.program import Program, first_accepted
from ..execution.steps import Plan
from ..execution.views import Slot, dense_view
from ..hardware.calibration import card_key, store
from ..hardware.catalogue import typical_rates
from ..hardware.devices import require_gpu
from ..hardware.rates import Rates
from ..libraries import cupy_library
from ..policies.defaults import lack
from ..precisions import Precision
from ..settings import parse_settings, snapshot
from .plain import gpu_data
from .timing import burst_us, interleaved_us

_ROUNDS = 9
_BURST_US = 4000
# Past every card's L2 cache, in and out together.
_COPY_SHAPE = (8192, 4096)
# A product is as large as takes about this long by the catalogue's guess, so slow precisions stay quick.
_PRODUCT_US = 3000
_SIDES = (4096, 2048, 1024)


def calibrate() -> dict[str, Any]:
    """Measure the current GPU, use the result from now on, and store it. Returns the stored record."""
    found = require_gpu("calibration")
    import cupy
    from tqdm import tqdm

    settings = parse_settings(snapshot())
    index = cupy.cuda.runtime.getDevice()
    device = found.devices[index]
    guess = typical_rates(device.gpu)
    sides = {
        precision: next((s for s in _SIDES if 2e-6 * s**3 / guess.tflops(precision) <= _PRODUCT_US), _SIDES[-1])
        for precision in Precision
        if precision is not Precision.SPLIT_F32 and not lack(device.gpu, precision)
    }
    # Random data: on zeros a card draws less power and runs faster than it will in use.
    values = cupy.random.default_rng(0).standard_normal(_COPY_SHAPE, dtype=F32)
    target = cupy.empty_like(values)
    with tqdm(total=len(sides) + _ROUNDS, desc="calibrating", file=sys.stderr, disable=None, leave=False) as bar:
        work: dict[str, Callable[[], object]] = {"copy": _copy(values, target, index)}
        for precision, side in sides.items():
            work[precision] = _bare_gemm(values, target, precision, side, settings.backend, index)
            bar.update()
        times = interleaved_us(work, _ROUNDS, _BURST_US, bar.update)
        tiny = _copy(values[:1], target[:1], index)
        launch_us = min(burst_us(tiny, 200) for _ in range(_ROUNDS))

    tflops = {
        p.value: 2e-6 * sides[p] ** 3 / times[p] if p in sides else 0 for p in Precision if p is not Precision.SPLIT_F32
    }
    figures = {**tflops, "bandwidth_gb_s": 2e-3 * values.nbytes / times["copy"], "launch_us": launch_us}
    rates = Rates(**{name: float(f"{value:.4g}") for name, value in figures.items()})
    details = {
        "f32_accumulate_penalty": rates.f32_accumulate_penalty,
        "gpu": gpu_data(device.gpu),
        "driver_version": found.nvml.driver_version,
        "date": datetime.date.today().isoformat(),
    }
    key = card_key(index)
    assert key is not None  # cuBLAS has just run
    record = store(key, rates, details, settings.cache_folder)
    forget_decisions()
    return record


def _bound(program: Program, source: Any, target: Any) -> Callable[[], object]:
    """With `source` in slot A and `target` in slot OUT; the function keeps both alive."""
    return lambda: program.run(cupy_library(), [source.data.ptr, 0, target.data.ptr, 0, 0, 0, 0])


def _copy(source: Any, target: Any, device: int) -> Callable[[], object]:
    step = launches.finish(dense_view(Slot.OUT, F32, source.shape), [dense_view(Slot.A, F32, source.shape)])
    return _bound(Program(Plan([step]), device), source, target)


def _bare_gemm(
    values: Any, target: Any, precision: Precision, side: int, backend: str, device: int
) -> Callable[[], object]:
    """cuBLAS alone, with no conversion and no guard."""
    operands = values.reshape(-1)[: 2 * side * side].astype(precision.input_dtype, copy=False)
    both = dense_view(Slot.A, precision.input_dtype, (2 * side, side))
    result = dense_view(Slot.OUT, precision.accumulate_dtype, (side, side))
    steps = gemm_steps(both.cut(0, 0, side), both.cut(0, side, 2 * side).T, result, precision.cublas_compute_type)
    plan = Plan(list(steps))
    program = first_accepted(lambda _: plan, precision, backend, device)
    return _bound(program, operands, target)
