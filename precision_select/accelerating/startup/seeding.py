"""For `trial`: the global generators of Python, NumPy, CuPy and PyTorch are seeded before the program can use them.

The program's own process gets the seed 0. Each process that it starts gets another, the same in every run, as workers
that drew the same numbers would spoil its results. It is loaded before our package, and imports none of that.
"""

import functools
import importlib.util
import itertools
import json
import os
import random
import sys
import zlib
from importlib.machinery import ModuleSpec
from types import ModuleType

_SEEDERS = {"numpy.random": "seed", "torch": "manual_seed"}
_GIVEN = "_PRECISION_SELECT_CUPY_SEED"  # it tells our CUPY_SEED from the user's


def seed_generators(trial: str, is_main: bool) -> None:
    seeder = _Seeder(json.loads(trial)["folder"], is_main)
    random.seed(seeder.seed())
    if hasattr(os, "register_at_fork"):  # Python seeds a forked child afresh, and the libraries don't
        os.register_at_fork(before=seeder.count_fork, after_in_child=seeder.seed_fork)
    sys.meta_path.insert(0, seeder)


class _Seeder:
    """It waits in `sys.meta_path` for the libraries to be imported."""

    def __init__(self, folder: str, is_main: bool) -> None:
        self._folder, self._is_main, self._forks = folder, is_main, [0]
        self._sought: set[str] = set()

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

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name == "cupy" and os.environ.get("CUPY_SEED") == os.environ.get(_GIVEN):
            os.environ["CUPY_SEED"] = os.environ[_GIVEN] = str(self.seed())  # `cupy.random.seed` would start CUDA
        if name not in _SEEDERS or name in self._sought:
            return None
        self._sought.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._sought.remove(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def load_and_seed(module: ModuleType) -> None:
                execute(module)
                getattr(module, _SEEDERS.get(module.__name__, ""), lambda seed: None)(self.seed())

            spec.loader.exec_module = load_and_seed  # type: ignore[method-assign]
        return spec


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
