"""Who decides: call, requirement, context, environment, shape, calibration, class."""

from dataclasses import dataclass, replace

from ..errors import BadValueError, must_be, one_of
from ..hardware.catalogue import typical_rates
from ..hardware.gpu import Gpu
from ..hardware.rates import Rates
from ..precisions import RANK, TRAITS, Guard, Precision, guard_for
from .accuracy import expected_error, piece_lengths
from .automatic import Choice, by_card, by_shape
from .cost import predicted_us
from .defaults import class_default, lack
from .overrides import CLASS, Override, Rule
from .problem import Decision, Problem
from .requirements import Floor, built_in_floor

# The rows and columns assumed where the choice must not depend on them.
NOMINAL_SIZE = 8192


@dataclass(frozen=True)
class Request:
    problem: Problem
    op: str | None = None
    precision: Precision | None = None
    piece: int | None = None  # from an earlier decision
    require: Floor | None = None
    tolerance: float | None = None
    prepared: Precision | None = None  # what the weight was converted for
    overrides: tuple[Override, ...] = ()  # strongest first
    gpu: Gpu | None = None  # the card to decide for; None for the host
    real_gpu: Gpu | None = None  # the card that will run it
    measured: Rates | None = None
    any_shape: bool = False  # the shape is not known yet


def decide(request: Request) -> tuple[Decision, str | None]:
    """The decision, and a warning if a card lacks what was asked of it."""
    if request.gpu is None:  # the host has no fused kernels
        request = replace(request, problem=replace(request.problem, along_blocks=False))
    if request.prepared:
        return _decision(request, _by_preparation(request, request.prepared)), None
    if request.precision:
        return _decision(request, _by_call(request, request.precision)), None

    found = ((override, override.rule_for(request.op)) for override in request.overrides)
    override, rule = next(((override, rule) for override, rule in found if rule), (None, None))
    if rule and rule.value == CLASS:
        request = replace(request, any_shape=True, measured=None)
    named = rule is not None and isinstance(rule.value, Precision)
    if override and rule and named:
        choice = Choice(Precision(rule.value), override.source, _quote(override, rule))
    else:
        choice = _unnamed(request)

    floors = [request.require, _operand_floor(request.problem)]
    floors += [] if rule and rule.forced else [built_in_floor(request.op)]
    floor = max(filter(None, floors), key=lambda floor: RANK[floor.least], default=None)
    if floor and not floor.admits(choice.precision):
        choice = _lift(request, floor, may_substitute=not named)

    warning = None
    if missing := _lack(request, choice.precision):
        nearest = next(p for p in list(Precision)[RANK[choice.precision] :] if not _lack(request, p))
        warning = f"{missing}; using {nearest} instead"
        choice = replace(choice, precision=nearest, because=f"{choice.because}, but {missing}")
    if request.tolerance is not None:
        choice = _by_tolerance(request, choice, floor, keep=named or request.any_shape)
    return _decision(request, choice), warning


def _unnamed(request: Request) -> Choice:
    if request.gpu is None:
        precision = request.problem.own_precision or Precision.F32_F32
        return Choice(precision, "class", "the host computes in the operands' own precision, FP32 at least")
    choice = by_card(request.problem, request.gpu, request.measured)
    return _substitute(request, choice.precision) or choice


def _substitute(request: Request, default: Precision) -> Choice | None:
    if request.gpu is None or request.any_shape:
        return None
    return by_shape(request.problem, default, request.gpu, request.measured)


def _timed_problem(request: Request) -> Problem:
    if not request.any_shape:
        return request.problem
    problem = request.problem
    a, b = replace(problem.a, matrices=1), replace(problem.b, matrices=1)
    return replace(problem, a=a, b=b, batch=1, m=NOMINAL_SIZE, n=NOMINAL_SIZE)


def _quote(override: Override, rule: Rule) -> str:
    scope = f" for {rule.pattern}" if rule.pattern else ""
    return f"{override.label} {'forces' if rule.forced else 'asks for'} {rule.value}{scope}"


def _operand_floor(problem: Problem) -> Floor | None:
    own = problem.own_precision
    return Floor(own, "float64 and complex operands keep their own precision") if own else None


def _lift(request: Request, floor: Floor, may_substitute: bool) -> Choice:
    precision = floor.least
    if TRAITS[precision].tensor_cores:
        precision = class_default(request.problem, request.gpu, f32_accumulate_penalty=False)
        if may_substitute and (substitute := _substitute(request, precision)):
            precision = substitute.precision
    return Choice(precision, "requirement", floor.origin)


def _lack(request: Request, precision: Precision) -> str | None:
    return lack(request.gpu, precision) or lack(request.real_gpu, precision)


