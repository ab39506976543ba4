"""The values of a weight on a GPU. Each launch and temporary is on the stream of the library that gets them."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..algorithms.quantized.launches import RowSelection
from ..algorithms.quantized.weight_plans import dequantize_plan, rows_plan, scaling_plan
from ..arrays import library_of
from ..arrays.base import Library
from ..caches import KIB, cached
from ..device.bound_plans import BoundPlan
from ..device.resources import DeviceResources
from ..device.views import EXPONENT, Addresses, Slot, View
from ..dtypes import DType, working_dtype
from ..errors import UnavailableError
from ..specs import Shape


class DeviceValues(NamedTuple):
    view: View  # in slot B, with any stack of experts as one tall matrix
    address: int
    exponents_address: int
    device: DeviceResources
    library: Library
    factors: tuple[float, ...]

    def whole(self, shape: Shape) -> Any:
        return self._run(_unpacking(self.view, None, 0, self.device), shape)

    def rows(self, index: Any) -> Any:
        """For an integer array that is on the device, or on the host and within range."""
        shape, count = (*index.shape, self.view.columns), math.prod(index.shape)
        if isinstance(index, np.ndarray):
            first, second = (int(row) for row in np.resize(index, 2))
            if np.array_equal(index.ravel(), first + (second - first) * np.arange(count)):
                return self._run(
                    _unpacking(self.view, RowSelection(spacing=second - first), count, self.device), shape, first
                )
            if self.device.is_capturing(self.library):
                raise UnavailableError("while a graph is captured, rows must be a slice or be on the GPU already")
            index = self.library.from_numpy(index, self.device.index)
        library = library_of(index)
        assert library is not None
        found = library.signature(index)
        dtype = np.dtype(str(found.dtype).removeprefix("torch."))
        column = View(Slot.A, dtype, (*(found.shape or (1,)), 1), (*(found.strides or (0,)), 0))
        plan = _unpacking(self.view, RowSelection(column, library.wraps_indices), count, self.device)
        return self._run(plan, shape, index_address=library.address(index))

    def _run(self, plan: BoundPlan, shape: Shape, first_row: int = 0, index_address: int = 0) -> Any:
        dtype = working_dtype(self.view.dtype)
        values = self.library.empty(shape, dtype, self.device.index)
        addresses: Addresses = {
            Slot.A: index_address,
            Slot.B: self.address + first_row * self.view.strides[0],
            Slot.B_EXPONENTS: self.exponents_address + first_row * EXPONENT.itemsize,
            Slot.OUT: self.library.address(values),
        }
        plan.run(self.library, addresses)
        for index, factor in enumerate(self.factors):
            size = math.prod(shape) // len(self.factors)
            part: Addresses = {Slot.OUT: addresses[Slot.OUT] + index * size * dtype.itemsize}
            _scaling(dtype, size, self.device).run(self.library, part, factor)
        return values


@cached(4 * KIB)
def _unpacking(weight: View, selection: RowSelection | None, count: int, device: DeviceResources) -> BoundPlan:
    return BoundPlan(dequantize_plan(weight) if selection is None else rows_plan(weight, selection, count), device)


@cached(4 * KIB)
def _scaling(dtype: DType, size: int, device: DeviceResources) -> BoundPlan:
    return BoundPlan(scaling_plan(dtype, size), device)
