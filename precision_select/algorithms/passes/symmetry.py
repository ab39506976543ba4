"""An array times its own transpose: only the lower triangle is computed, and then mirrored."""

from collections.abc import Callable, Iterator

from ...device.plans import PlanBuilder
from ...device.views import View
from ...dtypes import working_dtype
from ..product import Product
from .staging import add_finish

# Below these, GEMMs on parts of the result would leave the card idle.
_LEAST_SIDE, _LEAST_BLOCK, _MOST_BLOCKS = 3072, 512, 16
# Below this, half of the arithmetic takes less time than the further passes would.
_LEAST_K_FOR_ADDENDS = 2048


def add_symmetric(plan: PlanBuilder, product: Product, add: Callable[[Product], None]) -> None:
    """Call `add` so that it can mirror where that pays. It can only if nothing is added, and `out` is row-major."""
    out = product.out
    if not product.has_addends:
        add(product if out.runs_along_rows else product._replace(out=out.T))
    elif out.rows < _LEAST_SIDE or product.a.columns < _LEAST_K_FOR_ADDENDS:
        add(product)
    else:
        sums = plan.reserve(working_dtype(out.dtype), out.shape)
        add(product._replace(out=sums, c=None, bias=None, has_alpha=False, alpha_is_zero=False, c_is_out=False))
        add_finish(plan, product, sums if out.runs_along_rows else sums.T)


def lower_blocks(a: View, b: View, sums: View, twins: int = 1) -> Iterator[tuple[View, View, View]]:
    """GEMMs that cover the lower triangle of sums = a @ b. Blocks of one size make a batch, which fills the card.

    In an embedded complex product each column is `twins` columns.
    """
    n, blocks = min(sums.rows, sums.columns // twins), 1
    while 2 * blocks <= min(n // _LEAST_BLOCK, _MOST_BLOCKS):
        blocks *= 2
    if len(sums.shape) > 2 or n < _LEAST_SIDE:
        yield a, b, sums
        return

    def along_diagonal(side: int, below: int, count: int) -> tuple[View, View, View]:
        def batch(view: View, rows: int, columns: int) -> View:
            step = (side + below) * (rows * view.strides[0] + columns * view.strides[1])
            view = view.cut(0, below, below + side) if rows else view
            view = view.cut(1, 0, columns * side) if columns else view
            return view._replace(shape=(count, *view.shape), strides=(step, *view.strides))

        return batch(a, 1, 0), batch(b, 0, twins), batch(sums, 1, twins)

    side = n // blocks // 8 * 8
    if (covered := side * blocks) < sums.rows:
        yield a.cut(0, covered, sums.rows), b, sums.cut(0, covered, sums.rows)
    yield along_diagonal(side, 0, blocks)
    while blocks > 1:
        blocks //= 2
        yield along_diagonal(side, side, blocks)
        side *= 2
