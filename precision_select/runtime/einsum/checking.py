"""Measuring a whole contraction. Each of its products may keep its tolerance, and a later step still cancel the rest.

As for one product, the result times random vectors is compared with the same in FP64. The vectors join the operands,
along whichever axis of the result makes that contraction cheapest.
"""

import math
from collections.abc import Sequence
from typing import Any

from ...algorithms.checks.verdicts import MOST_ROUNDS, ProbeTotals, missed_by
from ...arrays.base import Library
from ...arrays.norms import finite_norm
from ...dtypes import F64, DType, parse_dtype, working_dtype
from ...precisions import PROBES
from ...specs import Shape
from ..references import product_in_fp64, random_vectors
from .contractions import Contraction, plan_contraction
from .pairwise import PairwiseRun

_OF_PROBES = "\N{GREEK SMALL LETTER PI}"  # a label that no equation has


class WholeCheck:
    def __init__(
        self, contraction: Contraction, shapes: tuple[Shape, ...], library: Library, device: int | None
    ) -> None:
        self._contraction, self._shapes, self._library, self._device = contraction, shapes, library, device
        # With no label there are no probes, and the whole is computed again.
        labels = ["", *(label for label in contraction.result if contraction.sizes[label] > PROBES)]
        self._label = min(labels, key=lambda label: _multiplications(self._probed(contraction.written, shapes, label)))

    def missed_by(
        self, tolerance: float, arrays: Sequence[Any], result: Any, dtype: DType, or_terms: bool
    ) -> float | None:
        """None if it is within the tolerance: of the exact result, or with `or_terms` of its terms' size."""
        library, label, contraction = self._library, self._label, self._contraction
        arrays, result = list(map(library.plain, arrays)), library.plain(result)
        size = finite_norm(library, result, dtype)
        term_squares = self._term_squares(arrays) if or_terms else 0.0
        of_operands = self._probed(contraction.written, self._shapes, label)
        of_result = self._probed([contraction.result], (contraction.shape,), label)

        def probe(careful: bool, round: int) -> ProbeTotals:
            vectors = [random_vectors(library, self._device, contraction.sizes[label], PROBES, round)] if label else []
            missed = self._in_fp64(of_result, [result, *vectors]) - self._in_fp64(of_operands, [*arrays, *vectors])
            missed = abs(missed.reshape(-1, PROBES if label else 1)) ** 2
            missed[~(missed < math.inf)] = 0  # as in a product's own check, what is not finite is left out
            residuals = library.download(missed.sum(0)).tolist()
            return ProbeTotals(residuals if label else residuals * PROBES, size * size, term_squares, 0, 0)

        return missed_by(probe, tolerance, MOST_ROUNDS if label else 1, has_quick=False, narrows_range=False)

    def _probed(self, terms: Sequence[str], shapes: tuple[Shape, ...], label: str) -> Contraction:
        result = self._contraction.result
        if label:
            terms, shapes = (*terms, label + _OF_PROBES), (*shapes, (self._contraction.sizes[label], PROBES))
            result = result.replace(label, "") + _OF_PROBES
        return plan_contraction(f"{','.join(terms)}->{result}", shapes)

    def _term_squares(self, arrays: Sequence[Any]) -> float:
        total = plan_contraction(f"{','.join(self._contraction.written)}->", self._shapes)
        found = float(self._in_fp64(total, [self._library.cast(abs(x), F64) ** 2 for x in arrays]))
        return found if math.isfinite(found) else 0.0

    def _in_fp64(self, contraction: Contraction, arrays: Sequence[Any]) -> Any:
        dtypes = [parse_dtype(x.dtype, "the dtype") for x in arrays]
        run = PairwiseRun(contraction, self._library, dtypes, working_dtype(*dtypes, F64), sums_in_f64=True)
        return run.run(arrays, lambda is_last, a, b, dtype, out: product_in_fp64(a, b), in_order=False, folds=False)


def _multiplications(contraction: Contraction) -> int:
    return sum(contraction.size_of(x.batch + x.rows + x.inner + x.columns) for x in contraction.steps)
