"""Writes reference.md from the docstrings: python docs/make_reference.py"""

import dataclasses
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import precision_select as ps
import precision_select.dask
import precision_select.torch

HEAD = """# Reference

`python docs/make_reference.py` makes this page from the docstrings.
`ps` is `precision_select`, and `ps.__version__` its version. `**keywords` are `matmul`'s, from `op` on.
"""
FIRST = ("accelerate", "override", "record", "tune", "matmul", "gemm", "linear", "einsum", "tensordot", "select")
SHARED = list(inspect.signature(ps.matmul).parameters)[3:]


def parameters_of(value: Any) -> str:
    if inspect.isclass(value) and value is not ps.Spec:
        return ""
    given = [each.replace(annotation=each.empty) for each in inspect.signature(value).parameters.values()]
    if value is not ps.matmul and {each.name for each in given} >= set(SHARED):
        rest = inspect.Parameter("keywords", inspect.Parameter.VAR_KEYWORD)
        given = [*(each for each in given if each.name not in SHARED), rest]
    return str(inspect.Signature(given))


def members_of(kind: type) -> Iterator[str]:
    if dataclasses.is_dataclass(kind):
        yield "- " + ", ".join(f"`{field.name}`" for field in dataclasses.fields(kind) if field.name[0] != "_")
    for name, member in vars(kind).items():
        if name[0] != "_" and (isinstance(member, property) or inspect.isfunction(member)) and member.__doc__:
            called = parameters_of(member).replace("self, ", "").replace("self", "") if callable(member) else ""
            yield f"- `{name}{called}`: {' '.join(member.__doc__.split())}"


def reference() -> str:
    names = [*FIRST, *sorted(set(ps.__all__) - {*FIRST, "__version__"}, key=lambda name: (name[0].isupper(), name))]
    values = {f"ps.{name}": getattr(ps, name) for name in names}
    values.update({f"precision_select.torch.{name}": getattr(ps.torch, name) for name in ps.torch.__all__})
    values["precision_select.dask.matmul"] = ps.dask.matmul
    parts = []
    for name, value in values.items():
        parts += f"### `{name}{parameters_of(value)}`", inspect.getdoc(value)
        parts += ["\n".join(members_of(value))] if inspect.isclass(value) else []
    return "\n".join([HEAD, *(f"{part}\n" for part in parts if part)])


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(reference(), encoding="utf-8")
