"""`ps.record`: which products ran, how, and for how long."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..errors import BadTypeError, BadValueError, must_be
from ..hardware.devices import inventory
from ..policies.op_names import Patterns, Site, readings
from ..runtime.recording.observers import as_timed
from ..runtime.recording.recorders import Recorder, Tally, recorders
from ..runtime.recording.timers import timer_of
from ..runtime.settings.snapshots import snapshot
from ..text import duration, printable, table
from .advice import closing_lines
from .json_data import gpu_data

# Of the file that `precision-select run --json` writes.
FORMAT = 1


class Recording:
    """While it is open, it takes in the products of every thread. Reading it waits for the GPU."""

    def __init__(self, measure: bool) -> None:
        self._recorder, self._depth = Recorder(measure), 0
        self._seconds = self._opened_at = 0.0

    def __enter__(self) -> "Recording":
        self._recorder.note_patterns(snapshot())
        if not self._depth:
            recorders.append(self._recorder)
            self._opened_at = time.perf_counter()
        self._depth += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth and self._recorder in recorders:
            recorders.remove(self._recorder)
            self._seconds += time.perf_counter() - self._opened_at
        with contextlib.suppress(BadValueError):  # a bad setting is for a product to report
            self._recorder.note_patterns(snapshot())

    def _tallies(self) -> list[Tally]:
        tallies = self._recorder.tallies.copy().values()
        for device in {tally.call.device for tally in tallies}:
            if device is not None and (timer := timer_of(device)):
                timer.wait()
        return sorted(tallies, key=lambda tally: -(tally.time_us or 0))

    @property
    def rows(self) -> list[dict[str, Any]]:
        """One for each op or site, shape and precision, the costliest first."""
        return [_row(tally) for tally in self._tallies()]

    @property
    def unmatched(self) -> list[str]:
        """The overrides' patterns that matched no product."""
        recorder = self._recorder
        ops = {name for name, _ in recorder.tallies.copy()} | recorder.prepared
        names = {name for op in ops for name in readings(op)}
        patterns = Patterns(given := list(recorder.patterns))
        matched = {pattern for name in names for pattern in patterns.matching(name)}
        return [pattern for pattern in given if pattern not in matched]

    def _data(self) -> dict[str, Any]:
        return {"version": FORMAT, "measured": self._recorder.measures, "rows": self.rows, "unmatched": self.unmatched}

    def __repr__(self) -> str:
        tallies = self._tallies()
        seconds = self._seconds + (time.perf_counter() - self._opened_at if self._depth else 0)
        lines = _lines(tallies, self._recorder.measures, self.unmatched)
        return "\n".join([*lines, *closing_lines(tallies, 1e6 * seconds)])


def record(measure: bool = False) -> Recording:
    """Count and time the products within a `with` block. `measure` adds their errors, which waits for the GPU.

    Print the recording for a table, or read its `rows`. `unmatched` lists the override patterns that matched nothing.
    """
    if not isinstance(measure, bool | np.bool_):
        raise BadTypeError(must_be("measure", "True or False", measure))
    return Recording(bool(measure))


def _row(tally: Tally) -> dict[str, Any]:
    call, decision, site = tally.call, tally.call.decision, tally.name if isinstance(tally.name, Site) else None
    decision = decision and (decision if call.passed_on else as_timed(decision, tally.timing))
    gain = tally.timing.gain if tally.timing else decision._measured_gain if decision else None
    ran_on = None if call.device is None else inventory().devices[call.device : call.device + 1]
    card = ran_on[0].gpu if ran_on else None
    return {
        "op": site.path if site else tally.name,
        "site": site and site.name,
        "caller": site and site.caller,
        "shapes": None if call.shapes is None else [list(shape) for shape in call.shapes],
        "dtypes": list(call.dtypes),
        "calls": tally.calls,
        "time_us": tally.time_us,
        "precision": decision and decision.precision.value,
        "source": decision and decision.source,
        "reason": decision and decision.reason,
        "passed_on": call.passed_on,
        "measured_gain": gain,
        "error": tally.error,
        "device": call.device,
        "ran_on": gpu_data(card),
        "gpu": gpu_data(decision.gpu if decision else card),
    }


def _lines(tallies: list[Tally], is_measured: bool, unmatched: list[str]) -> Iterator[str]:
    rows = list(map(_row, tallies))
    if not rows:
        yield "No product was recorded."
    for place in dict.fromkeys(map(_place, rows)):
        own = [(row, tally) for row, tally in zip(rows, tallies, strict=True) if _place(row) == place]
        products = [tally for _, tally in own if tally.call.is_product]
        calls, time_us = sum(tally.calls for tally in products), sum(tally.time_us or 0 for tally in products)
        yield printable(f"{calls} product{'s' * (calls != 1)} on {place}: {duration(time_us)}")
        header = ["op or site", "operands", "calls", "time", "precision", *["error"] * is_measured, "source"]
        yield from table([header, *(_cells(row, tally.call.is_product, is_measured) for row, tally in own)])
    if any(row["calls"] == 1 and row["device"] is not None for row in rows):
        yield "The time of a single call may include compiling or loading its kernels."
    if unmatched:
        yield printable(f"Patterns that matched nothing: {', '.join(unmatched)}")


def _place(row: dict[str, Any]) -> str:
    place = "the host" if row["device"] is None else f"GPU {row['device']}"
    place += f" ({row['ran_on']['name']})" if row["ran_on"] else ""
    return place if row["gpu"] in (None, row["ran_on"]) else f"{place}, as if on {row['gpu']['name']}"


def _cells(row: dict[str, Any], is_product: bool, is_measured: bool) -> list[object]:
    source = row["source"] if is_product else str(row["reason"]).partition(",")[0]
    source = f"{source}, measured {row['measured_gain']:.2f}x" if row["measured_gain"] else source
    shapes = "other shapes" if row["shapes"] is None else ", ".join(str(tuple(shape)) for shape in row["shapes"])
    return [
        (row["op"] or row["site"] or "others") + (f" from {row['caller']}" if row["caller"] and not row["op"] else ""),
        f"{'/'.join(dict.fromkeys(row['dtypes']))} {shapes}",
        row["calls"],
        "-" if row["time_us"] is None else duration(row["time_us"]),
        row["precision"] or "-",
        *["-" if row["error"] is None else f"{row['error']:.1e}"] * is_measured,
        f"passed on: {row['passed_on']}" if row["passed_on"] else source,
    ]
