"""What a process of a trial's run writes down for the command to read. Each process has a file of its own."""

import contextlib
import functools
import math
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...specs import Shape

TRIAL_VARIABLE = "_PRECISION_SELECT_TRIAL"  # startup/sitecustomize.py reads it
SUFFIX = ".records"
GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly between whole numbers


class Sample(NamedTuple):
    """Some elements of an array, or a number."""

    shape: Shape
    values: Any  # in NumPy, from the places that `sampled_places` gives


class Taker(NamedTuple):
    """A call that takes values off the GPU."""

    line: str  # the program's, as "train.py:12"
    place: str  # it tells calls apart, also on one line
    arguments: int  # of that call in the program, if it is not a method of the array
    caller: str | None = None  # the program's line that called that function, which may be a helper for many values


class Process(NamedTuple):
    """The first record in a file."""

    role: str
    is_main: bool
    started: float


class Take(NamedTuple):
    taker: Taker
    number: int  # among that call's takes in this process, from 1
    thread: str
    time: float
    sample: Sample


class Fingerprint(NamedTuple):
    """Of the operands of the process's first caught call."""

    samples: list[Sample]


class Changed(NamedTuple):
    """The process first ran a call in another way than its library would."""

    time: float


class Aside(NamedTuple):
    """A time that the program would not have spent without the trial."""

    start: float
    end: float


class Note(NamedTuple):
    text: str


Record: TypeAlias = Process | Take | Fingerprint | Changed | Aside | Note


@functools.lru_cache(64)
def sampled_places(size: int, count: int) -> Any:
    """Flat indices that are spread evenly, and that follow no row or column. A smaller count gives the first ones."""
    step = max(round(GOLDEN * size), 1)
    while math.gcd(step, size) > 1:
        step += 1
    return np.arange(min(size, count)) * step % max(size, 1)


def records_in(path: Path) -> Iterator[Record]:
    """A process that was killed may have left its last one unfinished."""
    with path.open("rb") as file, contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(file)
