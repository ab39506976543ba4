"""A trial's outcome, as text."""

from collections.abc import Iterator
from typing import Any

from ...text import table
from ..programs import for_the_shell
from ..rendering import stands_in
from .answers import DOUBTFUL
from .runs import is_faster

LABELS = {"control": "control", "plain": "plain", "default": "default", "fast": "--fast"}


def summary(data: dict[str, Any]) -> Iterator[str]:
    ways = data["ways"]
    header = ["way", "time", "gain", "difference", f"within {data['tolerance']:g}", "what moved most"]
    yield from table([header, *map(_cells, ways)])
    for way in ways:
        yield from (f"{LABELS[way['way']]}: {remark}" for remark in _remarks(way, data["repeats"]))
    if data["repeats"] is False:
        yield "The program does not repeat: its first product got other operands in another run. No way gets a verdict."
        yield "Seed its own generators, such as default_rng(), and don't let it resume from an earlier run's files."
    if failure := data["control_failure"]:
        yield f"The control failed ({failure})."
        if "memory" in failure.lower():
            yield "Its shaken copies of the operands took too much memory."
        elif not ways[1]["failure"]:
            yield "It moves operands only as far as rounding does, so the program is that sensitive."
        yield "Values were judged by the tolerance alone."
    if compiling := [
        f"{way['compiling_seconds']:.1f} s ({LABELS[way['way']]})" for way in ways if way["compiling_seconds"]
    ]:
        yield f"Not counted, as it happens once: compiling our kernels took {', '.join(compiling)}."
    yield from _advice(data)


def _cells(way: dict[str, Any]) -> list[str]:
    difference, unknown = way["difference"], "" if way["way"] == "plain" else "-"
    undecided = "in doubt" if _is_doubtful(way["noise"]) or way["difference"] is not None else "not compared"
    verdict = {True: "yes", False: "FAILS" if way["failure"] else "NO", None: unknown and undecided}[way["within"]]
    return [
        LABELS[way["way"]],
        "-" if way["seconds"] is None else f"{way['seconds']:.2f} s",
        unknown if way["gain"] is None or not unknown else f"{way['gain']:.2f}x",
        unknown if difference is None else f"{float(difference):.1e}" if difference else "none",
        verdict,
        _moved(way) if way["line"] else f"{_moved(way['noise'])}, which is noise" if way["noise"] else "",
    ]


def _is_doubtful(noise: dict[str, Any] | None) -> bool:
    return noise is not None and float(noise["times_control"]) > DOUBTFUL


def _moved(found: dict[str, Any]) -> str:
    """With as many digits as show the difference."""
    values = found["value"], found["plain_value"]
    for digits in range(4, 18):
        value, plain = (x if isinstance(x, str) else f"{x:.0f}" if _is_count(x) else f"{x:.{digits}g}" for x in values)
        if value != plain or values[0] == values[1]:
            break
    return f"{found['line']}: {value} (plain: {plain})"


def _is_count(value: float) -> bool:
    return value == round(value) and abs(value) < 1e15


def _remarks(way: dict[str, Any], repeats: bool | None) -> Iterator[str]:
    if way["failure"]:
        yield way["failure"]
    if noise := way["noise"]:
        times = f"{float(noise['times_control']):.2g} times as far as rounding alone moves it"
        yield f"noise at {_moved(noise)} moved {times}"
    if way["doubt"] and repeats is not False:
        yield f"no verdict, as {way['doubt']}"
    yield from way["notes"]


def _advice(data: dict[str, Any]) -> Iterator[str]:
    if gpu := data["gpu"]:
        how = "with the choices of" if not data["no_gpu"] else "by imitating, for CPU tensors,"
        rates = f", for which the {data['rates_from']}'s rates stand in" * stands_in(gpu, data["rates_from"])
        yield f"It ran {how} {gpu['name']}{rates}. Only a trial on that card gives its times."
    if data["command"]:
        if not data["ways"][1]["within"] and not data["command"].startswith("precision-select run --fast"):
            yield "This trial does NOT vouch for the default's answers, though it is made to keep their accuracy."
        yield f"Use: {data['command']}"
    elif not data["no_gpu"]:
        plain, *others = data["ways"]
        is_held_back = any(way["failure"] or is_faster(way["seconds"], plain["seconds"]) for way in others)
        yield f"There is no gain{' with answers that are known to hold' * is_held_back}."
        yield from _places(data)
    elif not gpu:
        yield f"There is no gain, as no GPU is available ({data['no_gpu']})."
        yield from _places(data)


def _places(data: dict[str, Any]) -> Iterator[str]:
    if data["places"]:
        yield "Where the time went by default (a GPU's time shows at the line that waits for it):"
        yield from table([[f"{place['share']:4.0%}", place["place"]] for place in data["places"]])
    yield f"To time each product: {for_the_shell(['precision-select', 'run', '--report', *data['program']])}"
