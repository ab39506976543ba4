"""The plans of attention and of its gradients: measure, scale, split, attend, and then the doubted heads in FP32.

Arrays are (batch, heads, rows, channels), with dense rows. The call's alpha is softmax's scale times log2(e).
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

from ...device.plans import MOST_SCRATCH_BYTES, Plan, PlanBuilder
from ...device.triton_launches import triton_launch
from ...device.views import View, ceil_div, round_up, runs
from ...dtypes import F16, F32, I8, I32
from ..passes.tiles import allows_groups, element_strides
from .tilings import PADDED_ROWS, HeadTiles, Tilings, padded_width, tilings_for

# By their names in the kernels. The mask has the scores' shape, and `doubts` a number for each key head.
Arrays: TypeAlias = Mapping[str, View]

_PARTS, _ATTEND = (f"{__package__}.kernels.{name}" for name in ("head_parts", "attend"))
_OPERANDS = "query", "key", "value", "gradient"  # in the order of a table's rows
_OF_KEY_HEADS = "key", "value", "of_key", "of_value", "doubts"
_BANDS, _TABLE_ROWS, _PASS_VALUES = 16, 8, 4096  # the first two are as in head_parts.py
STATISTICS = 3  # for each query


class Behaviour(NamedTuple):
    is_causal: bool
    # PyTorch's unfused attention takes no finite added value for minus infinity. It also sums each query's delta from
    # the very terms that this is taken off, which a further pass does here.
    is_like_unfused: bool


def attention_plan(arrays: Arrays, behaviour: Behaviour, capability: tuple[int, int], has_parts: bool = True) -> Plan:
    """The gradients' plan if there is a `gradient`. Without parts it needs little memory, and all must be doubted."""
    plan = PlanBuilder()
    for heads in _runs_of_heads(arrays) if has_parts else [arrays]:
        plan.scratch_in_use = 0
        _HeadsPlanner(plan, heads, behaviour, capability).add(has_parts)
    return plan.build()


def _width(arrays: Arrays) -> int:
    return padded_width(max(arrays["query"].columns, arrays["value"].columns))


