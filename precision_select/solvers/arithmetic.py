"""What a factorization is made of: products, copies and small triangular solves.

Each product runs by its fastest means, in tiles that fit the memory which it may take. It is `accurate` in each
element, as substitution and Cholesky's method need. No override reaches it, and no recording or log sees it.
"""

import enum
import itertools
from typing import Any, NamedTuple

from ..algorithms.method import Method
from ..algorithms.problem import Operand, Problem
from ..algorithms.registry import librarys_method
from ..algorithms.residues.method import Residues
from ..algorithms.residues.moduli import count_for_fp64, piece_length
from ..algorithms.split.method import ShortSums
from ..caches import KIB, cached
from ..device import cusolver
from ..device.views import ceil_div, round_up, runs
from ..dtypes import F64, DType, is_complex, is_double, parse_dtype, working_dtype
from ..hardware.rates import Rates
from ..policies.choosing import ESTIMATED_GAIN, fastest
from ..policies.decisions import Decision, decision_for
from ..policies.order import Chooser
from ..precisions import TRAITS, Precision, native_precision
from ..runtime.lookup import multiply_quietly
from ..runtime.operands import Operands
from ..runtime.requests import chooser_for
from ..runtime.settings.options import Keywords, resolve
from ..runtime.settings.snapshots import Snapshot
from .launches import copying, run_kernel, substitution
from .routines import Order, Routines

_LEAST_TILE = 256
_TILE_LAUNCHES = 7  # the host's time for one, its slices included
_LONGEST_NATIVE_SUM = 8192  # where a sum of squares must stay within a few roundings


class Sums(enum.Enum):
    """What a product needs of its sums."""

    USUAL = "the error of the operands' type, within a few times"
    UNBIASED = "that, with no leaning towards zero, which would show in the length of a unit vector"
    NATIVE = "the library's own arithmetic"
    WIDE = "FP64's error, and a float64 or complex128 result"


class _Tiling(NamedTuple):
    decision: Decision
    sides: tuple[int, int, int]  # M, N and K of a tile
    time_us: float  # of all tiles


