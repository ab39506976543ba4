"""Each precision on the user's data: its error against FP64, and its time on a GPU."""

import functools
from typing import Any

import numpy as np

from .. import api
from ..algorithms.residues.method import Residues
from ..arrays import require_library
from ..arrays.base import NUMPY
from ..arrays.cupy_arrays import cupy_library, cupy_stream
from ..dtypes import F64, complex_of, is_complex, is_double
from ..errors import BadValueError
from ..hardware.devices import inventory
from ..hardware.gpu import Gpu
from ..policies.decisions import Decision, decision_for
from ..precisions import Precision
from ..weights.weight import Weight
from .json_data import decision_data, gpu_data
from .timing import interleaved_us

_BUILT_IN_SIZES = {"gpu": (4096, 4096, 4096), "host": (256, 256, 4096)}
_FEWER_MODULI = (5, 7, 9, 11, 13)


def compare(
    a: Any = None,
    b: Any = None,
    *,
    op: str | None = None,
    require: str | None = None,
    tolerance: float | None = None,
    gpu: Gpu | str | None = None,
    out_dtype: Any = None,
) -> dict[str, Any]:
    """Run `a @ b` in each precision that can run it, and return errors, times and the automatic choice.

    GPU arrays are timed. On NumPy arrays the rounding is imitated, so there are no times. With no arrays,
    normally distributed ones are made, on the current GPU if there is one.
    """
    if a is None and b is None:
        a, b = built_in_matrices()
    automatic = api.select(a, b, op=op, require=require, tolerance=tolerance, gpu=gpu, out_dtype=out_dtype)
    a, b = (x if isinstance(x, Weight) else require_library(x, name).plain(x) for name, x in (("a", a), ("b", b)))
    decisions = {}
    for precision in Precision:
        choose = functools.partial(api.select, a, b, precision=precision, gpu=gpu, out_dtype=out_dtype)
        # With a tolerance, each precision is shown as it would run to meet it, if it can.
        decision = _if_possible(choose, tolerance=tolerance) or _if_possible(choose)
        if decision and decision.precision is precision:  # an override's floor may have lifted it
            decisions[precision] = decision
    ladder = _with_fewer_moduli(a, b, list(decisions.values()), gpu) if is_double(automatic.out_dtype) else []
    work = {
        decision: functools.partial(api.matmul, a, b, precision=decision, out_dtype=automatic.out_dtype)
        for decision in (*decisions.values(), *ladder)
    }

    wide = complex_of(F64) if is_complex(automatic.out_dtype) else F64
    unbound = (x._thawed() if isinstance(x, Weight) else x for x in (a, b))
    exact = api.matmul(*unbound, precision=Precision.F64_F64, out_dtype=wide)
    library = require_library(exact, "the result")
    device = library.signature(exact).device
    exact = library.download(exact)
    errors = {decision: errors_against(library.download(run()), exact) for decision, run in work.items()}
    times = {}
    if device is not None:
        import cupy

        with cupy.cuda.Device(device), cupy_stream(library.stream(device)):
            times = interleaved_us(work)

    def row(decision: Decision) -> dict[str, Any]:
        return {
            "precision": decision.precision.value,
            "moduli": _moduli_of(decision),
            **errors[decision],
            "expected_error": decision.expected_error,
            "time_us": times.get(decision),
        }

    return {
        "a": _operand_data(a),
        "b": _operand_data(b),
        "ran_on": gpu_data(None if device is None else inventory().devices[device].gpu),
        "imitated": device is None,
        "tolerance": tolerance,
        "automatic": decision_data(automatic),
        "precisions": list(map(row, decisions.values())),
        "ladder": list(map(row, ladder)),
    }


def _with_fewer_moduli(a: Any, b: Any, decisions: list[Decision], gpu: Gpu | str | None) -> list[Decision]:
    """`split_f64` with fewer moduli, which is what a tolerance can choose between FP32 and FP64."""
    return [
        api.select(a, b, precision=decision_for(Residues(x.precision, count)), gpu=gpu, out_dtype=x.out_dtype)
        for x in decisions
        for count in _FEWER_MODULI
        if _moduli_of(x) not in (None, count)
    ]


def _moduli_of(decision: Decision) -> int | None:
    return decision._method.moduli if isinstance(decision._method, Residues) else None


def built_in_matrices() -> tuple[Any, Any]:
    on_gpu = inventory().can_run
    m, n, k = _BUILT_IN_SIZES["gpu" if on_gpu else "host"]
    random, library = np.random.default_rng(0), cupy_library() if on_gpu else NUMPY
    a, b = (library.from_numpy(random.standard_normal(shape, np.float32)) for shape in ((m, k), (k, n)))
    return a, b


def errors_against(result: Any, exact: Any) -> dict[str, Any]:
    """Relative errors in norm over the elements that are finite in both, and a count of those that disagree."""
    result, exact = np.atleast_2d(result).astype(exact.dtype), np.atleast_2d(exact)
    finite, exactly_finite = np.isfinite(result), np.isfinite(exact)
    both = finite & exactly_finite
    with np.errstate(all="ignore"):
        sizes, misses = np.abs(np.where(both, exact, 0)), np.abs(np.where(both, result - exact, 0))
        # Relative to each row's largest, so that squares neither overflow nor vanish.
        tops = np.maximum(sizes.max(-1, initial=0), misses.max(-1, initial=0))
        tops[tops == 0] = 1
        size, miss = (np.linalg.norm(x / tops[..., None], axis=-1) for x in (sizes, misses))
        weights = tops / tops[size + miss > 0].max(initial=np.finfo(F64).tiny)
        weights[size + miss == 0] = 0
    return {
        "error": _ratio(np.linalg.norm(miss * weights), np.linalg.norm(size * weights)),
        "worst_row_error": max(map(_ratio, miss.flat, size.flat), default=0.0),
        "non_finite_mismatches": int(np.count_nonzero(finite != exactly_finite)),
    }


def _ratio(miss: Any, size: Any) -> float:
    """Where the exact result is zero, any miss counts as wholly wrong."""
    return float(miss / size) if size else float(miss > 0)


def _if_possible(choose: Any, **keywords: Any) -> Decision | None:
    try:
        return choose(**keywords)
    except BadValueError:
        return None


def _operand_data(operand: Any) -> dict[str, Any]:
    kind = operand._encoding.type if isinstance(operand, Weight) else operand.dtype
    return {"shape": list(operand.shape), "dtype": getattr(kind, "name", str(kind).removeprefix("torch."))}
