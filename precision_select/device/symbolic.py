"""Planning once for many sizes.

A planner is run on a `Symbol` in place of one size. The symbol notes each sum and comparison that it enters, so the
plan for another size takes only that arithmetic again, provided that every comparison comes out as before. A use that
cannot be noted, such as an index or a hash, ties the plan to its size. So a reused plan always equals a fresh one.
"""

import operator
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar

Result = TypeVar("Result")
Operation: TypeAlias = Callable[[Any, Any], Any]

# A planner has few regimes. More than this many means that its results are tied to their sizes.
_KEPT_TRACES = 8
_OTHER_COURSE = object()


class _Trace:
    def __init__(self, size: int) -> None:
        self.values: list[Any] = [size]  # then constants and results, in order of first use
        self._places: dict[Any, int] = {}
        self._steps: list[tuple[int, Operation, int, int]] = []
        self._comparisons: list[tuple[Operation, int, int, bool]] = []
        self._tuples: list[tuple[int, Any, Callable[[list[Any]], Any]]] = []
        self._result = 0

    def compute(self, operation: Operation, left: "Symbol | int", right: "Symbol | int") -> "Symbol":
        key = operation, self._place(left), self._place(right)
        if key not in self._places:
            self._places[key] = len(self.values)
            self._steps.append((len(self.values), *key))
            self.values.append(operation(self.values[key[1]], self.values[key[2]]))
        return Symbol(self, self._places[key])

    def compare(self, operation: Operation, left: "Symbol", right: "Symbol | int") -> bool:
        first, second = self._place(left), self._place(right)
        comparison = operation, first, second, operation(self.values[first], self.values[second])
        if comparison not in self._comparisons:
            self._comparisons.append(comparison)
        return comparison[-1]

    def conclude(self, result: Any) -> None:
        """Note how the result is put together. Only tuples may hold symbols."""
        self._result = self._part(result)

    def replay(self, size: int) -> Any:
        """The result for a size; `_OTHER_COURSE` if a comparison would come out otherwise."""
        values = self.values.copy()
        values[0] = size
        for place, operation, left, right in self._steps:
            values[place] = operation(values[left], values[right])
        for operation, left, right, outcome in self._comparisons:
            if operation(values[left], values[right]) != outcome:
                return _OTHER_COURSE
        for place, kind, items in self._tuples:
            values[place] = tuple.__new__(kind, items(values))
        return values[self._result]

    def _part(self, value: Any) -> int:
        if isinstance(value, Symbol):
            return value.place
        if _varies(value):
            places = [self._part(item) for item in value]
            items = (
                operator.itemgetter(*places)
                if len(places) > 1
                else operator.itemgetter(slice(places[0], places[0] + 1))
            )
            self._tuples.append((len(self.values), type(value), items))
            value = None
        self.values.append(value)
        return len(self.values) - 1

    def _place(self, operand: "Symbol | int") -> int:
        if isinstance(operand, Symbol):
            return operand.place
        if operand not in self._places:
            self._places[operand] = len(self.values)
            self.values.append(operand)
        return self._places[operand]


def _varies(value: Any) -> bool:
    return isinstance(value, Symbol) or (isinstance(value, tuple) and any(map(_varies, value)))


def _arithmetic(operation: Operation) -> tuple[Any, Any]:
    return (
        lambda self, other: self.trace.compute(operation, self, other),
        lambda self, other: self.trace.compute(operation, other, self),
    )


def _tied(operation: Operation) -> tuple[Any, Any]:
    return lambda self, other: operation(int(self), other), lambda self, other: operation(other, int(self))


def _comparison(operation: Operation) -> Any:
    return lambda self, other: self.trace.compare(operation, self, other)


class Symbol:
    """An integer that depends on the size. It is no `int`, so that nothing can read it unnoticed."""

    __slots__ = ("place", "trace")

    def __init__(self, trace: _Trace, place: int) -> None:
        self.trace, self.place = trace, place

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    __truediv__, __rtruediv__ = _tied(operator.truediv)
    __rfloordiv__, __rmod__ = _tied(operator.floordiv)[1], _tied(operator.mod)[1]

    # A divisor is tied to its value, so that a replay never divides by zero.
    def __floordiv__(self, divisor: int) -> "Symbol":
        return self.trace.compute(operator.floordiv, self, int(divisor))

    def __mod__(self, divisor: int) -> "Symbol":
        return self.trace.compute(operator.mod, self, int(divisor))

    def __neg__(self) -> "Symbol":
        return self.trace.compute(operator.sub, 0, self)

    def __abs__(self) -> "Symbol":
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        value = self.trace.values[self.place]
        self.trace.compare(operator.eq, self, value)
        return value

    def bit_length(self) -> int:
        return int(self).bit_length()

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(int(self))


class ForAnySize(Generic[Result]):
    """Gives the results of one pure function of a size, and calls it again only where a size changes its course.

    It is handed the function each time, since keeping a closure would tie its owner into a cycle.
    """

    def __init__(self) -> None:
        self._traces: tuple[_Trace, ...] = ()

    def __call__(self, function: Callable[[Any], Result], size: int) -> Result:
        for trace in self._traces:
            if (result := trace.replay(size)) is not _OTHER_COURSE:
                return result
        trace = _Trace(size)
        trace.conclude(function(Symbol(trace, 0)))
        self._traces = (trace, *self._traces[: _KEPT_TRACES - 1])
        return trace.replay(size)
