"""`precision-select run` puts this folder on PYTHONPATH, so each Python process that the program starts runs this file.

It may be another Python, without our package, and most never use a GPU. So nothing of ours is imported before the
process imports CuPy or PyTorch, and the process is otherwise left as it would have been.
"""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec

_FOLDER = os.path.dirname(os.path.abspath(__file__))


class _Waiting:
    """A finder that finds nothing of its own."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name not in ("cupy", "torch") or self not in sys.meta_path:
            return None
        # It is a new list, as the import that is under way would skip a finder if this one got shorter.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        _join()
        return importlib.util.find_spec(name)


def _join() -> None:
    import json

    terms = json.loads(os.environ["_PRECISION_SELECT_RUN"])
    if importlib.util.find_spec("precision_select") is None:
        if sys.prefix != terms["prefix"]:
            return
        sys.path.append(os.path.normpath(os.path.join(_FOLDER, *[os.pardir] * 3)))  # it was run from a clone
    importlib.import_module("precision_select.accelerating.processes").join_run(terms)


def _run_hidden_one() -> None:
    """The installation may have a `sitecustomize` of its own."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = ours


if __name__ == "sitecustomize":
    if "_PRECISION_SELECT_RUN" in os.environ:
        sys.meta_path.insert(0, _Waiting())
    _run_hidden_one()
