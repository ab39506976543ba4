"""Diagnostics as lines of plain text."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from ..errors import BadValueError
from ..hardware.catalogue import CATALOGUE
from ..policies.choosing import Timing
from ..text import table

_SHOWN_TIMINGS = 20

Data: TypeAlias = dict[str, Any]

_WAYS = {"default": "run, or a block", "fast": "with fast", "call": "our own call"}


def report(data: Data) -> Iterator[str]:
    for entry in data["gpus"]:
        yield from _card(f"GPU {entry['index']}:", entry)
    if not data["gpus"]:
        yield from ("No GPU is available. NumPy arrays still run, on the host.", "")
    if data["problems"]:
        yield from ("Problems", *(f"  - {problem}" for problem in data["problems"]), "")
    for entry in data["as_if"]:
        yield from _card("As if on", entry)
    yield "Overrides in force"
    yield from table([*data["overrides"].items()] or [["none"]])
    yield from (f"  {name}={text} changes cuBLAS's numerics" for name, text in data["cublas_variables"].items())
    yield from ("", f"Calibration in {data['calibration']['folder']}")
    for file in data["calibration"]["files"]:
        if file["record"]:
            yield from (f"  {line}" for line in calibration(file["record"]))
        else:
            yield f"  {file['path']} is ignored: {file['failure']}"
    if not data["calibration"]["files"]:
        yield "  none stored; `precision-select calibrate` measures the card"
    yield from ("", "Libraries")
    versions = {**data["packages"], "NVIDIA driver": data["driver_version"] or "not found"}
    loaded = [(library["name"], library["version"] or "unknown", library["path"]) for library in data["libraries"]]
    yield from table([*((name, version, "") for name, version in versions.items()), *loaded])
    yield ""
    tests = {f"GPU {entry['index']}": entry["self_test"] for entry in data["gpus"]}
    for place, test in {**tests, "the host": data["host_self_test"]}.items():
        if test:
            failed = [check for check in test["checks"] if check["failure"]]
            yield f"Self-test on {place}: {len(test['checks']) - len(failed)} of {len(test['checks'])} checks passed"
            yield from table([(check["backend"], check["precision"], check["failure"]) for check in failed])
    yield f"Verdict: {data['verdict']}"


def fleet(data: Data) -> Iterator[str]:
    yield f"{len(data['workers'])} workers at {data['scheduler']}"
    for worker in data["workers"]:
        yield ""
        if worker["failure"]:
            yield f"{worker['address']}: failed: {worker['failure']}"
        else:
            yield f"{worker['address']}: {_gpu(worker['gpu'])}"
            yield from _operations(worker["operations"])
    if data["warnings"]:
        yield from ("", *(f"Warning: {warning}" for warning in data["warnings"]))
        yield "To make them agree, name a precision in the call or in ps.override."


def decision(data: Data) -> Iterator[str]:
    yield f"{data['a']} ({data['m']}, {data['k']}) @ {data['b']} ({data['k']}, {data['n']}) on {_gpu(data['gpu'])}"
    ways = {_WAYS[name]: way for name, way in data["ways"].items() if way}
    header = ("way", "precision", "typical error", "worst case", "gain")
    rows = [
        (name, _precision(way), f"{way['typical_error']:.1e}", f"{way['expected_error']:.1e}", _gain(way) or "-")
        for name, way in ways.items()
    ]
    yield from table([header, *rows])
    yield "Why"
    yield from table([(name, way["reason"]) for name, way in ways.items()])
    guard = "needs the guard" if data["needs_guard"] else "needs no guard"
    yield f"Our own call's source is {data['source']}. It {guard}, and its result is {data['out_dtype']}."
    if len(ways) == 1:
        yield "A block takes only products whose operands have one type, and are not quantized."
    yield _estimates(data)


def model(data: Data) -> Iterator[str]:
    weights = data["weights"]
    place = f" on {_gpu(weights[0]['gpu'])}" if weights else ""
    yield f"{data['path']}: {len(weights)} weights, {data['tokens']} tokens{place}"
    rows = [(w["name"], w["type"], " x ".join(map(str, w["shape"])), w["precision"], _why(w)) for w in weights]
    yield from table([("weight", "type", "shape", "precision", "reason"), *rows])


def comparison(data: Data) -> Iterator[str]:
    operands = " @ ".join(f"{x['dtype']} {tuple(x['shape'])}" for x in (data["a"], data["b"]))
    place = "the host, with imitated rounding and so no times" if data["imitated"] else data["ran_on"]["name"]
    yield f"{operands} on {place}"
    automatic = data["automatic"]
    rows = [
        (
            row["precision"] + (f", {row['moduli']} moduli" if row["moduli"] else ""),
            *(f"{row[name]:.1e}" for name in ("error", "worst_row_error", "expected_error")),
            "-" if row["time_us"] is None else f"{row['time_us']:.1f}",
            ("<- automatic " if row["precision"] == automatic["precision"] and row not in data["ladder"] else "")
            + (f"{row['non_finite_mismatches']} differ in being finite" if row["non_finite_mismatches"] else ""),
        )
        for row in _in_order(data["precisions"], data["ladder"])
    ]
    yield from table([("precision", "error", "worst row", "estimate", "time (us)", ""), *rows])
    yield f"Automatic on {_gpu(automatic['gpu'])}: {automatic['reason']}"


def _in_order(rows: list[Data], ladder: list[Data]) -> Iterator[Data]:
    for row in rows:
        yield from sorted([*ladder, row], key=lambda rung: rung["moduli"]) if row["moduli"] else [row]


def calibration(record: Data) -> Iterator[str]:
    card, timings = record["card"], list(record.get("timings", {}).items())
    yield f"{card['model']}, {card['multiprocessors']} multiprocessors, cuBLAS {card['cublas_version']}"
    if rates := dict(record.get("rates") or {}):
        units = (("memory", "bandwidth_gb_s", "GB/s"), ("launch", "launch_us", "us"))
        others = [(label, f"{rates.pop(name):g} {unit}") for label, name, unit in units if name in rates]
        penalty = ("FP32 accumulation", "slower than FP16" if record.get("f32_accumulate_penalty") else "no penalty")
        yield from table([*((name, f"{rate} TFLOP/s") for name, rate in rates.items() if rate), *others, penalty])
    if timings:
        latest = f"; these are the last {_SHOWN_TIMINGS}, and --json has all" * (len(timings) > _SHOWN_TIMINGS)
        yield f"Kinds of work that have been timed: {len(timings)}{latest}"
        shown = ((kind, Timing(times)) for kind, times in timings[-_SHOWN_TIMINGS:])
        rows = ((f"{x.gain:.2f}x" if x.gain else "-", x.winner or next(iter(x.times)), kind) for kind, x in shown)
        yield from table([("gain", "runs", "kind"), *rows])


def _gpu(gpu: Data | None) -> str:
    return f"{gpu['name']} ({gpu['gpu_class']})" if gpu else "the host"


def _card(title: str, entry: Data) -> Iterator[str]:
    gpu = entry["gpu"]
    capability = ".".join(map(str, gpu["compute_capability"]))
    yield f"{title} {gpu['name']}: {gpu['gpu_class']}, from {entry['evidence']}"
    cores = "tensor cores" if gpu["tensor_cores"] else "no tensor cores"
    yield f"  compute capability {capability}, {cores}{', calibrated' if entry.get('calibrated') else ''}"
    yield from _operations(entry["operations"])
    yield ""


def _operations(operations: list[Data]) -> Iterator[str]:
    def cell(way: Data | None) -> str:
        return ", ".join(filter(None, (_precision(way), f"{way['typical_error']:.0e}", _gain(way)))) if way else "-"

    rows = [(entry["operation"], *(cell(entry["ways"][name]) for name in _WAYS)) for entry in operations]
    yield from table([("precision, typical error, gain", *_WAYS.values()), *rows])
    asked = [entry for entry in operations if entry["source"] not in ("class", "shape")]
    yield from (f"  {entry['operation']}: {_why(entry)}" for entry in asked)
    if operations:
        yield f"  {_estimates(operations[0])}"
        yield "  `precision-select explain M N K` gives the other reasons, and the worst case."


def _precision(way: Data) -> str:
    return f"library's {way['precision']}" if way["passed_on"] else way["precision"]


def _gain(way: Data) -> str | None:
    return None if way["passed_on"] or way["estimated_gain"] is None else f"~{way['estimated_gain']:.1f}x"


def _estimates(data: Data) -> str:
    if not (source := data["rates_from"]):
        return "Errors are estimates. Without a GPU there is no gain; --gpu decides as if on one."
    rates = "this card's calibrated rates" if source == "calibration" else f"the catalogue's rates for the {source}"
    return f"Errors and gains (~) are estimates, by {rates}{', which stand in' * stands_in(data['gpu'], source)}."


def stands_in(gpu: Data, model: str) -> bool:
    """Whether the rates are another card's."""
    return model in CATALOGUE and CATALOGUE[model].name != gpu["name"]


def _why(decision: Data) -> str:
    return f"{decision['source']}: {decision['reason'].removeprefix(decision['precision'] + ' because ')}"


def show(lines: Iterable[str]) -> None:
    if sys.stdout is None or sys.stdout.closed:
        raise BadValueError("standard output is closed, so there is nowhere to print")
    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding), flush=True)
