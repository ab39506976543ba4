"""The gradients of factorizations, by PyTorch's own formulas. They are made of such factorizations and products again.

A factorization that has none here is left to PyTorch while gradients are recorded.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ...arrays.torch_tensors import without_autocast
from ...policies.choosing import ESTIMATED_GAIN
from ...policies.request import Baseline
from ...runtime.front_ends import multiply
from ...runtime.operands import Operands
from ...runtime.saved_contexts import outside_blocks
from ...runtime.settings.options import Keywords
from ...runtime.settings.snapshots import restored, without_rules
from ...solvers.base import Times
from ...solvers.cholesky import Cholesky
from ...solvers.exponential import Exponential
from ...solvers.inverses import CholeskyInverse, LuSolve
from ...solvers.triangular import TriangularSolve
from ..factorizing import Attempts, Runner, Task


def with_gradients(attempts: Attempts, task: Task) -> tuple[Runner | None, Times]:
    """The times are of forward and backward together. Either may still be the library's."""
    factorization, a = task.factorization, task.arrays[0]
    backward = forward = factorization.times(attempts.arithmetic)
    has_formula = type(factorization) in _FORMULAS and len(task.arrays) == 1  # of LU solves, only the inverse
    if a.is_complex() or not (has_formula or isinstance(factorization, TriangularSolve)):
        return None, forward
    if isinstance(factorization, Cholesky):
        backward = TriangularSolve(a, a, True, "F", and_transposed=True).times(attempts.arithmetic)
    ours = min(forward) + min(backward) if max(forward.gain, backward.gain) > ESTIMATED_GAIN else math.inf
    run = _triangular_solve if isinstance(factorization, TriangularSolve) else _of_one_matrix
    return functools.partial(run, attempts), Times(forward.theirs + backward.theirs, ours)


def _of_one_matrix(attempts: Attempts, task: Task, theirs: Callable[[], Any]) -> Any:
    with torch.no_grad():
        found = attempts.run_if_faster(task, theirs)
    factorization, a, result = task.factorization, task.arrays[0], found[0] if isinstance(found, tuple) else found
    formula, needs_input, needs_result = _FORMULAS[type(factorization)]
    is_upper = getattr(factorization, "a", a) is not a  # then its transpose was taken
    result = _OfOneMatrix.apply(a, [result], functools.partial(formula, attempts, is_upper), needs_input, needs_result)
    return type(found)((result, *found[1:])) if isinstance(found, tuple) else result


class _OfOneMatrix(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, a: Any, found: list[Any], formula: Any, needs_input: bool, needs_result: bool) -> Any:
        """The result comes in a list, as autograd would take a tensor for an input."""
        ctx.formula, result = formula, found[0].detach()
        ctx.save_for_backward(*[a] * needs_input, *[result] * needs_result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        return ctx.formula(gradient, *ctx.saved_tensors), None, None, None, None


def _of_cholesky(attempts: Attempts, is_upper: bool, gradient: Any, factor: Any) -> Any:
    lower, gradient = (factor.T, gradient.T) if is_upper else (factor, gradient)
    middle = _product(attempts, lower.T, gradient).tril()
    middle = (middle + middle.tril(-1).T) / 2
    for _ in range(2):
        middle = _solved(attempts, TriangularSolve(lower.T, middle, False, "F")).T
    return middle


def _of_inverse(attempts: Attempts, is_upper: bool, gradient: Any, inverse: Any) -> Any:
    return -_product(attempts, inverse.T, _product(attempts, gradient, inverse.T))


def _of_cholesky_inverse(attempts: Attempts, is_upper: bool, gradient: Any, factor: Any, inverse: Any) -> Any:
    middle = _of_inverse(attempts, is_upper, gradient + gradient.T, inverse)
    return _product(attempts, factor, middle) if is_upper else _product(attempts, middle, factor)


def _of_exponential(attempts: Attempts, is_upper: bool, gradient: Any, a: Any) -> Any:
    """It is the upper right block of the exponential of [[aᵀ, gradient], [0, aᵀ]]."""
    whole = torch.cat([torch.cat([a.T, gradient], 1), torch.cat([torch.zeros_like(a), a.T], 1)])
    found = _by_the_faster(attempts, Task(Exponential(whole), [whole]), lambda: torch.linalg.matrix_exp(whole))
    return found[: len(a), len(a) :]


# Each with whether it needs the input, and the result. Those are what PyTorch saves too.
_FORMULAS: dict[type, tuple[Callable[..., Any], bool, bool]] = {
    Cholesky: (_of_cholesky, False, True),
    LuSolve: (_of_inverse, False, True),
    CholeskyInverse: (_of_cholesky_inverse, True, True),
    Exponential: (_of_exponential, True, False),
}


def _triangular_solve(attempts: Attempts, task: Task, theirs: Callable[[], Any]) -> Any:
    solve = task.factorization
    assert isinstance(solve, TriangularSolve)
    return task.as_theirs(_TriangularSolve.apply(solve.a, solve.b, solve, attempts))


class _TriangularSolve(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, a: Any, b: Any, solve: TriangularSolve, attempts: Attempts) -> Any:
        ctx.solve, ctx.attempts = dataclasses.replace(solve, a=None, b=None), attempts
        x = attempts.arithmetic.in_order(_solved(attempts, solve), solve.order)
        ctx.save_for_backward(a, x)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        (a, x), solve, attempts = ctx.saved_tensors, ctx.solve, ctx.attempts
        turned = {"a": a} if solve.and_transposed else {"a": a.T, "is_lower": not solve.is_lower}
        of_b, of_a = _solved(attempts, dataclasses.replace(solve, b=gradient, **turned)), None
        if ctx.needs_input_grad[0]:
            outer, offset = _product(attempts, of_b, x.T), int(solve.has_unit_diagonal)
            if solve.and_transposed:
                of_a = -_product(attempts, outer + outer.T, a)
            else:
                of_a = -(outer.tril(-offset) if solve.is_lower else outer.triu(offset))
        return of_a, of_b, None, None


def _solved(attempts: Attempts, solve: TriangularSolve) -> Any:
    def theirs() -> Any:
        if solve.and_transposed:
            return torch.cholesky_solve(solve.b, solve.a)
        return torch.linalg.solve_triangular(
            solve.a, solve.b, upper=not solve.is_lower, unitriangular=solve.has_unit_diagonal
        )

    return _by_the_faster(attempts, Task(solve, [solve.a, solve.b]), theirs)


def _by_the_faster(attempts: Attempts, task: Task, theirs: Callable[[], Any]) -> Any:
    def uncaught() -> Any:
        with outside_blocks():
            return theirs()

    # A second derivative, or a batch of gradients, needs PyTorch's own.
    if torch.is_grad_enabled() or not attempts.arithmetic.routines.is_plain(task.arrays[-1]):
        return uncaught()
    return attempts.run_if_faster(task, uncaught)


def _product(attempts: Attempts, a: Any, b: Any) -> Any:
    with restored(without_rules(attempts.caller.settings)), without_autocast(a):
        return multiply(Operands(a, b), Keywords(baseline=Baseline.ACCURATE))