class Arithmetic:
    def __init__(self, routines: Routines, dtype: DType, device: int | None, settings: Snapshot, room: int) -> None:
        """`settings` must have no rules. `room` is the bytes that one product may take for its temporaries."""
        self.routines, self.dtype, self.device, self._settings, self._room = routines, dtype, device, settings, room
        self.wide = working_dtype(dtype, F64)  # float64 or complex128
        chooser = self._chooser(dtype, dtype, 1, 1, 1)
        self.gpu, self._estimates, self._lack = chooser.request.gpu, chooser.estimates, chooser.request.lack
        self.means: dict[Precision, int] = {}  # the multiplications that each has been given

    @property
    def rates(self) -> Rates:
        return self._estimates.rates

    @property
    def is_in_slow_fp64(self) -> bool:
        return is_double(self.dtype) and self.rates.has_slow_fp64

    @property
    def has_cusolver(self) -> bool:
        """On the host, the library's routines stand in for it."""
        return self.device is None or cusolver.has_cusolver()

    def product(self, a: Any, b: Any, order: Order = "C", sums: Sums = Sums.USUAL) -> Any:
        out = self.routines.empty(a, (a.shape[0], b.shape[1]), order, self.wide if sums is Sums.WIDE else None)
        self._run(a, b, out, sums, subtracts=False)
        return out

    def probed(self, a: Any, probes: Any) -> Any:
        """A check's product. It does not share the means of what it checks."""
        return self.product(a, probes, sums=Sums.NATIVE)

    def probed_adjoint(self, a: Any, probes: Any) -> Any:
        """The same for aᴴ, which is not formed."""
        return self.routines.conjugate(self.probed(a.T, self.routines.conjugate(probes)))

    def subtract(self, out: Any, a: Any, b: Any) -> None:
        """out -= a @ b. All three may be parts of one matrix, if `out` has no element of the others."""
        self._run(a, b, out, Sums.USUAL, subtracts=True)

    def copy(self, a: Any, order: Order, dtype: DType | None = None, is_lower: bool = False) -> Any:
        """If it `is_lower`, it has zeros above the diagonal, whatever `a` has there."""
        copy = self.routines.empty(a, a.shape, order, dtype)
        self.assign(copy, a, is_lower)
        return copy

    def cast(self, a: Any, dtype: DType | None = None) -> Any:
        return self.routines.arrays.cast(a, dtype or self.dtype)

    def to_host(self, a: Any) -> Any:
        return self.routines.arrays.download(a)

    def from_host(self, values: Any) -> Any:
        return self.routines.arrays.from_numpy(values, self.device)

    def in_order(self, a: Any, order: Order) -> Any:
        """For an array that has no gaps."""
        return a if self.routines.order_of(a) == order else self.copy(a, order)

    def assign(self, out: Any, a: Any, is_lower: bool = False) -> None:
        if self.device is None:  # only PyTorch has arrays there
            out[...] = a.tril() if is_lower else a
        else:
            run_kernel(copying, self.routines.arrays, self.routines.arrays.plain(a), out, is_lower)

    def substitute(self, a: Any, x: Any, is_lower: bool, has_unit_diagonal: bool) -> None:
        """Solve a triangular system in place. It has at most `substituted_side` rows."""
        self._count(native_precision(self.dtype), len(a) ** 2 * x.shape[1] // 2)
        if self.device is None or is_complex(self.dtype):
            self.assign(x, self.routines.solve_triangular(a, self.copy(x, "F"), is_lower, has_unit_diagonal))
        else:
            run_kernel(substitution, self.routines.arrays, a, x, is_lower, has_unit_diagonal)

    def cholesky(self, out: Any, a: Any) -> None:
        """The library's. `out` may be `a`."""
        self._count(native_precision(parse_dtype(a.dtype, "the dtype")), len(a) ** 3 // 6)
        self.assign(out, self.routines.cholesky(self.copy(a, "F")), is_lower=True)

    def factor_panel(self, a: Any) -> tuple[Any, Any]:
        """The LU factors of a copy of a tall matrix, and on the host their pivots, which count from 0."""
        routines, (m, n), panel = self.routines, a.shape, self.copy(a, "F")
        self._count(native_precision(self.dtype), m * n * n // 2 - n**3 // 6)
        if self.device is not None:
            return panel, cusolver.factor_panel(routines.arrays, panel, self.dtype, self.device)
        panel, pivots = routines.lu_factor(panel)
        return panel, self.to_host(pivots) - routines.first_pivot

    def _count(self, precision: Precision, multiplications: int) -> None:
        self.means[precision] = self.means.get(precision, 0) + multiplications

    def time_us(self, m: int, n: int, k: int, sums: Sums = Sums.USUAL) -> float:
        return self._tiling(self.dtype, sums, m, n, k).time_us

    def _run(self, a: Any, b: Any, out: Any, sums: Sums, subtracts: bool) -> None:
        sizes = *out.shape, a.shape[1]
        decision, sides, _ = self._tiling(parse_dtype(a.dtype, "the dtype"), sums, *sizes)
        self._count(decision.precision, sizes[0] * sizes[1] * sizes[2])
        keywords = Keywords(precision=decision)
        cuts = ([slice(*run) for run in runs(size, side)] for size, side in zip(sizes, sides, strict=True))
        for rows, columns, inner in itertools.product(*cuts):
            tile = out[rows, columns]
            so_far = tile if subtracts or inner.start else None
            operands = Operands(a[rows, inner], b[inner, columns], so_far, None, tile, -1.0 if subtracts else 1.0)
            multiply_quietly(operands, keywords, self._settings, are_apart=True)

    def _chooser(self, dtype: DType, result: DType, m: int, n: int, k: int) -> Chooser:
        problem = Problem(Operand(dtype), Operand(dtype), 1, m, n, k, result, may_centre=True)
        return chooser_for(problem, self.device, resolve(self._settings, Keywords()))

    @cached(KIB)
    def _tiling(self, dtype: DType, sums: Sums, m: int, n: int, k: int) -> _Tiling:
        result = self.wide if sums is Sums.WIDE else dtype
        tilings = (self._tiled(x, dtype, result, sums, [m, n, k]) for x in self._methods(dtype, result, sums, n, k))
        return fastest({tiling: tiling.time_us for tiling in tilings}, ESTIMATED_GAIN)

    def _methods(self, dtype: DType, result: DType, sums: Sums, n: int, k: int) -> list[Method]:
        """The library's arithmetic comes first."""
        others: list[Method] = []
        if is_double(result) and sums is not Sums.NATIVE:
            # Float32 operands need no certificate: they keep far more than their own bits, and it would redo in FP32.
            count = count_for_fp64(min(k * (1 + is_complex(dtype)), piece_length(n)))
            others = [Residues(Precision.SPLIT_F64, count, certified=is_double(dtype))] * self.rates.has_slow_fp64
        elif sums is not Sums.NATIVE:
            others = [self._estimates.usual(Precision.SPLIT_TF32)]
        return [librarys_method(native_precision(result)), *(x for x in others if not self._lack(x.precision))]

    def _tiled(self, method: Method, dtype: DType, result: DType, sums: Sums, sizes: list[int]) -> _Tiling:
        sides, (for_operand, for_result) = sizes.copy(), _temporary_bytes(method, dtype != result)
        room = self._room // (3 if is_complex(dtype) else 1)  # a complex value takes two or four real ones
        if sums is Sums.UNBIASED and not TRAITS[method.precision].tensor_cores:
            sides[2] = min(sides[2], _LONGEST_NATIVE_SUM)
        while for_operand * (sides[0] + sides[1]) * sides[2] + for_result * sides[0] * sides[1] > room:
            if (longest := max(sides)) <= _LEAST_TILE:
                break
            sides[sides.index(longest)] = round_up(ceil_div(longest, 2), _LEAST_TILE // 2)
        tiles = ceil_div(sizes[0], sides[0]) * ceil_div(sizes[1], sides[1]) * ceil_div(sizes[2], sides[2])
        chooser = self._chooser(dtype, result, *sides)
        each_us, by_catalogue = chooser.estimates.range_us(method, sides[0])
        if chooser.request.timings and method.traits.tensor_cores:  # the whole is timed, so a proposal can be generous
            each_us = min(each_us, by_catalogue)
        time_us = tiles * max(each_us, _TILE_LAUNCHES * self.rates.launch_us)
        return _Tiling(decision_for(method), (sides[0], sides[1], sides[2]), time_us)


def _temporary_bytes(method: Method, is_widened: bool) -> tuple[int, int]:
    """For each value of an operand, and of the result."""
    if isinstance(method, Residues):
        return method.moduli, 4 * method.moduli + 8
    if isinstance(method, ShortSums):
        return 6, 0
    return 8 * is_widened, 0
