"""What our factorizations need of an array library."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from ..arrays.base import Library
from ..dtypes import DType

Order: TypeAlias = Literal["C", "F"]


class Routines(ABC):
    """A library's own functions. Its arrays also have to be sliced, broadcast and summed as NumPy's are."""

    arrays: Library
    cholesky_column_us: float  # what each column of its own Cholesky factorization waits for the one before
    first_pivot: int  # the number that its pivots give the first row
    svd_is_jacobi: bool  # on a GPU

    @abstractmethod
    def is_plain(self, array: Any) -> bool:
        """Whether it is an array of the library's own class, whose values can be read here and now."""

    @abstractmethod
    def empty(self, like: Any, shape: Sequence[int], order: Order, dtype: DType | None = None) -> Any: ...

    @abstractmethod
    def eye(self, like: Any) -> Any: ...

    @abstractmethod
    def fill_diagonal(self, a: Any, value: float) -> None: ...

    @abstractmethod
    def largest(self, a: Any, axis: int) -> Any:
        """Of the magnitudes."""

    @abstractmethod
    def cholesky(self, a: Any) -> Any:
        """It may overwrite `a`, which is in Fortran's order. It raises nothing if that is not positive definite.

        Only the lower triangles count, of `a` and of the result.
        """

    @abstractmethod
    def solve_triangular(self, a: Any, b: Any, is_lower: bool, has_unit_diagonal: bool = False) -> Any: ...

    @abstractmethod
    def lu_factor(self, a: Any) -> tuple[Any, Any]:
        """Both factors in one matrix, and the pivots. It may overwrite `a`, and raises nothing if that is singular."""

    @abstractmethod
    def lu_solve(self, factors: Any, b: Any) -> Any: ...

    @abstractmethod
    def eigh(self, a: Any) -> tuple[Any, Any]:
        """The values and vectors, from the largest value down."""

    @abstractmethod
    def qr(self, a: Any) -> tuple[Any, Any]: ...

    @abstractmethod
    def svd(self, a: Any) -> tuple[Any, Any, Any]:
        """The thin one."""

    def conjugate(self, a: Any) -> Any:
        """A copy if it is complex."""
        return self.arrays.plain(a.conj())

    def adjoint(self, a: Any) -> Any:
        return self.conjugate(a).T

    def device_of(self, a: Any) -> int | None:
        return self.arrays.parse(self.arrays.outline(a)).device

    def order_of(self, a: Any) -> Order:
        down, across = map(abs, self.arrays.strides(a))
        return "F" if down < across else "C"
