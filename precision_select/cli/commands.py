"""The subcommands and their arguments."""

import argparse
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeAlias

from ..arrays.cupy_arrays import cupy_library
from ..diagnostics import explain
from ..diagnostics.calibrate import calibrate
from ..diagnostics.compare import compare
from ..diagnostics.fleet import fleet_report
from ..diagnostics.report import report
from ..errors import BadValueError, PrecisionSelectError, must_be, one_of
from ..hardware.devices import inventory
from ..hardware.gpu import GpuClass
from ..policies.overrides import ACCURATE, FASTEST
from ..policies.requirements import REQUIREMENTS
from ..precisions import Precision
from ..runtime.settings.options import Keywords
from ..specs import parse_operand_type
from ..text import printable, tell
from ..version import __version__
from . import plot, rendering
from .npy_files import load_npy
from .rendering import show
from .running import run, split_off_program

Output: TypeAlias = tuple[dict[str, Any], Callable[[dict[str, Any]], Iterable[str]]]

_DEFAULT_TOKENS = 512
_DEFAULT_TOLERANCE = 1e-3


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit status 0; 1 if the self-test or a plain run fails; 2 for bad input. With `run`, it is the program's."""
    try:
        ours, program = split_off_program(list(sys.argv[1:] if arguments is None else arguments))
        options = _parse(ours)
        if options.run is _trial:
            return _trial(options, program)
        if options.run is not None:
            return _show(options)
        return run(options, program, is_whole_process=arguments is None)
    except BrokenPipeError:  # as with `| head`; the exit would try to flush again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        tell(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        return 2
    except (PrecisionSelectError, MemoryError) as error:
        tell(str(error) or "out of memory")
        return 2


def _show(options: argparse.Namespace) -> int:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
        data, render = options.run(options)
    show([json.dumps(data, indent=2)] if options.json else map(printable, render(data)))
    return 1 if data.get("verdict") == "failed" else 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadValueError(f"{message} (see {self.prog} --help)")


