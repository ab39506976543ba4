"""What runs a validated call, for any decision: on the host, or on a GPU."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias

from ..algorithms.checks.verdicts import ProbeTotals
from ..algorithms.method import Method
from ..device.plans import Plan
from ..device.views import Addresses
from ..dtypes import working_dtype
from .operands import Operands
from .requests import chooser_for
from .settings.options import Options
from .validation import Signatures, Validated, validate

Execute: TypeAlias = Callable[[Operands, Addresses], Any]


class Executor(ABC):
    """Its methods take M as `rows`, since one executor may serve all calls that differ only in that."""

    has_quick_check = False  # whether it can measure an error in FP32, which is faster than in FP64

    def __init__(self, signatures: Signatures, validated: Validated, options: Options) -> None:
        self.validated, self.library, self.device = validated, validated.library, validated.device
        self._signatures, self.options = signatures, options
        self.chooser = chooser_for(
            validated.problem, validated.device, options, validated.encoding, library=self.library
        )
        self.problem = self.chooser.request.problem

    @abstractmethod
    def bind(self, method: Method, rows: int, ignores_out: bool) -> Execute:
        """The function that runs the call by this method. With `ignores_out` it is one for calls without `out`."""

    def plan(self, method: Method, rows: int, ignores_out: bool) -> Plan | None:
        """The steps of that function, if it has any to show."""
        return None

    def compiling_check(self, rows: int) -> contextlib.AbstractContextManager[None]:
        """A block during which the first check's kernels are compiled, if it has any."""
        return contextlib.nullcontext()

    @abstractmethod
    def probe(
        self, rows: int, operands: Operands, addresses: Addresses, result: Any, careful: bool, round: int
    ) -> ProbeTotals:
        """One round of measuring the result's error. `addresses` are as the product left them."""

    @functools.cached_property
    def without_addends(self) -> "Executor":
        """For the same call with no `c`, bias or `out`, and with a result in FP32 at least."""
        signatures = self._signatures._replace(c=None, bias=None, out=None)
        return self._like(signatures, validate(signatures, working_dtype(self.problem.out_dtype)))

    def _like(self, signatures: Signatures, validated: Validated) -> "Executor":
        return type(self)(signatures, validated, self.options)

    @abstractmethod
    def store(self, rows: int, result: Any, out: Any) -> None:
        """Copy a result to `out`."""

    def is_capturing(self) -> bool:
        """Whether a CUDA graph is being captured, in which nothing can wait for the GPU."""
        return False
