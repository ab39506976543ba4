"""The values of a weight on a GPU. Each launch and temporary is on the stream of the library that gets them."""

import functools
import math
from typing import Any

import numpy as np

from ..arrays import library_of
from ..arrays.base import Library
from ..backends.program import Program
from ..backends.resources import DeviceResources, resources_of
from ..cuda.gathering import Picks
from ..cuda.views import EXPONENT, Slot, View, slot_addresses
from ..dtypes import DType, working_dtype
from ..errors import UnavailableError
from ..planning.weight_plans import dequantize_plan, rows_plan, scaling_plan
from ..specs import Shape


class DeviceValues:
    """`view` is in slot B, with any stack of experts as one tall matrix."""

    def __init__(
        self,
        view: View,
        address: int,
        exponents_address: int,
        device: int,
        library: Library,
        factors: tuple[float, ...],
    ) -> None:
        self._view, self._address, self._exponents_address = view, address, exponents_address
        self._device, self._library, self._factors = resources_of(device), library, factors

    def whole(self, shape: Shape) -> Any:
        return self._run(_program(self._view, None, 0, self._device), shape)

    def rows(self, index: Any) -> Any:
        """For an integer array that is on the device, or on the host and within range."""
        shape, count = (*index.shape, self._view.columns), math.prod(index.shape)
        if isinstance(index, np.ndarray):
            first, second = (int(row) for row in np.resize(index, 2))
            if np.array_equal(index.ravel(), first + (second - first) * np.arange(count)):
                return self._run(_program(self._view, Picks(spacing=second - first), count, self._device), shape, first)
            if self._device.is_capturing(self._library):
                raise UnavailableError("while a graph is captured, rows must be a slice or be on the GPU already")
            index = self._library.from_numpy(index, self._device.index)
        library = library_of(index)
        assert library is not None
        found = library.signature(index)
        dtype = np.dtype(str(found.dtype).removeprefix("torch."))
        column = View(Slot.A, dtype, (*(found.shape or (1,)), 1), (*(found.strides or (0,)), 0))
        program = _program(self._view, Picks(column, library.wraps_indices), count, self._device)
        return self._run(program, shape, index_address=library.address(index))

    def _run(self, program: Program, shape: Shape, first_row: int = 0, index_address: int = 0) -> Any:
        dtype = working_dtype(self._view.dtype)
        values = self._library.empty(shape, dtype, self._device.index)
        slots = slot_addresses(
            a=index_address,
            b=self._address + first_row * self._view.strides[0],
            b_exponents=self._exponents_address + first_row * EXPONENT.itemsize,
            out=self._library.address(values),
        )
        program.run(self._library, slots)
        for index, factor in enumerate(self._factors):
            size = math.prod(shape) // len(self._factors)
            part = slot_addresses(out=slots[Slot.OUT] + index * size * dtype.itemsize)
            _scaling(dtype, size, self._device).run(self._library, part, factor)
        return values


@functools.lru_cache(maxsize=256)
def _program(weight: View, picks: Picks | None, count: int, device: DeviceResources) -> Program:
    return Program(dequantize_plan(weight) if picks is None else rows_plan(weight, picks, count), device)


@functools.lru_cache(maxsize=256)
def _scaling(dtype: DType, size: int, device: DeviceResources) -> Program:
    return Program(scaling_plan(dtype, size), device)
