"""The gradients of Cholesky's factorization and of triangular solves, which are such solves and products again.

They are written for the factorization's own operands. The transposes around those are PyTorch's to differentiate.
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
from ...solvers.triangular import TriangularSolve
from ..factorizing import Attempts, Runner, Task


def with_gradients(attempts: Attempts, task: Task) -> tuple[Runner, Times]:
    """The times are of forward and backward together. Either may still be the library's."""
    factorization = task.factorization
    forward = factorization.times(attempts.arithmetic)
    if isinstance(factorization, Cholesky):
        solve = TriangularSolve(factorization.a, factorization.a, True, "F", and_transposed=True)
        backward = solve.times(attempts.arithmetic)
    else:
        backward = forward
    ours = min(forward) + min(backward) if max(forward.gain, backward.gain) > ESTIMATED_GAIN else math.inf
    run = _cholesky if isinstance(factorization, Cholesky) else _triangular_solve
    return functools.partial(run, attempts), Times(forward.theirs + backward.theirs, ours)


def _cholesky(attempts: Attempts, task: Task, theirs: Callable[[], Any]) -> Any:
    with torch.no_grad():
        found = attempts.run_if_faster(task, theirs)
    assert isinstance(task.factorization, Cholesky)
    a = task.arrays[0]
    is_upper = task.factorization.a is not a  # then its transpose is factored
    if isinstance(found, tuple):
        return type(found)((_Cholesky.apply(a, [found[0]], is_upper, attempts), found[1]))
    return _Cholesky.apply(a, [found], is_upper, attempts)


class _Cholesky(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, a: Any, found: list[Any], is_upper: bool, attempts: Attempts) -> Any:
        """The factor comes in a list, as autograd would take a tensor for an input."""
        ctx.is_upper, ctx.attempts, factor = is_upper, attempts, found[0].detach()
        ctx.save_for_backward(factor)
        return factor

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        (factor,), attempts = ctx.saved_tensors, ctx.attempts
        lower, gradient = (factor.T, gradient.T) if ctx.is_upper else (factor, gradient)
        middle = _product(attempts, lower.T, gradient).tril()
        middle = (middle + middle.tril(-1).T) / 2
        for _ in range(2):
            middle = _solved(attempts, TriangularSolve(lower.T, middle, False, "F")).T
        return middle, None, None, None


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
        with outside_blocks():
            if solve.and_transposed:
                return torch.cholesky_solve(solve.b, solve.a)
            return torch.linalg.solve_triangular(
                solve.a, solve.b, upper=not solve.is_lower, unitriangular=solve.has_unit_diagonal
            )

    # A second derivative, or a batch of gradients, needs PyTorch's own.
    if torch.is_grad_enabled() or not attempts.arithmetic.routines.is_plain(solve.b):
        return theirs()
    return attempts.run_if_faster(Task(solve, [solve.a, solve.b]), theirs)


def _product(attempts: Attempts, a: Any, b: Any) -> Any:
    with restored(without_rules(attempts.caller.settings)), without_autocast(a):
        return multiply(Operands(a, b), Keywords(baseline=Baseline.ACCURATE))
