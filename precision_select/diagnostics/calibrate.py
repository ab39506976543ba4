"""Measuring the current card."""

import contextlib
import datetime
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import caches
from ..algorithms.passes.finishing import finish
from ..algorithms.problem import Operand, Problem
from ..arrays.cupy_arrays import cupy_library
from ..device.backends import Backend, first_accepted
from ..device.blas.gemms import gemm_steps
from ..device.bound_plans import BoundPlan
from ..device.plans import Plan
from ..device.resources import DeviceResources, resources_of
from ..device.views import Addresses, Slot, dense_view
from ..dtypes import F8, F32, F64, I8, I32, DType
from ..errors import UnavailableError
from ..hardware.calibration import calibration_of, card_key
from ..hardware.catalogue import typical_rates
from ..hardware.devices import require_gpu
from ..hardware.rates import Rates
from ..policies.overrides import ACCURATE
from ..policies.request import lack
from ..precisions import TRAITS, ComputeType, Precision
from ..runtime.requests import chooser_for
from ..runtime.settings.options import Keywords, resolve
from ..runtime.settings.snapshots import parse_settings, restored, snapshot, snapshot_of
from .json_data import gpu_data
from .timing import burst_us, interleaved_us

_ROUNDS = 9
_BURST_US = 4000
# Past every card's L2 cache, in and out together.
_COPY_SHAPE = (8192, 4096)
# A product is as large as takes about this long by the catalogue's guess, so slow precisions stay quick.
_PRODUCT_US = 3000
_SIDES = (4096, 2048, 1024)
_TIMED_SIZES = (4096, 4096, 4096)


class _TimedGemm(NamedTuple):
    precision: Precision  # one that runs at its rate
    inputs: DType
    sums: DType
    compute_type: ComputeType


# One for each rate. Most rates are named after a precision, and are those of its own GEMM.
_GEMMS = [
    *(_TimedGemm(p, p.input_dtype, p.accumulate_dtype, p.cublas_compute_type) for p in TRAITS if TRAITS[p].rate == p),
    _TimedGemm(Precision.SPLIT_F64, I8, I32, ComputeType.CUBLAS_COMPUTE_32I),
]


def calibrate() -> dict[str, Any]:
    """Measure the current GPU afresh, use the result from now on, and store it. Returns the stored record."""
    found = require_gpu("calibration")
    import cupy
    from tqdm import tqdm

    settings = parse_settings(snapshot())
    index = cupy.cuda.runtime.getDevice()
    device, resources = found.devices[index], resources_of(index)
    guess = typical_rates(device.gpu)
    sides = {
        gemm: next((s for s in _SIDES if 2e-6 * s**3 / guess.tflops(gemm.precision) <= _PRODUCT_US), _SIDES[-1])
        for gemm in _GEMMS
        if not lack(device.gpu, gemm.precision)
    }
    # Random data: on zeros a card draws less power and runs faster than it will in use.
    values = cupy.random.default_rng(0).standard_normal(_COPY_SHAPE, dtype=F32)
    target = cupy.empty_like(values)
    with tqdm(total=len(sides) + _ROUNDS, desc="calibrating", file=sys.stderr, disable=None, leave=False) as bar:
        work: dict[object, Callable[[], object]] = {"copy": _copy(values, target, resources)}
        for gemm, side in sides.items():
            with contextlib.suppress(*[UnavailableError] * (gemm.inputs == F8)):  # not every back end has it
                work[gemm] = _bare_gemm(values, target, gemm, side, settings.backend, resources)
            bar.update()
        times = interleaved_us(work, _ROUNDS, _BURST_US, bar.update)
        tiny = _copy(values[:1], target[:1], resources)
        launch_us = min(burst_us(tiny, 200) for _ in range(_ROUNDS))

    tflops = {TRAITS[x.precision].rate: 2e-6 * sides[x] ** 3 / times[x] if x in times else 0 for x in _GEMMS}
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
    calibration = calibration_of(key, settings.cache_folder)
    record = calibration.start_afresh(rates, details)
    caches.clear()
    # The commonest choices are timed now, and all others when a program first meets them.
    with restored(snapshot_of((), {"PRECISION_SELECT_CACHE": settings.cache_folder or ""})):
        for dtype, precision in ((F32, None), (F32, ACCURATE), (F64, ACCURATE)):
            problem = Problem(Operand(dtype), Operand(dtype), 1, *_TIMED_SIZES, dtype, may_centre=True)
            options = resolve(snapshot(), Keywords(precision=precision))
            chooser_for(problem, index, options, library=cupy_library()).choose()
    return {**record, "timings": dict(calibration.timings)}


def _bound(bound: BoundPlan, source: Any, target: Any) -> Callable[[], object]:
    """With `source` in slot A and `target` in slot OUT; the function keeps both alive."""
    addresses: Addresses = {Slot.A: source.data.ptr, Slot.OUT: target.data.ptr}
    return lambda _owners=(source, target): bound.run(cupy_library(), addresses)  # type: ignore[misc]


def _copy(source: Any, target: Any, device: DeviceResources) -> Callable[[], object]:
    step = finish(dense_view(Slot.OUT, F32, source.shape), [dense_view(Slot.A, F32, source.shape)])
    return _bound(BoundPlan(Plan((step,)), device), source, target)


def _bare_gemm(
    values: Any, target: Any, gemm: _TimedGemm, side: int, backend: str, device: DeviceResources
) -> Callable[[], object]:
    """cuBLAS alone, with no conversion and no guard."""
    (precision, inputs, sums, compute_type), operands = gemm, values.reshape(-1)[: 2 * side * side]
    # For integers the floats' own low bytes are taken, which are as random as residues.
    # So they are for FP8, but without a bit that every NaN has.
    if inputs.itemsize == 1:
        operands = (operands.view(I32) & (0xBF if inputs == F8 else 0xFF)).astype(I8)
    else:
        operands = operands.astype(inputs, copy=False)
    both, result = dense_view(Slot.A, inputs, (2 * side, side)), dense_view(Slot.OUT, sums, (side, side))
    steps = gemm_steps(both.cut(0, 0, side), both.cut(0, side, 2 * side).T, result, compute_type)
    plan = Plan(tuple(steps))

    def plan_on(asked: Backend) -> Plan | None:
        return plan if asked.api and (asked.api.reads_fp8 or inputs != F8) else None

    _, bound = first_accepted(plan_on, precision, backend, device)
    return _bound(bound, operands, target)
