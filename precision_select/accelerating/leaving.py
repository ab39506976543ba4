"""Calls that go to the library's own function, and how a recording lists them."""

import dataclasses
import functools
from typing import Any, ClassVar

from ..policies.op_names import Op
from ..policies.problem import Decision
from ..precisions import Precision
from ..runtime.lookup import verdicts
from ..runtime.recorded_runs import basis_of
from ..runtime.recorders import Basis, Kind
from ..runtime.route_building import Prospect
from ..specs import Shape

INTEGERS = "integers are not ours to multiply"
OWN_PRECISION = "float64 and complex stay as they are, unless an override gives a tolerance"
NO_GAIN = "a lower precision would gain no time"
_UNUSUAL = "only the library knows these arguments"
_KEPT_VERDICTS = 2**16


@dataclasses.dataclass(frozen=True, eq=False)
class Left:
    """A call that goes to the original function."""

    NOW: ClassVar["Left"]

    cause: str = _UNUSUAL
    lasts: bool = False  # it holds for any call with these shapes, types and settings
    op: Op = None
    decision: Decision | None = None  # with the precision that the library runs it in
    basis: Basis | None = None


Left.NOW = Left()


def left_in(native: Precision, prospect: Prospect, op: Op, lasts: bool = True) -> Left:
    """For a product that has been decided, and that the library runs in this precision."""
    decision, chooser = prospect.decision, prospect.product.chooser
    if chooser.request.problem.own_precision and not chooser.request.fastest:
        cause = OWN_PRECISION
    elif decision.precision is not native or decision.source == "shape":
        cause = NO_GAIN
    else:
        cause = chooser.choose(prospect.rows)[0].because
    return Left(cause, lasts, op, run_in(native, decision, cause), basis_of(prospect.product, prospect.rows))


def run_in(native: Precision, decision: Decision, cause: str) -> Decision:
    if decision.precision is native:
        return decision
    return dataclasses.replace(decision, precision=native, source="shape", reason=f"{native} because {cause}.")


def remember(key: Any, verdict: Any) -> None:
    if len(verdicts) >= _KEPT_VERDICTS:
        verdicts.clear()
    verdicts[key] = verdict


@functools.lru_cache(maxsize=4096)
def kind_left(left: Left, device: int | None, arrays: tuple[tuple[Shape, Any], ...]) -> Kind:
    """`arrays` has each operand's shape and dtype."""
    dtypes = [str(dtype).removeprefix("torch.") for _, dtype in arrays]
    is_integer = any(name.startswith(("int", "uint", "bool")) for name in dtypes[:2])
    cause = INTEGERS if is_integer and left.cause == _UNUSUAL else left.cause
    return Kind([tuple(shape) for shape, _ in arrays], dtypes, device, left.decision, left.basis, cause)