def _check_runnable(request: Request, precision: Precision, argument: str) -> None:
    if missing := _lack(request, precision):
        offered = one_of(p for p in Precision if not _lack(request, p))
        raise BadValueError(f"{must_be(argument, offered, str(precision))}: {missing}")
    if request.problem.is_complex and not TRAITS[precision].takes_complex:
        offered = one_of(p for p in Precision if TRAITS[p].takes_complex)
        raise BadValueError(must_be(f"with complex operands, {argument}", offered, str(precision)))


def _by_call(request: Request, precision: Precision) -> Choice:
    _check_runnable(request, precision, "precision")
    if request.require and not request.require.admits(precision):
        offered = one_of(p for p in Precision if request.require.admits(p))
        raise BadValueError(must_be(f"as {request.require.origin}, precision", offered, str(precision)))
    if not _pieces_within_tolerance(request, precision):
        raise BadValueError(
            f"precision must reach tolerance={request.tolerance:g}; got {precision}, "
            f"whose best here is {_least_error(request, precision):.2g}"
        )
    return Choice(precision, "call", "the call names it")


def _by_preparation(request: Request, prepared: Precision) -> Choice:
    _check_runnable(request, prepared, "the precision of the prepared weight")
    floors = [request.require]
    if not request.precision:
        rule = next(filter(None, (override.rule_for(request.op) for override in request.overrides)), None)
        floors += [] if rule and rule.forced else [built_in_floor(request.op)]
        if request.problem.a.dtype is not None:
            floors.append(_operand_floor(replace(request.problem, b=request.problem.a)))
    unmet = next((floor for floor in floors if floor and not floor.admits(prepared)), None)
    if request.precision not in (None, prepared):
        need, keyword = f"the call names {request.precision}", f'precision="{request.precision}"'
    elif unmet:
        need, keyword = unmet.origin, f'require="{unmet.requirement}"'
    elif not _pieces_within_tolerance(request, prepared):
        need, keyword = f"the call has tolerance={request.tolerance:g}", f"tolerance={request.tolerance:g}"
    else:
        return Choice(prepared, "call", "the weight was prepared for it")
    raise BadValueError(f"the weight was prepared for {prepared}, but {need}; use ps.prepare(array, {keyword})")


def _by_tolerance(request: Request, current: Choice, floor: Floor | None, keep: bool) -> Choice:
    """The fastest precision within the tolerance; with `keep`, the current one if it is within."""
    if keep and _pieces_within_tolerance(request, current.precision):
        return current
    allowed = [
        precision
        for precision in Precision
        if not _lack(request, precision)
        and (floor is None or floor.admits(precision))
        and (request.gpu is not None or not TRAITS[precision].tensor_cores)
    ]
    within = {p: pieces[0] for p in allowed if (pieces := _pieces_within_tolerance(request, p))}
    if not within:
        best = min(allowed, key=lambda precision: _least_error(request, precision))
        raise BadValueError(
            f"tolerance must be at least {_least_error(request, best) * 1.005:.3g}, which {best} reaches "
            f"with a {request.problem.out_dtype.name} result; got {request.tolerance:g}"
        )
    if request.gpu is None:
        fastest = next(iter(within))
    else:
        rates, problem = request.measured or typical_rates(request.gpu), _timed_problem(request)
        times = {p: predicted_us(problem, p, piece, rates) for p, piece in within.items()}
        # Among equals the current choice stays, and otherwise the most accurate wins.
        fastest = min(times, key=lambda p: (times[p], p is not current.precision, -RANK[p]))
    if fastest is current.precision:
        return current
    return Choice(fastest, "requirement", f"it is the fastest within tolerance={request.tolerance:g}")


def _piece_lengths(request: Request, precision: Precision) -> list[int | None]:
    lengths = piece_lengths(request.problem, precision)
    if request.piece is None:
        return lengths
    return [request.piece, *(length for length in lengths if length and length < request.piece)]


def _pieces_within_tolerance(request: Request, precision: Precision) -> list[int | None]:
    return [
        piece
        for piece in _piece_lengths(request, precision)
        if request.tolerance is None or expected_error(request.problem, precision, piece) <= request.tolerance
    ]


def _least_error(request: Request, precision: Precision) -> float:
    return min(expected_error(request.problem, precision, piece) for piece in _piece_lengths(request, precision))


def _decision(request: Request, choice: Choice) -> Decision:
    problem, precision = request.problem, choice.precision
    piece = _pieces_within_tolerance(request, precision)[0]
    reason = f"{precision} because {choice.because}"
    if problem.is_fused_in(precision) and piece is None:
        reason += "; a fused kernel reads the quantized blocks and accumulates in FP32"
    elif piece != TRAITS[precision].longest_piece:
        reason += f"; K is summed in pieces of {piece}"
    return Decision(
        precision=precision,
        out_dtype=problem.out_dtype,
        gpu=request.gpu,
        expected_error=expected_error(problem, precision, piece),
        needs_guard=any(guard_for(precision, x.dtype) is not Guard.NONE for x in (problem.a, problem.b)),
        source=choice.source,
        reason=reason + ".",
        _piece=piece,
    )
