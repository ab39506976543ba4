"""cuBLASLt, through nvmath's low-level binding: little host time, graph capture and a fused bias."""

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...hardware.devices import survey
from ..kernel_calls import Call
from ..steps import Gemm, GemmShape, Matrix
from ..views import Slot
from .base import CUDA_TYPES, Driver, RefusedError, factor_addresses, scale_dtype

_BIAS_EPILOGUE = 4
# Split-K may otherwise add its partial sums in a 16-bit output type.
_REDUCE_IN_COMPUTE_TYPE = 2
_SMALL_SIDE = 576
_SCRATCH = int(Slot.SCRATCH)


@functools.cache
def _binding() -> Any:
    # CuPy loads its cuBLAS first, so that both drivers use one installation.
    from cupy_backends.cuda.libs import cublas  # noqa: F401
    from nvmath.bindings import cublasLt

    return cublasLt


@functools.cache
def _handle(device: int) -> int:
    return _binding().create()


def _set(setter: Callable[..., None], target: int, attribute: int, value: Any) -> None:
    setter(target, attribute, ctypes.addressof(value), ctypes.sizeof(value))


def _destroy(owned: list[tuple[Callable[[int], None], int]]) -> None:
    for destroy, descriptor in owned:
        destroy(descriptor)


def _is_held_up_by_stores(shape: GemmShape) -> bool:
    """A large FP32 result of 16-bit inputs. On Hopper, one tile then beats the heuristic's choice by 5 to 11%."""
    is_large = shape.d.rows * shape.d.columns >= 24 * 2**20 and shape.k <= 8192
    return is_large and (shape.input_dtype.itemsize, shape.output_dtype.itemsize) == (2, 4)


def _has_favoured_tile(choice: Any) -> bool:
    lt, tile, written = _binding(), ctypes.c_uint32(), ctypes.c_size_t()
    attribute = lt.MatmulAlgoConfigAttribute.TILE_ID
    lt.matmul_algo_config_get_attribute(
        choice.ctypes.data, attribute, ctypes.addressof(tile), ctypes.sizeof(tile), ctypes.addressof(written)
    )
    return tile.value == lt.MatmulTile.TILE_176x128