def _parse(arguments: list[str]) -> argparse.Namespace:
    # Suppressed defaults let these stand before or after the subcommand.
    card = _Parser(add_help=False, argument_default=argparse.SUPPRESS)
    card.add_argument("--gpu", help=f'decide as if on a card, such as "RTX 4060" or H100, or on {one_of(GpuClass)}')
    common = _Parser(add_help=False, argument_default=argparse.SUPPRESS, parents=[card])
    common.add_argument("--json", action="store_true", help="print JSON")
    fleet = _Parser(add_help=False, argument_default=argparse.SUPPRESS)
    fleet.add_argument("--scheduler", metavar="ADDRESS", help="report on a Dask cluster's workers instead")
    choosing = _Parser(add_help=False)
    choosing.add_argument("--op", help="the operation's name, such as lm_head")
    choosing.add_argument("--require", help=one_of(REQUIREMENTS))
    choosing.add_argument("--tolerance", type=float, help="the relative error to stay within")
    choosing.add_argument("--out-dtype", metavar="TYPE", help="the result's type")

    about = "Speed up a program's matrix products, and show which precision they get on this GPU. Start with trial."
    parser = _Parser(prog="precision-select", description=about, parents=[common, fleet], allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND")

    def command(name: str, run: Callable[..., Output], text: str, *parents: _Parser) -> _Parser:
        added = commands.add_parser(name, help=text, description=text, parents=[common, *parents], allow_abbrev=False)
        added.set_defaults(run=run)
        return added

    command("report", _report, "the GPUs, their choices, the installation and a self-test (the default)", fleet)
    explaining = command("explain", _explain, "the decision for a shape, or for each weight of a model", choosing)
    explaining.add_argument("what", nargs="+", metavar="M N K | MODEL.gguf")
    explaining.add_argument("--dtype", metavar="TYPE", default="f32", help="of both operands (default: f32)")
    explaining.add_argument("--a", metavar="TYPE", help="of the left operand, or of a model's activations")
    explaining.add_argument("--b", metavar="TYPE", help="of the right operand; may be a format such as q4_k")
    explaining.add_argument("--precision", help=one_of([*Precision, ACCURATE, FASTEST]))
    explaining.add_argument("--tokens", help=f"rows of activations, for a model (default: {_DEFAULT_TOKENS})")
    comparing = command("compare", _compare, "each precision's error and time on A @ B", choosing)
    comparing.add_argument("files", nargs="*", metavar="A.npy B.npy", help="default: normally distributed matrices")
    comparing.add_argument("--plot", metavar="FILE", help="draw error against time, as .png, .svg or .pdf")
    command("calibrate", _calibrate, "measure the current GPU and remember it")
    about = "run a Python program with its CuPy and PyTorch products accelerated"
    usage = "%(prog)s [--fast] [--report] [--measure] [--json FILE] [--gpu CARD] PROGRAM [arguments]"
    programs = "PROGRAM is script.py, -m and a module, python and its arguments, or a command such as torchrun."
    shared: dict[str, Any] = {"epilog": programs, "parents": [card], "allow_abbrev": False}
    running = commands.add_parser("run", help=about, description=about, usage=usage, **shared)
    running.add_argument("--fast", action="store_true", help="let every float32 product run in 16 bits")
    running.add_argument("--report", action="store_true", help="print what ran, on standard error, at the end")
    running.add_argument("--measure", action="store_true", help="also measure each product's error, which is slower")
    running.add_argument("--json", metavar="FILE", dest="json_file", help="write what ran to this file")
    running.set_defaults(run=None)
    about = "run a Python program with and without us, and compare the times and the values that leave the GPU"
    usage = "%(prog)s [--tolerance T] [--gpu CARD] [--json FILE] PROGRAM [arguments]"
    trying = commands.add_parser("trial", help=about, description=about, usage=usage, **shared)
    about = f"the relative difference that a value may have (default: {_DEFAULT_TOLERANCE})"
    trying.add_argument("--tolerance", metavar="T", type=float, default=_DEFAULT_TOLERANCE, help=about)
    trying.add_argument("--json", metavar="FILE", dest="json_file", help="also write the outcome to this file")
    trying.set_defaults(run=_trial)
    return parser.parse_args(arguments, argparse.Namespace(run=_report, json=False, gpu=None, scheduler=None))


def _trial(options: argparse.Namespace, program: list[str]) -> int:
    from .trial.command import trial  # here, so that `run` does not wait for it

    return trial(options, program)


def _report(options: argparse.Namespace) -> Output:
    if options.scheduler is not None:
        return fleet_report(options.scheduler, options.gpu), rendering.fleet
    return report(options.gpu), rendering.report


def _explain(options: argparse.Namespace) -> Output:
    keywords = Keywords(
        op=options.op,
        require=options.require,
        tolerance=options.tolerance,
        precision=options.precision,
        gpu=options.gpu,
        out_dtype=options.out_dtype,
    )
    both = parse_operand_type(options.dtype, "--dtype")
    a, b = (
        both if given is None else parse_operand_type(given, f"--{name}")
        for name, given in (("a", options.a), ("b", options.b))
    )
    if len(options.what) == 1 and not options.what[0].isdecimal():
        if options.op or options.b:
            raise BadValueError("--op and --b go with M N K; a model's weights have their own names and types")
        tokens = _DEFAULT_TOKENS if options.tokens is None else _count(options.tokens, "--tokens")
        return explain.explain_model(options.what[0], tokens, a, keywords), rendering.model
    if len(options.what) != 3:
        raise BadValueError(must_be("what to explain", "three sizes, M N K, or one GGUF file", " ".join(options.what)))
    if options.tokens is not None:
        raise BadValueError("--tokens goes with a model; with sizes, M is the number of tokens")
    m, n, k = map(_count, options.what, "MNK")
    return explain.explain_product(m, n, k, a, b, keywords), rendering.decision


def _count(text: str, argument: str) -> int:
    digits = text.strip().replace("_", "")
    if not digits.isdecimal() or len(digits) > 18:
        raise BadValueError(must_be(argument, "a whole number of up to 18 digits, such as 4096", text))
    return int(digits)


def _compare(options: argparse.Namespace) -> Output:
    if len(options.files) not in (0, 2):
        raise BadValueError(must_be("the files", "two, A.npy and B.npy, or none", options.files))
    if options.plot is not None:
        plot.check_plot_path(options.plot)
    operands = [load_npy(path) for path in options.files]
    if inventory().can_run:
        operands = [cupy_library().from_numpy(operand) for operand in operands]
    shared = {name: getattr(options, name) for name in ("op", "require", "tolerance", "gpu", "out_dtype")}
    data = compare(*operands, **shared)
    if options.plot is not None:
        plot.plot(data, options.plot)
    return data, rendering.comparison


def _calibrate(options: argparse.Namespace) -> Output:
    if options.gpu is not None:
        raise BadValueError("calibrate measures a real card, not --gpu; pick one with CUDA_VISIBLE_DEVICES")
    return calibrate(), rendering.calibration
