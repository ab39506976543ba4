"""A call of `einsum` or `tensordot`: validated once. A tolerance is shared among its steps, and the whole measured."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ...algorithms.problem import Operand, Problem
from ...arrays import require_library
from ...arrays.base import NUMPY, SignatureKey, parse_signature
from ...arrays.folded import Folded
from ...caches import KIB, cached
from ...device.resources import resources_of
from ...dtypes import F32, F64, DType, is_double, parse_dtype, unit_roundoff, working_dtype
from ...errors import BadValueError, OutOfReachError, must_be
from ...policies.overrides import ACCURATE
from ..checking import needed_methods
from ..lookup import look_up
from ..operands import Operands
from ..requests import chooser_for
from ..settings.options import Keywords, Options, sited_options
from ..settings.sites import calling_site
from ..settings.snapshots import snapshot
from ..validation import check_out, check_writable, common_place, result_dtype
from .checking import WholeCheck
from .contractions import plan_contraction
from .equations import check_ellipsis, einsum_equation, tensordot_equation
from .pairwise import PairwiseRun

# What runs one product: `front_ends.multiply`, or the one for tensors.
Multiply: TypeAlias = Callable[[Operands, Keywords], Any]
# After a miss, the products' shares are cut by more than it was missed by, and enough to change their precision.
_MARGIN, _MOST_PART = 2, 1 / 8
_FINEST_SHARE = 1e-6  # under this, float32 results between the steps would not do
_OR_UNCHECKED = "name no precision, so that it runs in FP64, or pass check=False"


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
        self,
        equation: str,
        outlines: tuple[SignatureKey, ...],
        names: tuple[str, ...],
        of_out: SignatureKey | None,
        options: Options,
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
        is_checked = self._tolerance is not None and options.check and all(map(all, shapes))
        is_checked = is_checked and self.contraction.may_cancel_products
        self._check = WholeCheck(self.contraction, shapes, library, self._device) if is_checked else None
        self._named = options.precision
        self._shares = self._shared(self._tolerance, working_dtype(*dtypes.values(), result), result)

    def _shared(self, tolerance: float | None, between: DType, result: DType) -> tuple[float, float] | None:
        """The tolerance of each product, and what the last one gets further for rounding the result."""
        steps, unary_steps = self.contraction.steps, self.contraction.unary_steps
        products = sum(bool(step.inner) for step in steps)
        others = len(steps) - products + sum(bool(unary.summed) for unary in unary_steps)
        if tolerance is None or (products <= 1 and not others):
            return None
        last_rounding = unit_roundoff(result) if result != between else 0
        spent = others * unit_roundoff(between) + last_rounding
        if tolerance <= spent:
            raise OutOfReachError(must_be("tolerance", f"above {spent:.3g} for this {result.name} result", tolerance))
        return (tolerance - spent) / max(products, 1), last_rounding

    def run(self, arrays: Sequence[Any], out: Any, given: Keywords, multiply: Multiply, in_order: bool) -> Any:
        library, device = self._pairwise.library, self._device
        if out is not None and device is None:
            check_writable(library, out)
        # A graph cannot be checked, so there each product goes by its upper estimate.
        if self._check and not self._is_captured(arrays):
            result = self._checked(arrays, given, multiply, in_order)
            if out is not None:  # it is written last, as it may be an operand that the check must read
                library.assign(out, result)
                return out
        else:
            result = self._attempt(arrays, out, given, multiply, in_order)
        return library.from_numpy(result) if library is NUMPY and out is None and self.contraction.steps else result

    def _is_captured(self, arrays: Sequence[Any]) -> bool:
        library, device = self._pairwise.library, self._device
        return device is not None and library.has_values(arrays) and resources_of(device).is_capturing(library)

    def _checked(self, arrays: Sequence[Any], given: Keywords, multiply: Multiply, in_order: bool) -> Any:
        """After a miss the steps get smaller shares, and at last run in FP64. The site starts from there next time."""
        library, tolerance, dtype = self._pairwise.library, self._tolerance, self._pairwise.result
        assert self._check and tolerance
        if not library.has_values(arrays):
            if self._named:
                raise BadValueError(f"tolerance={tolerance:g} cannot be measured in a traced einsum; {_OR_UNCHECKED}")
            return self._in_fp64(arrays, given, multiply, in_order)
        needed, key = needed_methods.get(), (given.op or calling_site(), self)
        part = 1.0 if needed[key] is None else needed[key]
        while True:
            if part:
                result = self._attempt(arrays, None, given, multiply, in_order, part)
            else:
                result = self._in_fp64(arrays, given, multiply, in_order)
            if (error := self._check.missed_by(tolerance, arrays, result, dtype, or_terms=not part)) is None:
                return result
            if self._named or not part:
                advice = "name a more accurate precision, or none" if self._named else "not even FP64 reaches it"
                raise BadValueError(
                    f"the error of the whole einsum was measured at {error:.3g} for tolerance={tolerance:g}, "
                    f"as a later step cancels what an earlier one made; {advice}"
                )
            part *= min(tolerance / error / _MARGIN, _MOST_PART)
            part = needed[key] = part if part * self._shares[0] > _FINEST_SHARE else 0.0  # type: ignore[index]

    def _attempt(
        self, arrays: Sequence[Any], out: Any, given: Keywords, multiply: Multiply, in_order: bool, part: float = 1.0
    ) -> Any:
        """Each product gets this part of its share."""

        def multiply_pair(is_last: bool, a: Any, b: Any, dtype: DType, out: Any) -> Any:
            tolerance = part * self._shares[0] + is_last * self._shares[1] if self._shares else given.tolerance
            operands = Operands(a, b, None, None, out)
            keywords = given._replace(tolerance=tolerance, out_dtype=dtype)
            if Folded not in (type(a), type(b)):
                return multiply(operands, keywords)
            route, addresses, keywords = look_up(operands, keywords, snapshot())
            return route.run(operands, addresses, keywords.op)

        try:
            return self._pairwise.run(arrays, multiply_pair, in_order, self._device is not None, out)
        except OutOfReachError as error:
            if self._shares is None:
                raise
            raise OutOfReachError(f"{error}, which is one step's share of {self._tolerance:g}") from None

    def _in_fp64(self, arrays: Sequence[Any], given: Keywords, multiply: Multiply, in_order: bool) -> Any:
        library, dtypes = self._pairwise.library, [working_dtype(dtype, F64) for dtype in self._pairwise.dtypes]

        def multiply_pair(is_last: bool, a: Any, b: Any, dtype: DType, out: None) -> Any:
            return multiply(Operands(a, b), given._replace(precision=ACCURATE, tolerance=None, out_dtype=dtype))

        run = PairwiseRun(self.contraction, library, dtypes, working_dtype(*dtypes))
        result = run.run(list(map(library.cast, arrays, dtypes)), multiply_pair, in_order, folds=False)
        return library.cast(result, self._pairwise.result)


einsum_call = cached(4 * KIB)(EinsumCall)
