"""What routes need of a validated call, whether it is on the host or on a GPU."""

from typing import Any, NamedTuple, Protocol

from ..arrays.base import Library
from ..policies.measurement import Totals
from ..policies.order import Chooser
from ..policies.problem import Decision
from .options import Options


class Operands(NamedTuple):
    """A call's values. The hot path passes them as a plain tuple."""

    a: Any
    b: Any
    c: Any
    bias: Any
    out: Any
    alpha: complex
    beta: complex

    def weight(self, swapped: bool) -> Any:
        return self.a if swapped else self.b


class Routable(Protocol):
    """For any decision. `rows` is its M."""

    chooser: Chooser
    options: Options
    library: Library
    device: int | None
    is_swapped: bool  # the problem is the transposed product
    has_quick_check: bool  # in FP32
    is_sketched: bool  # measured against what a prepared weight kept of its original

    def route(self, decision: Decision, rows: int, ignores_out: bool = False) -> Any: ...

    def probe(
        self, rows: int, operands: Operands, slots: list[int], result: Any, careful: bool, round: int
    ) -> Totals: ...

    def store(self, rows: int, result: Any, out: Any) -> None: ...

    def is_capturing(self) -> bool: ...
