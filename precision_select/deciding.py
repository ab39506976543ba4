"""Gathering what the policies need from the call, the settings and the hardware, and announcing their answer."""

import functools
import logging
import sys
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

from .errors import BadTypeError, must_be
from .hardware.calibration import card_key, measured_rates
from .hardware.catalogue import parse_gpu
from .hardware.devices import current_device, survey
from .policies.order import Request, decide
from .policies.overrides import AUTO
from .policies.problem import Decision, Problem
from .policies.requirements import parse_requirement, parse_tolerance
from .precisions import Precision, parse_precision
from .settings import Settings
from .text import printable

# As a device: specs live nowhere, so the current GPU is meant, or the host where there is none.
ANYWHERE = -1

logger = logging.getLogger("precision_select")


class Keywords(NamedTuple):
    """What `matmul`, `gemm`, `linear`, `select` and `prepare` share, not yet checked."""

    op: Any = None
    require: Any = None
    tolerance: Any = None
    precision: Any = None
    gpu: Any = None
    out_dtype: Any = None


def parse_keywords(keywords: Keywords, problem: Problem) -> Request:
    """The request as far as the call alone makes it."""
    if not isinstance(keywords.op, str | None):
        raise BadTypeError(must_be("op", "a name, such as 'model.layers.3.mlp.gate'", keywords.op))
    return Request(
        problem,
        op=keywords.op,
        precision=named_precision(keywords.precision),
        piece=keywords.precision._piece if isinstance(keywords.precision, Decision) else None,
        require=None if keywords.require is None else parse_requirement(keywords.require),
        tolerance=None if keywords.tolerance is None else parse_tolerance(keywords.tolerance),
        gpu=None if keywords.gpu is None else parse_gpu(keywords.gpu, "gpu"),
    )


def named_precision(value: Any) -> Precision | None:
    if value is None or (isinstance(value, str) and value.strip().lower() == AUTO):
        return None
    return value.precision if isinstance(value, Decision) else parse_precision(value, "precision", (AUTO, "a Decision"))


def decide_call(
    problem: Problem,
    device: int | None,
    keywords: Keywords,
    settings: Settings,
    prepared: Precision | None = None,
    piece: int | None = None,
    any_shape: bool = False,
) -> Decision:
    request = parse_keywords(keywords, problem)
    gpu = request.gpu or settings.context_gpu
    # Only the code can ask the host to imitate a card; the environment cannot.
    if device is not None:
        gpu = gpu or settings.env_gpu
    if device == ANYWHERE:
        device = None if gpu else current_device()
    real_gpu = None if device is None else survey().devices[device].gpu
    measured = None if device is None or gpu else measured_rates(card_key(device), settings.cache_folder)
    decision, warning = decide(
        replace(
            request,
            piece=request.piece or piece,
            prepared=prepared,
            overrides=(*settings.context, settings.env) if gpu or real_gpu else settings.context,
            gpu=gpu or real_gpu,
            real_gpu=real_gpu,
            measured=measured,
            any_shape=any_shape,
        )
    )
    if warning:
        warn_once(warning)
    place = decision.gpu.name if decision.gpu else "the host"
    line = printable(f"{keywords.op or 'product'} on {place}: {decision.reason} [{decision.source}]")
    if logger.isEnabledFor(logging.INFO):
        log_once(line)
    if settings.print_decisions:
        print_once(line)
    return decision


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


@functools.lru_cache(maxsize=4096)
def log_once(line: str) -> None:
    logger.info("%s", line)


@functools.lru_cache(maxsize=4096)
def print_once(line: str) -> None:
    print(f"precision_select: {line}", file=sys.stderr)
