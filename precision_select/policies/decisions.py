"""What the policies answer."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from ..algorithms.method import Method
from ..algorithms.registry import stored_method
from ..dtypes import F32, DType
from ..hardware.gpu import Gpu
from ..precisions import Precision

Source: TypeAlias = Literal["call", "requirement", "context", "env", "shape", "calibration", "class"]


class Choice(NamedTuple):
    """A candidate for a decision, before its error and its sentence are worked out."""

    precision: Precision
    source: Source
    because: str
    method: Method | None = None  # if it is not the precision's usual one
    measured_gain: float | None = None  # of the best alternative to the library's arithmetic, or to FP32 sums


@dataclass(frozen=True)
class Decision:
    """The precision of one product, and why.

    `gpu` is None on the CPU. `needs_guard` says that the product could overflow if you ran it without our scaling.
    """

    precision: Precision
    out_dtype: DType
    gpu: Gpu | None
    expected_error: float
    needs_guard: bool
    source: Source
    reason: str
    _method: Method = field(repr=False)  # a decision that is passed back as `precision=` needs it to keep its error
    _measured_gain: float | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle names no algorithm, so those are free to move."""
        method = (state := vars(self).copy()).pop("_method")
        return {**state, "_piece": method.stored_number, "_certified": method.certified}

    def __setstate__(self, state: dict[str, Any]) -> None:
        method = stored_method(state["precision"], state.pop("_piece", None), state.pop("_certified", False))
        vars(self).update(state, _method=method)


def decision_for(method: Method) -> Decision:
    """A value for `precision=` that names just this method. A call reads nothing else of a decision."""
    return Decision(method.chosen_as or method.precision, F32, None, 0, False, "call", "", method)
