"""A trial's outcome, as text."""

import shlex
from collections.abc import Iterator
from typing import Any

from ...text import table
from .answers import SMALL, Counts

_LABELS = {"plain": "plain", "default": "default", "fast": "--fast"}


def summary(data: dict[str, Any]) -> Iterator[str]:
    ways = data["ways"]
    header = ["way", "time", "gain", "largest difference", f"within {data['tolerance']:g}"]
    yield from table([header, *map(_cells, ways)])
    for way in ways:
        where = way["line"] and f"line {way['line']}: {way['text']}"
        plain = way["plain_number"] and f"(plain: {way['plain_number']})"
        if parts := [part for part in (way["failure"], where and " ".join(filter(None, (where, plain)))) if part]:
            yield f"{_LABELS[way['way']]}: {', in '.join(parts)}"
    yield from _what_was_compared(data)
    if compiling := [
        f"{way['compiling_seconds']:.1f} s ({_LABELS[way['way']]})" for way in ways if way["compiling_seconds"]
    ]:
        yield f"Not counted, as it happens once: compiling our kernels took {', '.join(compiling)}."
    yield from _advice(data)


def _cells(way: dict[str, Any]) -> list[str]:
    difference, unknown = way["difference"], "" if way["way"] == "plain" else "-"
    return [
        _LABELS[way["way"]],
        "-" if way["seconds"] is None else f"{way['seconds']:.2f} s",
        unknown if way["gain"] is None or not unknown else f"{way['gain']:.2f}x",
        unknown if difference is None else f"{difference:.1e}" if difference else "none",
        "FAILS" if way["failure"] else {True: "yes", False: "NO", None: unknown and "not compared"}[way["within"]],
    ]


def _what_was_compared(data: dict[str, Any]) -> Iterator[str]:
    numbers, floor = data["numbers"], f"{data['floor']:g}"
    compared, tiny = numbers["compared"], numbers["under_floor"]
    left_out = (
        f"left out: {numbers['varying']} that vary between plain runs, {numbers['timings']} with a unit of time or rate"
    )
    if compared > tiny:
        yield f"Numbers compared: {compared}{f' ({tiny} of them under {floor})' * bool(tiny)}; {left_out}."
        yield f"A number may also differ by its last printed decimal, and one under {SMALL:g} by {floor}."
        if Counts(**numbers).has_only_counters:
            yield "Only whole numbers repeat, so the answers may NOT have been compared. Seed the program."
    else:
        kind = f"only numbers under the floor, {floor}" if tiny else "no numbers that repeat"
        yield f"The answers were NOT compared: the program prints {kind} ({left_out})."


def _advice(data: dict[str, Any]) -> Iterator[str]:
    if data["gpu"]:
        how = "with the choices of" if not data["no_gpu"] else "by imitating, for CPU tensors and our own calls,"
        yield f"It ran {how} {data['gpu']['name']}. Only a trial on that card gives its times."
    if data["command"]:
        yield f"Use: {data['command']}"
    elif not data["no_gpu"]:
        has_failed = any(way["within"] is False for way in data["ways"])
        yield f"There is no gain{' with the same answers' * has_failed}."
        yield from _places(data)
    elif not data["gpu"]:
        yield f"There is no gain, as no GPU is available ({data['no_gpu']})."
        yield from _places(data)


def _places(data: dict[str, Any]) -> Iterator[str]:
    if data["places"]:
        yield "Where the time went by default (a GPU's time shows at the line that waits for it):"
        yield from table([[f"{place['share']:4.0%}", place["place"]] for place in data["places"]])
    yield f"To time each product: {shlex.join(['precision-select', 'run', '--report', *data['program']])}"