class _LtGemm:
    def __init__(self, shape: GemmShape, device: int) -> None:
        lt = _binding()
        self._owned: list[tuple[Callable[[int], None], int]] = []
        weakref.finalize(self, _destroy, self._owned).atexit = False
        self._handle = _handle(device)
        # The bias pointer lives in the descriptor, and the binding releases the GIL.
        self._bias_lock = threading.Lock()
        try:
            self._operation = self._describe_operation(shape)
            self._layouts = [
                self._describe_layout(shape.a, CUDA_TYPES[shape.input_dtype], shape.batch),
                self._describe_layout(shape.b, CUDA_TYPES[shape.input_dtype], shape.batch),
                self._describe_layout(shape.d, CUDA_TYPES[shape.output_dtype], shape.batch),
            ]
            self._choice = self._choose_algorithm(shape, device)
        except lt.cuBLASLtError as error:
            raise RefusedError(f"it has no kernel for this layout ({error})") from error
        self.workspace_bytes = int(self._choice["workspace_size"][0])

    def _own(self, descriptor: int, destroy: Callable[[int], None]) -> int:
        self._owned.append((destroy, descriptor))
        return descriptor

    def _describe_operation(self, shape: GemmShape) -> int:
        lt = _binding()
        created = lt.matmul_desc_create(shape.compute_type, CUDA_TYPES[scale_dtype(shape)])
        operation, names = self._own(created, lt.matmul_desc_destroy), lt.MatmulDescAttribute
        settings = {names.TRANSA: int(shape.a.transposed), names.TRANSB: int(shape.b.transposed)}
        if shape.has_bias:
            settings[names.EPILOGUE] = _BIAS_EPILOGUE
        for attribute, value in settings.items():
            _set(lt.matmul_desc_set_attribute, operation, attribute, ctypes.c_int32(value))
        return operation

    def _describe_layout(self, matrix: Matrix, cuda_type: int, batch: int) -> int:
        lt = _binding()
        created = lt.matrix_layout_create(cuda_type, matrix.rows, matrix.columns, matrix.ld)
        layout, names = self._own(created, lt.matrix_layout_destroy), lt.MatrixLayoutAttribute
        if batch > 1:
            _set(lt.matrix_layout_set_attribute, layout, names.BATCH_COUNT, ctypes.c_int32(batch))
            _set(
                lt.matrix_layout_set_attribute,
                layout,
                names.STRIDED_BATCH_OFFSET,
                ctypes.c_int64(matrix.stride),
            )
        return layout

    def _choose_algorithm(self, shape: GemmShape, device: int) -> Any:
        lt = _binding()
        preference = self._own(lt.matmul_preference_create(), lt.matmul_preference_destroy)
        names = lt.MatmulPreferenceAttribute
        capability = survey().devices[device].gpu.compute_capability
        # With a workspace cuBLAS may cut K, whose second launch costs a small product more than it gains.
        is_small = shape.k <= _SMALL_SIDE and shape.batch * shape.d.rows * shape.d.columns <= _SMALL_SIDE**2
        for attribute, value in (
            (
                names.MAX_WORKSPACE_BYTES,
                ctypes.c_uint64(0 if is_small else (32 if capability >= (9, 0) else 4) * 2**20),
            ),
            (names.REDUCTION_SCHEME_MASK, ctypes.c_uint32(_REDUCE_IN_COMPUTE_TYPE)),
            (names.MIN_ALIGNMENT_A_BYTES, ctypes.c_uint32(shape.a.alignment)),
            (names.MIN_ALIGNMENT_B_BYTES, ctypes.c_uint32(shape.b.alignment)),
            (names.MIN_ALIGNMENT_C_BYTES, ctypes.c_uint32(shape.d.alignment)),
            (names.MIN_ALIGNMENT_D_BYTES, ctypes.c_uint32(shape.d.alignment)),
        ):
            _set(lt.matmul_preference_set_attribute, preference, attribute, value)
        wanted = 8 if capability == (9, 0) and _is_held_up_by_stores(shape) else 1
        choices, found = np.zeros(wanted, lt.matmul_heuristic_result_dtype), ctypes.c_int32()
        a, b, d = self._layouts
        lt.matmul_algo_get_heuristic(
            self._handle, self._operation, a, b, d, d, preference, wanted, choices.ctypes.data, ctypes.addressof(found)
        )
        if not found.value:
            raise RefusedError("it has no kernel for this layout")
        offered = [choices[index : index + 1] for index in range(found.value)]
        return next(filter(_has_favoured_tile, offered), offered[0]) if wanted > 1 else offered[0]

    def call(self, step: Gemm, workspace_offset: int) -> Call:
        lt = _binding()
        matmul, algorithm, workspace_bytes = lt.matmul, self._choice.ctypes.data, self.workspace_bytes
        a_layout, b_layout, d_layout = self._layouts
        (a, a_offset), (b, b_offset), (c, c_offset), (d, d_offset) = step.a, step.b, step.c, step.d
        fixed_alpha, fixed_beta, given = factor_addresses(step)

        def multiply(slots: Sequence[int], stream: int, alpha: complex, beta: complex) -> None:
            alpha_at, beta_at, _owner = given(alpha, beta) if given else (fixed_alpha, fixed_beta, None)
            matmul(
                self._handle, self._operation, alpha_at,
                slots[a] + a_offset, a_layout,
                slots[b] + b_offset, b_layout, beta_at,
                slots[c] + c_offset, d_layout,
                slots[d] + d_offset, d_layout,
                algorithm, slots[_SCRATCH] + workspace_offset if workspace_bytes else 0, workspace_bytes, stream,
            )  # fmt: skip

        if step.bias is None:
            return multiply
        (bias, bias_offset), attribute = step.bias, lt.MatmulDescAttribute.BIAS_POINTER

        def multiply_with_bias(slots: Sequence[int], stream: int, alpha: complex, beta: complex) -> None:
            address = ctypes.c_uint64(slots[bias] + bias_offset)
            with self._bias_lock:
                _set(lt.matmul_desc_set_attribute, self._operation, attribute, address)
                multiply(slots, stream, alpha, beta)

        return multiply_with_bias


DRIVER = Driver("cublaslt", True, 120000, lambda: _binding().get_version(), _LtGemm)
