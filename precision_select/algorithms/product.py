"""A product as views of one batch shape, and the rewritings that leave it the same product."""

from collections.abc import Callable
from typing import NamedTuple

from ..device.views import View, merge_batches, stack_rows
from ..dtypes import F32, DType, working_dtype
from ..hardware.gpu import Gpu


class Target(NamedTuple):
    """The card that a plan is for, and what its cuBLAS can do."""

    gpu: Gpu
    multiprocessors: int
    fuses: bool = True  # it takes a bias, and a `c` that is not `out`
    reads_fp8: bool = True
    scales_lines: bool = False  # it can undo the guard of FP8 within the GEMM


class Product(NamedTuple):
    """out = alpha * a @ b + beta * c + bias. `c` and `bias` are broadcast to the shape of `out`."""

    a: View
    b: View
    out: View
    c: View | None = None
    bias: View | None = None
    has_alpha: bool = False
    alpha_is_zero: bool = False
    overlapped: frozenset[str] = frozenset()  # inputs that share memory with `out`
    c_is_out: bool = False  # the very same elements, which is no hazard
    b_is_prepared: bool = False  # converted already, and padded with zeros to whole granules both ways
    b_exponents: View | None = None  # of a prepared weight: one row
    b_is_quantized: bool = False
    # A prepared or quantized weight, which is never converted whole and never balanced.
    a_is_encoded: bool = False
    b_is_encoded: bool = False
    may_centre: bool = False
    is_gram: bool = False  # `b` is `a` transposed, in the very same memory

    @property
    def has_addends(self) -> bool:
        return bool(self.c or self.bias)

    @property
    def is_mirrored(self) -> bool:
        """Whether the result is symmetric, so that its lower triangle gives the rest."""
        return self.is_gram and not self.has_addends

    def with_results(self, change: Callable[[View], View]) -> "Product":
        return self._replace(out=change(self.out), c=self.c and change(self.c), bias=self.bias and change(self.bias))

    def with_views(self, change: Callable[[View], View]) -> "Product":
        return self.with_results(change)._replace(a=change(self.a), b=change(self.b))

    def transposed(self) -> "Product":
        return self.with_results(lambda view: view.T)._replace(a=self.b.T, b=self.a.T)

    def rows(self, start: int, stop: int) -> "Product":
        part = self.with_results(lambda view: view.cut(-2, start, stop))._replace(a=self.a.cut(-2, start, stop))
        return part._replace(is_gram=False) if self.is_gram and part.a != self.a else part

    def columns(self, start: int, stop: int) -> "Product":
        def cut(view: View) -> View:
            return view.cut(-1, start, stop)

        part = self.with_results(cut)._replace(b=cut(self.b), b_exponents=self.b_exponents and cut(self.b_exponents))
        return part._replace(is_gram=False) if self.is_gram and part.b != self.b else part

    def matrices(self, axis: int, start: int, stop: int) -> "Product":
        return self.with_views(lambda view: view.cut(axis, start, stop))

    def simplified(self) -> "Product":
        """The same product with fewer batch dimensions. A batch that shares one matrix becomes one tall product."""
        merged = self._with_views(merge_batches(self._views()))
        if stacked := merged._with_stacked_rows():
            return stacked
        stacked = None if self.b_is_encoded else merged.transposed()._with_stacked_rows()
        return stacked.transposed() if stacked else merged

    def _with_stacked_rows(self) -> "Product | None":
        if len(self.b.shape) == 2 or self.b.strides[-3]:
            return None
        _, *others = self._views()
        stacked = [view for view in map(stack_rows, others) if view]
        if len(stacked) < len(others):
            return None
        if any(old.is_addressable > new.is_addressable for old, new in zip(others[:2], stacked, strict=False)):
            return None
        shape, strides = self.b.shape, self.b.strides
        b = self.b._replace(shape=shape[:-3] + shape[-2:], strides=strides[:-3] + strides[-2:])
        return self._with_views([b, *stacked])

    def _views(self) -> list[View]:
        return [view for view in (self.b, self.a, self.out, self.c, self.bias) if view]

    def _with_views(self, views: list[View]) -> "Product":
        b, a, out, *addends = views
        return self._replace(a=a, b=b, out=out, c=self.c and addends[0], bias=self.bias and addends[-1])


def fuses_addends(product: Product, input_dtype: DType, cublas_fuses: bool) -> bool:
    """Whether cuBLAS can apply alpha, c and the bias as it writes `out`."""
    out, c, bias = product.out, product.c, product.bias
    fuses_c = c and cublas_fuses and (c.dtype, c.strides) == (out.dtype, out.strides) and c.is_addressable
    fuses_bias = (
        bias
        and cublas_fuses
        and bias.dtype == out.dtype
        and working_dtype(input_dtype) == F32
        and out.runs_along_rows
        and out.row_pitch is not None
        and not any(bias.strides[:-2])
        and (bias.rows == 1 or not bias.strides[-2])
        and bias.allows_vectors()
    )
    return bool(
        not product.alpha_is_zero  # cuBLAS would skip the product, and its NaNs with it
        and (c is None or product.c_is_out or fuses_c)
        and (bias is None or fuses_bias)
    )