def _runs_of_heads(arrays: Arrays) -> Iterator[Arrays]:
    """As many at a time as have room for their parts, and one key head at least."""
    (batch, heads, *_), key_heads = arrays["query"].shape, arrays["key"].shape[1]
    width = _width(arrays)
    rows = sum(x.shape[1] * (round_up(x.rows, PADDED_ROWS) + 2 * _BANDS) for x in map(arrays.get, _OPERANDS) if x)
    count = ceil_div(rows * (width + STATISTICS) * F32.itemsize * batch, MOST_SCRATCH_BYTES)
    fitting = max(batch * key_heads // count, 1)
    for items in runs(batch, max(fitting // key_heads, 1)):
        for start, stop in runs(key_heads, fitting):
            groups = {name: 1 if name in _OF_KEY_HEADS else heads // key_heads for name in arrays}
            yield {
                name: x.cut(0, *items).cut(1, start * groups[name], stop * groups[name]) for name, x in arrays.items()
            }


class _HeadsPlanner:
    def __init__(self, plan: PlanBuilder, arrays: Arrays, behaviour: Behaviour, capability: tuple[int, int]) -> None:
        self.plan, self.arrays, self.behaviour, self.capability = plan, dict(arrays), behaviour, capability
        self.batch, self.heads, self.queries, _ = arrays["query"].shape
        self.key_heads, self.is_backward = arrays["key"].shape[1], "gradient" in arrays
        self.width = _width(arrays)
        self.has_mask_tiles = "mask" in arrays and arrays["mask"].strides[-2] != 0
        self.operands = {name: arrays[name] for name in _OPERANDS if name in arrays}
        self.arrays["tables"] = plan.reserve(F32, (self.batch * self.key_heads, _TABLE_ROWS, self.width))

    def add(self, has_parts: bool) -> None:
        forms = [(self._add_parts(), False)] if has_parts else []
        if self.is_backward:
            self._add_deltas()
        for operands, is_whole in (*forms, (self.operands, True)):
            tilings = tilings_for(self.capability, self.width, is_whole, self.has_mask_tiles)
            # Gradients in FP32 need the statistics of scores in FP32.
            if is_whole or not self.is_backward:
                inputs = {name: operands[name] for name in _OPERANDS[:3]}
                self._add("attend", inputs, ["out"], tilings.forward, is_whole, stores_out=not self.is_backward)
            if self.is_backward:
                self._add_gradients(operands, tilings, is_whole)

    def _add_gradients(self, operands: Arrays, tilings: Tilings, is_whole: bool) -> None:
        for queries in (False, True) if self.behaviour.is_like_unfused else (True,):
            self._add(
                "differentiate_queries", operands, ["of_query"], tilings.queries, is_whole, {"FOR_QUERIES": queries}
            )
        for keys, values in [(True, True)] if tilings.joins_values else [(True, False), (False, True)]:
            wanted = {"FOR_KEYS": keys, "FOR_VALUES": values}
            self._add("differentiate_keys", operands, ["of_key", "of_value"], tilings.keys, is_whole, wanted)

    def _add_parts(self) -> Arrays:
        plan, arrays, largest, parts = self.plan, self.arrays, dict[str, View](), dict[str, View]()
        for name, x in self.operands.items():
            largest[name] = plan.reserve(F32, (*x.shape[:2], _BANDS, self.width))
            sizes = {"heads": x.shape[1], "count": x.rows, "width": x.columns}
            self._add_pass(
                "measure_channels", math.prod(x.shape[:2]) * _BANDS, {"x": x}, {"largest": largest[name]}, sizes
            )
        earlier = arrays["doubts"]
        if self.is_backward:
            arrays["doubts"] = plan.reserve(I32, earlier.shape)
        pointers = {name: largest.get(name, largest["value"]) for name in _OPERANDS}
        plan.steps.append(
            triton_launch(
                _PARTS,
                "choose_scales",
                programs=self.batch * self.key_heads,
                warps=4,
                stages=1,
                pointers={
                    **pointers,
                    "tables": arrays["tables"],
                    "earlier_doubts": earlier,
                    "doubts": arrays["doubts"],
                },
                factors=(True, False),
                sizes={"group": self.heads // self.key_heads},
                strides={},
                constants={"WIDTH": self.width, "BACKWARD": self.is_backward},
            )
        )
        for row, (name, x) in reversed(list(enumerate(self.operands.items()))):
            rows = round_up(x.rows, PADDED_ROWS)
            parts[name], tiles = plan.reserve(F16, (*x.shape[:2], rows, 2 * self.width)), rows // self._pass_rows
            pointers = {
                "parts": parts[name],
                "scales": arrays["tables"].cut(1, row, row + 1),
                "doubts": arrays["doubts"],
            }
            sizes = {"heads": x.shape[1], "group": x.shape[1] // self.key_heads, "count": x.rows, "tiles": tiles}
            sizes |= {"width": x.columns, "checks_rows": self.is_backward and name == "key"}
            self._add_pass(
                "split_rows", math.prod(x.shape[:2]) * tiles, {"x": x}, pointers, sizes, (name == "query", False)
            )
        return {name: parts[name] for name in self.operands}

    def _add_deltas(self) -> None:
        arrays, rows = self.arrays, round_up(self.queries, PADDED_ROWS)
        pointers = {
            "saved": arrays["statistics"],
            "statistics": self.plan.reserve(F32, (self.batch, self.heads, STATISTICS, rows)),
        }
        arrays["statistics"], tiles = pointers["statistics"], rows // self._pass_rows
        sizes = {"heads": self.heads, "queries": self.queries, "value_width": arrays["out"].columns, "tiles": tiles}
        sources = {name: arrays[name] for name in ("out", "gradient")}
        self._add_pass("sum_deltas", self.batch * self.heads * tiles, sources, pointers, sizes)

    @property
    def _pass_rows(self) -> int:
        return min(_PASS_VALUES // self.width, PADDED_ROWS)

    def _add_pass(
        self,
        entry: str,
        programs: int,
        sources: Arrays,
        others: Arrays,
        sizes: dict[str, int],
        factors: tuple[bool, ...] = (),
    ) -> None:
        self.plan.steps.append(
            triton_launch(
                _ATTEND if entry == "sum_deltas" else _PARTS,
                entry,
                programs=programs,
                warps=4,
                stages=1,
                pointers={**sources, **others},
                factors=factors,
                sizes=sizes,
                strides=element_strides(sources),
                constants={"ROWS": self._pass_rows, "WIDTH": self.width, "UNIT": _unit(*sources.values())},
            )
        )

    def _add(
        self,
        entry: str,
        operands: Arrays,
        results: list[str],
        tiles: HeadTiles,
        is_whole: bool,
        wanted: Mapping[str, bool] = {},
        **settings: int,
    ) -> None:
        arrays, mask = self.arrays, self.arrays.get("mask")
        strided = {**operands, "mask": mask or arrays["out"], **{name: arrays[name] for name in results}}
        *heads, lines, _ = arrays[results[0]].shape
        sizes = {"heads": self.heads, "group": self.heads // self.key_heads, "queries": self.queries}
        sizes |= {"keys": arrays["key"].rows, "width": arrays["key"].columns, "value_width": arrays["value"].columns}
        sizes |= {"tiles": ceil_div(lines, tiles.rows), "statistics_row": arrays["statistics"].columns, **settings}
        self.plan.steps.append(
            triton_launch(
                _ATTEND,
                entry,
                programs=math.prod(heads) * sizes["tiles"],
                warps=tiles.warps,
                stages=tiles.stages,
                pointers={**strided, **{name: arrays[name] for name in ("statistics", "tables", "doubts")}},
                factors=(True, False),
                sizes=sizes,
                strides={
                    **element_strides(strided),
                    "mask_column": mask.strides[-1] // mask.dtype.itemsize if mask else 0,
                },
                constants={
                    "ROWS": tiles.rows,
                    "STEP": tiles.step,
                    "WIDTH": self.width,
                    "WHOLE": is_whole,
                    **self._mask_constants(is_whole),
                    "CAUSAL": self.behaviour.is_causal,
                    "UNIT": 1 if is_whole else _unit(*(arrays[name] for name in results)),
                    **wanted,
                },
            )
        )

    def _mask_constants(self, is_whole: bool) -> dict[str, int | str]:
        """Doubted heads are rare, so their kernels have few variants to compile."""
        if (mask := self.arrays.get("mask")) is None:
            return {"MASK": "", "MASK_UNIT": 0, "MASK_HAS_ROWS": False}
        size = mask.dtype.itemsize
        units = (x for x in (16 // size, 4, 1) if mask.columns % x == 0 and mask.allows_vectors(x * size))
        return {
            "MASK": "boolean" if mask.dtype == I8 else "finite" if self.behaviour.is_like_unfused else "added",
            "MASK_UNIT": 0 if is_whole else next(units, 0),
            "MASK_HAS_ROWS": is_whole or self.has_mask_tiles,
        }


def _unit(*arrays: View) -> int:
    return 4 if all(allows_groups(4, x) for x in arrays) else 1
