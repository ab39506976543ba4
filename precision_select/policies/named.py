"""A precision that the call names, or that a weight was prepared for. It is used, or the call is an error."""

from ..errors import BadValueError, must_be, one_of
from ..precisions import TRAITS, Precision
from .decisions import Choice
from .estimates import Estimates
from .request import Request
from .requirements import operand_floor


def by_call(request: Request, precision: Precision, estimates: Estimates) -> Choice:
    _check_runnable(request, precision, "precision")
    if request.require and not request.require.admits(precision):
        offered = one_of(p for p in Precision if request.require.admits(p))
        raise BadValueError(must_be(f"as {request.require.origin}, precision", offered, str(precision)))
    if not estimates.within_tolerance(precision):
        raise BadValueError(
            f"precision must reach tolerance={request.tolerance:g}; got {precision}, "
            f"whose best here is {estimates.least_error(precision):.2g}"
        )
    return Choice(precision, "call", "the call names it")


def by_preparation(request: Request, prepared: Precision, estimates: Estimates) -> Choice:
    _check_runnable(request, prepared, "the precision of the prepared weight")
    floors = [request.require]
    if not request.precision:
        floors += [request.unforced_built_in, operand_floor(request.problem._replace(b=request.problem.a))]
    unmet = next((floor for floor in floors if floor and not floor.admits(prepared)), None)
    if request.precision not in (None, prepared):
        need, keyword = f"the call names {request.precision}", f'precision="{request.precision}"'
    elif request.accurate and not (TRAITS[prepared].bounds_elements or prepared is request.problem.native_precision):
        need, keyword = "the call asks for accurate", 'precision="accurate"'
    elif unmet:
        need, keyword = unmet.origin, f'require="{unmet.requirement}"'
    elif not estimates.within_tolerance(prepared):
        need, keyword = f"the call has tolerance={request.tolerance:g}", f"tolerance={request.tolerance:g}"
    else:
        return Choice(prepared, "call", "the weight was prepared for it")
    raise BadValueError(f"the weight was prepared for {prepared}, but {need}; use ps.prepare(array, {keyword})")


def _check_runnable(request: Request, precision: Precision, argument: str) -> None:
    """Without Triton it is no error: FP32 then runs in its place, with a warning."""
    if missing := request.cards_lack(precision):
        offered = one_of(p for p in Precision if not request.lack(p))
        raise BadValueError(f"{must_be(argument, offered, str(precision))}: {missing}")
