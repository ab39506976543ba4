"""Running a contraction: views of its arrays, and one product for each pair."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from ...arrays.base import Library
from ...arrays.folded import Folded
from ...dtypes import F64, DType, is_double, working_dtype
from ...specs import dense_strides
from .arrangements import AsMatrices, LabelledStrides, arrange
from .contractions import Contraction, PairStep, UnaryStep

# Takes whether it is the last step, the two matrices, the result's type and `out`.
MultiplyPair: TypeAlias = Callable[[bool, Any, Any, DType, Any], Any]

_WHOLE = slice(None)


class _Labelled(NamedTuple):
    array: Any
    labels: str
    dtype: DType


class PairwiseRun:
    """Runs the steps of a contraction. Intermediate results are kept in FP32 at least."""

    def __init__(
        self, contraction: Contraction, library: Library, dtypes: list[DType], result: DType, sums_in_f64: bool = False
    ) -> None:
        self.contraction, self.library, self.dtypes, self.result = contraction, library, dtypes, result
        self._keeps_double, self._sums_in_f64 = any(map(is_double, dtypes)), sums_in_f64
        self._widest = [F64] if self._keeps_double or is_double(result) else []
        self._kept = "".join(label for label in contraction.result if contraction.sizes[label] != 1)
        self._in_order = LabelledStrides(
            self._kept, dense_strides(tuple(map(contraction.sizes.__getitem__, self._kept)), 1)
        )

    def run(self, arrays: Sequence[Any], multiply: MultiplyPair, in_order: bool, folds: bool, out: Any = None) -> Any:
        """With `in_order` the result is C-ordered, unless it interleaves two operands' axes."""
        contraction, library = self.contraction, self.library
        known = dict(
            enumerate(map(self._after_unary_step, arrays, contraction.unary_steps, contraction.terms, self.dtypes))
        )
        target, wanted = out, self._in_order if in_order else None
        if out is not None:
            if self._kept != contraction.result:
                target = out[(*(_WHOLE if label in self._kept else 0 for label in contraction.result), ...)]
            wanted = LabelledStrides(self._kept, library.strides(target))
        for place, step in enumerate(contraction.steps, len(arrays)):
            if not step.inner:
                known[place] = self._elementwise(step, known.pop(step.left), known.pop(step.right))
            elif step is not contraction.steps[-1]:
                known[place] = self._product(step, known, multiply, folds, None, None)
            else:
                known[place] = self._product(step, known, multiply, folds, wanted, target)
        ((result, labels, dtype),) = known.values()
        if result is None:
            return out
        result = self._spread(result, labels, contraction.result)
        result = result if dtype == self.result else library.cast(result, self.result)
        if out is None:
            return result
        library.assign(out, result)
        return out

    def _after_unary_step(self, array: Any, unary: UnaryStep, labels: str, dtype: DType) -> _Labelled:
        for pair in unary.diagonals:
            array = self.library.diagonal(array, *pair)
        if unary.single:
            array = array[(*(0 if axis in unary.single else _WHOLE for axis in range(array.ndim)), ...)]
        if unary.summed:
            dtype = working_dtype(dtype, *self._widest)
            wide = working_dtype(dtype, F64) if self._sums_in_f64 else dtype
            array = self.library.cast(self.library.summed(array, unary.summed, wide), dtype)
        return _Labelled(array, labels, dtype)

    def _spread(self, array: Any, labels: str, wanted: str) -> Any:
        """A view with the wanted axes in their order. Those that the array lacks get size 1."""
        if labels != wanted:
            array = self.library.permuted(array, tuple(labels.index(label) for label in wanted if label in labels))
        return array[tuple(_WHOLE if x in labels else None for x in wanted)] if len(labels) < len(wanted) else array

    def _elementwise(self, step: PairStep, a: _Labelled, b: _Labelled) -> _Labelled:
        labels = self._kept if step is self.contraction.steps[-1] else step.batch + step.rows + step.columns
        dtype = working_dtype(a.dtype, b.dtype, *self._widest)
        left, right = (self._spread(self.library.cast(x.array, dtype), x.labels, labels) for x in (a, b))
        return _Labelled(left * right, labels, dtype)

    def _product(
        self,
        step: PairStep,
        known: dict[int, _Labelled],
        multiply: MultiplyPair,
        folds: bool,
        wanted: LabelledStrides | None,
        target: Any,
    ) -> _Labelled:
        """It takes its operands out of `known`. The result has no array if it went to `target`."""
        library, is_last = self.library, step is self.contraction.steps[-1]
        pair = step.left, step.right
        if self._keeps_double and not any(is_double(known[place].dtype) for place in pair):
            # NumPy would widen every operand first. One of the two is enough to hold their product in FP64.
            place = min(pair, key=lambda place: self.contraction.size_of(known[place].labels))
            array, labels, dtype = known[place]
            known[place] = _Labelled(library.cast(array, wide := working_dtype(dtype, F64)), labels, wide)
        first, second = (LabelledStrides(known[place].labels, library.strides(known[place].array)) for place in pair)
        step, of_a, of_b, of_out = arrange(self.contraction, step, first, second, wanted)
        a, b = known.pop(step.left), known.pop(step.right)
        labels = step.batch + step.rows + step.columns
        dtype = self.result if is_last else working_dtype(a.dtype, b.dtype, *self._widest)
        if folds and not (of_a.is_view and of_b.is_view):
            folds = library.may_fold((a.array, b.array) if target is None else (a.array, b.array, target))
        out = self._as_matrices(target, of_out, False) if target is not None and of_out else None
        left, right = self._as_matrices(a.array, of_a, folds), self._as_matrices(b.array, of_b, folds)
        product = multiply(is_last, left, right, dtype, out)
        if out is not None:
            return _Labelled(None, labels, dtype)
        # A trace has symbols for sizes, and only the arrays know them.
        sizes = dict(zip(a.labels + b.labels, (*a.array.shape, *b.array.shape), strict=True))
        return _Labelled(product.reshape([sizes[label] for label in labels]), labels, dtype)

    def _as_matrices(self, array: Any, matrices: AsMatrices, folds: bool) -> Any:
        sizes = [array.shape[axis] for axis in matrices.order]
        shape = tuple([math.prod(sizes[group]) for group in matrices.groups])
        if folds and (order := matrices.folding_order):
            return Folded(self.library, self.library.permuted(array, order), shape, order != matrices.order)
        return self.library.permuted(array, matrices.order).reshape(shape)
