"""For `trial`: the global generators of Python, NumPy, CuPy and PyTorch are seeded before the program can use them.

The program's own process gets the seed 0. Each process that it starts gets another, the same in every run, as workers
that drew the same numbers would spoil its results. It is loaded before our package, and imports none of that.
"""

import functools
import itertools
import json
import os
import random
import sys
import zlib
from collections.abc import Callable
from typing import Any

_SEEDERS = {"numpy.random": "seed", "torch": "manual_seed"}
_GIVEN = "_PRECISION_SELECT_CUPY_SEED"  # it tells our CUPY_SEED from the user's


def seed_generators(trial: str, is_main: bool, import_notices: Callable[..., Any]) -> None:
    """`import_notices` is the class of that name."""
    seeder = _Seeder(json.loads(trial)["folder"], is_main)
    random.seed(seeder.seed())
    if hasattr(os, "register_at_fork"):  # Python seeds a forked child afresh, and the libraries don't
        os.register_at_fork(before=seeder.count_fork, after_in_child=seeder.seed_fork)
    sys.meta_path[:0] = seeder, import_notices(_SEEDERS, seeder.seed_module)


class _Seeder:
    """It sits in `sys.meta_path` to give CuPy its seed before CuPy is imported."""

    def __init__(self, folder: str, is_main: bool) -> None:
        self._folder, self._is_main, self._forks = folder, is_main, [0]

    def seed(self) -> int:
        if self._is_main:
            return 0
        process = getattr(sys.modules.get("multiprocessing"), "current_process", None)
        script = next((word for word in sys.orig_argv[1:] if not word.startswith("-")), "")
        role = os.path.basename(script)[:30], process and process().name, os.environ.get("RANK")
        return _claimed(self._folder, zlib.crc32(ascii(role).encode()))

    def count_fork(self) -> None:
        self._forks[-1] += 1

    def seed_fork(self) -> None:
        random.seed(str((self.seed(), self._forks)))
        self._forks.append(0)

    def seed_module(self, name: str) -> None:
        getattr(sys.modules[name], _SEEDERS[name])(self.seed())

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "cupy" and os.environ.get("CUPY_SEED") == os.environ.get(_GIVEN):
            os.environ["CUPY_SEED"] = os.environ[_GIVEN] = str(self.seed())  # `cupy.random.seed` would start CUDA


@functools.cache
def _claimed(folder: str, first: int) -> int:
    """Processes of one role get the seeds from `first` on, in the order in which they ask."""
    for seed in itertools.count(first):
        try:
            os.mkdir(os.path.join(folder, f"seed-{seed}"))
        except FileExistsError:
            continue
        except OSError:  # it has outlived the trial
            pass
        break
    return seed % 2**32
