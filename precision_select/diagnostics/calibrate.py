"""Measuring the current card."""

import datetime
import sys
from collections.abc import Callable
from typing import Any

from ..arrays.cupy_arrays import cupy_library
from ..backends.choice import first_accepted
from ..backends.program import Program
from ..backends.resources import DeviceResources, resources_of
from ..cuda.finishing import finish
from ..cuda.views import Slot, dense_view, slot_addresses
from ..dtypes import F32, I8, I32
from ..hardware.calibration import card_key, store
from ..hardware.catalogue import typical_rates
from ..hardware.devices import require_gpu
from ..hardware.rates import Rates
from ..planning.gemms import gemm_steps
from ..planning.plan import Plan, Refusal
from ..policies.defaults import lack
from ..precisions import TRAITS, ComputeType, Method, Precision
from ..runtime.lookup import forget_decisions
from ..runtime.settings import parse_settings, snapshot
from .plain import gpu_data
from .timing import burst_us, interleaved_us

_ROUNDS = 9
_BURST_US = 4000
# Past every card's L2 cache, in and out together.
_COPY_SHAPE = (8192, 4096)
# A product is as large as takes about this long by the catalogue's guess, so slow precisions stay quick.
_PRODUCT_US = 3000
_SIDES = (4096, 2048, 1024)
# The others run at the rate of one of these.
_TIMED = [p for p, traits in TRAITS.items() if traits.rate == p or traits.is_modular]


def calibrate() -> dict[str, Any]:
    """Measure the current GPU, use the result from now on, and store it. Returns the stored record."""
    found = require_gpu("calibration")
    import cupy
    from tqdm import tqdm

    settings = parse_settings(snapshot())
    index = cupy.cuda.runtime.getDevice()
    device, resources = found.devices[index], resources_of(index)
    guess = typical_rates(device.gpu)
    sides = {
        precision: next((s for s in _SIDES if 2e-6 * s**3 / guess.tflops(precision) <= _PRODUCT_US), _SIDES[-1])
        for precision in _TIMED
        if not lack(device.gpu, precision)
    }
    # Random data: on zeros a card draws less power and runs faster than it will in use.
    values = cupy.random.default_rng(0).standard_normal(_COPY_SHAPE, dtype=F32)
    target = cupy.empty_like(values)
    with tqdm(total=len(sides) + _ROUNDS, desc="calibrating", file=sys.stderr, disable=None, leave=False) as bar:
        work: dict[str, Callable[[], object]] = {"copy": _copy(values, target, resources)}
        for precision, side in sides.items():
            work[precision] = _bare_gemm(values, target, precision, side, settings.backend, resources)
            bar.update()
        times = interleaved_us(work, _ROUNDS, _BURST_US, bar.update)
        tiny = _copy(values[:1], target[:1], resources)
        launch_us = min(burst_us(tiny, 200) for _ in range(_ROUNDS))

    tflops = {TRAITS[p].rate: 2e-6 * sides[p] ** 3 / times[p] if p in sides else 0 for p in _TIMED}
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
    slots = slot_addresses(a=source.data.ptr, out=target.data.ptr)
    return lambda _owners=(source, target): program.run(cupy_library(), slots)  # type: ignore[misc]


def _copy(source: Any, target: Any, device: DeviceResources) -> Callable[[], object]:
    step = finish(dense_view(Slot.OUT, F32, source.shape), [dense_view(Slot.A, F32, source.shape)])
    return _bound(Program(Plan((step,)), device), source, target)


def _bare_gemm(
    values: Any, target: Any, precision: Precision, side: int, backend: str, device: DeviceResources
) -> Callable[[], object]:
    """cuBLAS alone, with no conversion and no guard."""
    traits, operands = TRAITS[precision], values.reshape(-1)[: 2 * side * side]
    inputs, sums, compute_type = traits.input_dtype, traits.accumulate_dtype, traits.compute_type
    if traits.is_modular:
        inputs, sums, compute_type = I8, I32, ComputeType.CUBLAS_COMPUTE_32I
        operands = operands.view(I32)  # whose low bytes are as random as residues
    operands = operands.astype(inputs, copy=False)
    both, result = dense_view(Slot.A, inputs, (2 * side, side)), dense_view(Slot.OUT, sums, (side, side))
    steps = gemm_steps(both.cut(0, 0, side), both.cut(0, side, 2 * side).T, result, compute_type)
    plan = Plan(tuple(steps))
    _, program = first_accepted(
        lambda asked: plan if asked.driver else Refusal("it is a GEMM"), Method(precision, None), backend, device
    )
    return _bound(program, operands, target)
