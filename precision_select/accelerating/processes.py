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
_RUN, _PREFIX = "_PRECISION_SELECT_RUN", "_PRECISION_SELECT_PREFIX"  # startup/sitecustomize.py reads them
_held = contextlib.ExitStack()


def _accelerate_process() -> None:
    """Enter a block in every thread and worker."""
    with contextlib.ExitStack() as stack:
        Block(None, fast=False).enter_everywhere(stack)
        Installation({_SPAWN: _carry_to_workers}).hold(stack)
        _held.enter_context(stack.pop_all())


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
    _accelerate_process()


def unload_ipython_extension(shell: Any) -> None:
    _held.close()


def variables_of_run(gpu: Gpu | None, fast: bool) -> dict[str, str]:
    """With these, a Python process joins the run: it imports `sitecustomize`, and ours comes first on the path."""
    path = filter(None, (str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")))
    terms = {"gpu": gpu and dataclasses.astuple(gpu), "fast": fast}
    return {"PYTHONPATH": os.pathsep.join(path), _RUN: json.dumps(terms), _PREFIX: sys.prefix}


def join_run(text: str, only_watches: bool = False) -> None:
    """For startup/sitecustomize.py, with what the variable holds. The block also names products by their modules."""
    terms = json.loads(text)
    if terms["gpu"]:
        override(gpu=gpu_of(terms["gpu"])).enter_everywhere(_held)
    Block(None, terms["fast"], finds_modules=True, only_watches=only_watches).enter_everywhere(_held)


def leave_run() -> None:
    _held.close()


def _carry_to_workers(patches: Patches) -> None:
    """A forked worker has the hooks already. A spawned one unpickles this data first, which then enters a block."""
    spawn = sys.modules[_SPAWN]
    original = spawn.get_preparation_data
    patches.put(spawn, "get_preparation_data", lambda name: {**original(name), __name__: _BlockInWorker()})


class _BlockInWorker:
    def __reduce__(self) -> Any:
        return _accelerate_process, ()
