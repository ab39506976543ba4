"""`accelerate` for a whole process and its workers: `precision-select run`, and `%load_ext precision_select`."""

import contextlib
import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import Any

from ..hardware.gpu import Gpu, gpu_of
from ..hardware.nvml import read_nvml
from ..runtime.settings.snapshots import override
from ..text import tell
from .blocks import Block
from .installation import Installation
from .patches import Patches

_SPAWN = "multiprocessing.spawn"
_RUN = "_PRECISION_SELECT_RUN"  # startup/sitecustomize.py reads it
_held = contextlib.ExitStack()


def accelerate_process(gpu: Gpu | None = None, fast: bool = False, is_run: bool = False) -> contextlib.ExitStack:
    """Enter a block in every thread and worker. It lasts until the result is closed.

    With `is_run` it also names products by their modules, and holds in every Python process that is started.
    """
    with contextlib.ExitStack() as stack:
        if gpu:
            override(gpu=gpu).enter_everywhere(stack)
        Block(None, fast, finds_modules=is_run).enter_everywhere(stack)
        if is_run:
            _carry_to_processes(gpu, fast, stack)
        else:
            Installation({_SPAWN: _carry_to_workers}).hold(stack)
        return stack.pop_all()


def lack_of_gpu() -> str | None:
    """Why there is none. It asks only NVML, as a program may still want to set CUDA's variables."""
    nvml, is_hidden = read_nvml(), os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if nvml.cards:
        return "CUDA_VISIBLE_DEVICES hides all" if is_hidden else None
    return nvml.failure or "NVML lists none"


def say_if_no_gpu() -> None:
    if cause := lack_of_gpu():
        tell(f"no GPU is available ({cause}), so nothing will be faster")


def load_ipython_extension(shell: Any) -> None:
    say_if_no_gpu()
    _held.enter_context(accelerate_process())


def unload_ipython_extension(shell: Any) -> None:
    _held.close()


def _carry_to_processes(gpu: Gpu | None, fast: bool, held: contextlib.ExitStack) -> None:
    """Python imports `sitecustomize` as it starts, and ours comes first on the path."""
    folder, path = Path(__file__).with_name("startup"), os.environ.get("PYTHONPATH")
    card = gpu and dataclasses.astuple(gpu)
    is_first = path is not None and path.partition(os.pathsep)[0] == str(folder)
    variables = {
        "PYTHONPATH": path if path and is_first else os.pathsep.join(filter(None, (str(folder), path))),
        _RUN: json.dumps({"gpu": card, "fast": fast, "prefix": sys.prefix}),
    }
    for name, value in variables.items():
        held.callback(_restore_variable, name, os.environ.get(name))
        os.environ[name] = value


def _restore_variable(name: str, value: str | None) -> None:
    os.environ.pop(name, None) if value is None else os.environ.update({name: value})


def join_run(terms: dict[str, Any]) -> None:
    """For startup/sitecustomize.py, with what the variable holds."""
    gpu = terms["gpu"] and gpu_of(terms["gpu"])
    _held.enter_context(accelerate_process(gpu, terms["fast"], is_run=True))


def _carry_to_workers(patches: Patches) -> None:
    """A forked worker has the hooks already. A spawned one unpickles this data first, which then enters a block."""
    spawn = sys.modules[_SPAWN]
    original = spawn.get_preparation_data
    patches.put(spawn, "get_preparation_data", lambda name: {**original(name), __name__: _BlockInWorker()})


class _BlockInWorker:
    def __reduce__(self) -> Any:
        return _join, ()


def _join() -> None:
    _held.enter_context(accelerate_process())
