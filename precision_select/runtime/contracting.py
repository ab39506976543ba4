"""A call of `einsum` or `tensordot`: validated once, with its tolerance shared among its steps."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ..arrays import require_library
from ..arrays.base import NUMPY, parse_signature
from ..arrays.folded import Folded
from ..dtypes import F32, DType, is_double, parse_dtype, unit_roundoff, working_dtype
from ..errors import OutOfReachError, must_be
from ..planning.contractions import plan_contraction
from ..planning.equations import check_ellipsis, einsum_equation, tensordot_equation
from ..policies.problem import Operand, Problem
from .lookup import look_up
from .options import Keywords, Options, sited_options
from .pairing import Pairing
from .requests import chooser_for
from .settings import snapshot
from .validation import check_out, check_writable, common_place, result_dtype

# `front_ends.multiply`, or a front end's own.
Multiply: TypeAlias = Callable[[tuple[Any, ...], bool, tuple[Any, ...]], Any]


def _einsum(arguments: tuple[Any, ...], out: Any, keywords: tuple[Any, ...], multiply: Multiply) -> Any:
    equation, arrays = einsum_equation(arguments)
    names = tuple([f"operand {place}" for place in range(len(arrays))])
    return _contract(equation, arrays, names, out, keywords, multiply, in_order=False)


def _tensordot(arguments: tuple[Any, ...], out: Any, keywords: tuple[Any, ...], multiply: Multiply) -> Any:
    a, b, axes = arguments
    equation = tensordot_equation(tuple(_outline(a, "a")[1]), tuple(_outline(b, "b")[1]), axes)
    return _contract(equation, (a, b), ("a", "b"), out, keywords, multiply, in_order=True)


FORMS = {"einsum": _einsum, "tensordot": _tensordot}


def _contract(
    equation: str,
    arrays: Sequence[Any],
    names: tuple[str, ...],
    out: Any,
    keywords: tuple[Any, ...],
    multiply: Multiply,
    in_order: bool,
) -> Any:
    options, keywords = sited_options(snapshot(), keywords)
    outlines = tuple(map(_outline, arrays, names))
    call = contracting(equation, outlines, names, None if out is None else _outline(out, "out"), options)
    return call.run(arrays, out, keywords, multiply, in_order)


def _outline(array: Any, name: str) -> tuple[Any, ...]:
    return require_library(array, name).outline(array)


class Contracting:
    def __init__(
        self, equation: str, outlines: tuple[Any, ...], names: tuple[str, ...], of_out: Any, options: Options
    ) -> None:
        named = dict(zip(names, map(parse_signature, outlines), strict=True))
        shapes = tuple(signature.shape for signature in named.values())
        self.contraction = plan_contraction(equation, shapes)
        check_ellipsis(equation, shapes)
        if of_out:
            check_out(named.setdefault("out", parse_signature(of_out)), self.contraction.shape)
        library, self._device = common_place(named)
        dtypes = {name: parse_dtype(signature.dtype, f"the dtype of {name}") for name, signature in named.items()}
        of_operands = [dtypes[name] for name in names]
        result = result_dtype(of_operands, dtypes.get("out"), options.out_dtype)

        chooser = chooser_for(Problem(Operand(F32), Operand(F32), 1, 1, 1, 1, result), self._device, options)
        self._tolerance = chooser.request.tolerance
        sums_in_f64 = self._tolerance is not None or is_double(chooser.choose()[0].precision.accumulate_dtype)
        self._pairing = Pairing(self.contraction, library, of_operands, result, sums_in_f64)
        self._shares = self._shared(self._tolerance, working_dtype(*dtypes.values(), result), result)

    def _shared(self, tolerance: float | None, between: DType, result: DType) -> tuple[float, float] | None:
        """The tolerance of each product, and that of one which also rounds the result."""
        steps, tidyings = self.contraction.steps, self.contraction.tidyings
        products = sum(bool(step.inner) for step in steps)
        others = len(steps) - products + sum(bool(tidying.summed) for tidying in tidyings)
        if tolerance is None or (products <= 1 and not others):
            return None
        last_rounding = unit_roundoff(result) if result != between else 0
        spent = others * unit_roundoff(between) + last_rounding
        if tolerance <= spent:
            raise OutOfReachError(must_be("tolerance", f"above {spent:.3g} for this {result.name} result", tolerance))
        share = (tolerance - spent) / max(products, 1)
        return share, share + last_rounding

    def run(self, arrays: Sequence[Any], out: Any, given: tuple[Any, ...], multiply: Multiply, in_order: bool) -> Any:
        library, is_on_host = self._pairing.library, self._device is None
        if out is not None and is_on_host:
            check_writable(library, out)

        def multiply_pair(is_last: bool, a: Any, b: Any, dtype: DType, out: Any) -> Any:
            op, require, tolerance, precision, gpu, _, check = given
            tolerance = self._shares[is_last] if self._shares else tolerance
            operands = a, b, None, None, out, 1.0, 1.0
            keywords: tuple[Any, ...] = Keywords(op, require, tolerance, precision, gpu, dtype, check)
            if Folded not in (type(a), type(b)):
                return multiply(operands, False, keywords)
            prospect, slots, keywords = look_up(operands, False, keywords, snapshot())
            return prospect.route.run(operands, slots, keywords)

        try:
            result = self._pairing.run(arrays, multiply_pair, in_order, not is_on_host, out)
        except OutOfReachError as error:
            if self._shares is None:
                raise
            raise OutOfReachError(f"{error}, which is one step's share of {self._tolerance:g}") from None
        return library.from_numpy(result) if library is NUMPY and out is None and self.contraction.steps else result


contracting = functools.lru_cache(maxsize=1024)(Contracting)
