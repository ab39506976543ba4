"""A call of `einsum` or `tensordot`: validated once, with its tolerance shared among its steps."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ..arrays import require_library
from ..arrays.base import NUMPY, SignatureKey, parse_signature
from ..arrays.folded import Folded
from ..caches import KIB, cached
from ..dtypes import F32, DType, is_double, parse_dtype, unit_roundoff, working_dtype
from ..errors import OutOfReachError, must_be
from ..planning.einsum.contractions import plan_contraction
from ..planning.einsum.equations import check_ellipsis, einsum_equation, tensordot_equation
from ..policies.problem import Operand, Problem
from .lookup import look_up
from .operands import Operands
from .pairwise import PairwiseRun
from .requests import chooser_for
from .settings.options import Keywords, Options, sited_options
from .settings.snapshots import snapshot
from .validation import check_out, check_writable, common_place, result_dtype

# What runs one product: `front_ends.multiply`, or the one for tensors.
Multiply: TypeAlias = Callable[[Operands, Keywords], Any]


def run_contraction(form: str, arguments: tuple[Any, ...], out: Any, keywords: Keywords, multiply: Multiply) -> Any:
    """`form` is "einsum" or "tensordot", and `arguments` are that function's positional ones."""
    if form == "einsum":
        equation, arrays = einsum_equation(arguments)
        names = tuple([f"operand {place}" for place in range(len(arrays))])
    else:
        (a, b, axes), arrays, names = arguments, arguments[:2], ("a", "b")
        equation = tensordot_equation(require_library(a, "a").shape(a), require_library(b, "b").shape(b), axes)
    options, keywords = sited_options(snapshot(), keywords)
    outlines = tuple(map(_outline, arrays, names))
    call = einsum_call(equation, outlines, names, None if out is None else _outline(out, "out"), options)
    return call.run(arrays, out, keywords, multiply, in_order=form == "tensordot")


def _outline(array: Any, name: str) -> SignatureKey:
    return require_library(array, name).outline(array)


class EinsumCall:
    def __init__(
        self, equation: str, outlines: tuple[SignatureKey, ...], names: tuple[str, ...], of_out: Any, options: Options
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
        self._pairwise = PairwiseRun(self.contraction, library, of_operands, result, sums_in_f64)
        self._shares = self._shared(self._tolerance, working_dtype(*dtypes.values(), result), result)

    def _shared(self, tolerance: float | None, between: DType, result: DType) -> tuple[float, float] | None:
        """The tolerance of each product, and that of the last one, which also rounds the result."""
        steps, unary_steps = self.contraction.steps, self.contraction.unary_steps
        products = sum(bool(step.inner) for step in steps)
        others = len(steps) - products + sum(bool(unary.summed) for unary in unary_steps)
        if tolerance is None or (products <= 1 and not others):
            return None
        last_rounding = unit_roundoff(result) if result != between else 0
        spent = others * unit_roundoff(between) + last_rounding
        if tolerance <= spent:
            raise OutOfReachError(must_be("tolerance", f"above {spent:.3g} for this {result.name} result", tolerance))
        share = (tolerance - spent) / max(products, 1)
        return share, share + last_rounding

    def run(self, arrays: Sequence[Any], out: Any, given: Keywords, multiply: Multiply, in_order: bool) -> Any:
        library, is_on_host = self._pairwise.library, self._device is None
        if out is not None and is_on_host:
            check_writable(library, out)

        def multiply_pair(is_last: bool, a: Any, b: Any, dtype: DType, out: Any) -> Any:
            tolerance = self._shares[is_last] if self._shares else given.tolerance
            operands = Operands(a, b, None, None, out)
            keywords = given._replace(tolerance=tolerance, out_dtype=dtype)
            if Folded not in (type(a), type(b)):
                return multiply(operands, keywords)
            route, addresses, keywords = look_up(operands, keywords, snapshot())
            return route.run(operands, addresses, keywords.op)

        try:
            result = self._pairwise.run(arrays, multiply_pair, in_order, not is_on_host, out)
        except OutOfReachError as error:
            if self._shares is None:
                raise
            raise OutOfReachError(f"{error}, which is one step's share of {self._tolerance:g}") from None
        return library.from_numpy(result) if library is NUMPY and out is None and self.contraction.steps else result


einsum_call = cached(4 * KIB)(EinsumCall)
