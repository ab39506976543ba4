"""cuBLASLt, through nvmath's low-level binding: little host time, graph capture and a fused bias."""

import ctypes
import functools
import re
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ...caches import KIB, cached
from ...dtypes import DType
from ...hardware.cublas_faults import FIRST_WITH_SOUND_BIAS, SPLIT_K_ALGORITHM, has_split_k_fault, is_wrong_split
from ...hardware.cuda_libraries import cupy_cublas
from ...hardware.devices import Device
from ...hardware.gpu import Gpu
from ..enqueue import Enqueue, plain
from ..plans import Gemm, GemmShape, Matrix
from ..views import VECTOR_BYTES, Address, Addresses
from .interface import CUDA_TYPES, BlasApi, RefusedError, factor_addresses, scale_dtype
from .tuning import SHARED_ROWS, GemmTuning, nominal_shape, tuning_for

_BIAS_EPILOGUE = 4
_OUTER_VECTOR_SCALES, _FIRST_WITH_THEM = 3, 120900
# Split-K may otherwise add its partial sums in a 16-bit output type.
_REDUCE_IN_COMPUTE_TYPE, _NO_SPLIT_K = 2, 0
_MOST_CHOICES = 8


def _binding() -> Any:
    # CuPy loads its cuBLAS first, so that both APIs use one installation.
    cupy_cublas()
    from nvmath.bindings import cublasLt

    return cublasLt


def _set(setter: Callable[..., None], target: int, attribute: int, value: Any) -> None:
    setter(target, attribute, ctypes.addressof(value), ctypes.sizeof(value))


class _Descriptor:
    __slots__ = ("_destroy", "address")

    def __init__(self, address: int, destroy: Callable[[int], None]) -> None:
        self.address, self._destroy = address, destroy

    def __del__(self) -> None:
        self._destroy(self.address)


def _layout(lt: Any, matrix: Matrix, dtype: DType, batch: int) -> _Descriptor:
    created = lt.matrix_layout_create(CUDA_TYPES[dtype], matrix.rows, matrix.columns, matrix.ld)
    layout = _Descriptor(created, lt.matrix_layout_destroy)
    if batch > 1:
        names = lt.MatrixLayoutAttribute
        _set(lt.matrix_layout_set_attribute, created, names.BATCH_COUNT, ctypes.c_int32(batch))
        _set(lt.matrix_layout_set_attribute, created, names.STRIDED_BATCH_OFFSET, ctypes.c_int64(matrix.stride))
    return layout


class _Algorithm:
    """The heuristic's choice for a shape, and the descriptors that it was made with."""

    def __init__(self, lt: Any, handle: int, gpu: Gpu, shape: GemmShape) -> None:
        self.lt, self.handle, self.shape = lt, handle, shape
        # The pointers to a bias and to scales live in the descriptor, and the binding releases the GIL.
        self.pointer_lock, names = threading.Lock(), lt.MatmulDescAttribute
        self.pointers = [names.BIAS_POINTER] if shape.has_bias else []
        self.pointers += [names.A_SCALE_POINTER, names.B_SCALE_POINTER] if shape.has_scales else []
        self.operation = self._describe_operation()
        self.a, self.b = (_layout(lt, matrix, shape.input_dtype, shape.batch) for matrix in (shape.a, shape.b))
        self.d = _layout(lt, shape.d, shape.output_dtype, shape.batch)
        self._choice = self._choose(gpu)
        self.address, self.workspace_bytes = self._choice.ctypes.data, int(self._choice["workspace_size"][0])

    @functools.cached_property
    def shared_workspace_bytes(self) -> int:
        """The most that any shape sharing it needs. cuBLASLt raises if it cannot run the one with the fewest rows."""
        shape, result = self.shape, np.zeros(1, self._choice.dtype)
        columns = shape.d.columns - SHARED_ROWS + 1
        b = _layout(self.lt, shape.b._replace(columns=columns), shape.input_dtype, shape.batch)
        d = _layout(self.lt, shape.d._replace(columns=columns), shape.output_dtype, shape.batch)
        described = (x.address for x in (self.operation, self.a, b, d, d))
        self.lt.matmul_algo_check(self.handle, *described, self.address, result.ctypes.data)
        return max(self.workspace_bytes, int(result["workspace_size"][0]))

    def _describe_operation(self) -> _Descriptor:
        lt, shape, names = self.lt, self.shape, self.lt.MatmulDescAttribute
        created = lt.matmul_desc_create(shape.compute_type, CUDA_TYPES[scale_dtype(shape)])
        operation = _Descriptor(created, lt.matmul_desc_destroy)
        settings = {names.TRANSA: int(shape.a.transposed), names.TRANSB: int(shape.b.transposed)}
        if shape.has_bias:
            settings[names.EPILOGUE] = _BIAS_EPILOGUE
        if shape.has_scales:
            settings[names.A_SCALE_MODE] = settings[names.B_SCALE_MODE] = _OUTER_VECTOR_SCALES
        # The heuristic takes their alignment from their addresses. This one has just what all of ours have.
        for attribute in self.pointers:
            _set(lt.matmul_desc_set_attribute, created, attribute, ctypes.c_uint64(VECTOR_BYTES))
        for attribute, value in settings.items():
            _set(lt.matmul_desc_set_attribute, created, attribute, ctypes.c_int32(value))
        return operation

    def _choose(self, gpu: Gpu) -> Any:
        tuning = tuning_for(self.shape, gpu.compute_capability)
        offered = self._offered(tuning, _MOST_CHOICES if tuning.favoured_tile else 1, _REDUCE_IN_COMPUTE_TYPE)
        if has_split_k_fault(gpu, self.lt.get_version()) and any(map(self._splits_wrongly, offered)):
            searches = (self._offered(tuning, _MOST_CHOICES, x) for x in (_REDUCE_IN_COMPUTE_TYPE, _NO_SPLIT_K))
            sound = ([x for x in found if not self._splits_wrongly(x)] for found in searches)
            offered = next(filter(None, sound), [])
        if not offered:
            raise RefusedError("it has no kernel for this layout")
        if tuning.favoured_tile is None:
            return offered[0]
        favoured = self.lt.MatmulTile[tuning.favoured_tile]
        return next((x for x in offered if self._setting(x, "TILE_ID") == favoured), offered[0])

    def _offered(self, tuning: GemmTuning, wanted: int, reductions: int) -> list[Any]:
        """The heuristic's choices, best first."""
        lt, shape, names = self.lt, self.shape, self.lt.MatmulPreferenceAttribute
        preference = _Descriptor(lt.matmul_preference_create(), lt.matmul_preference_destroy)
        for attribute, value in (
            (names.MAX_WORKSPACE_BYTES, ctypes.c_uint64(tuning.workspace_bytes)),
            (names.REDUCTION_SCHEME_MASK, ctypes.c_uint32(reductions)),
            (names.MIN_ALIGNMENT_A_BYTES, ctypes.c_uint32(shape.a.alignment)),
            (names.MIN_ALIGNMENT_B_BYTES, ctypes.c_uint32(shape.b.alignment)),
            (names.MIN_ALIGNMENT_C_BYTES, ctypes.c_uint32(shape.d.alignment)),
            (names.MIN_ALIGNMENT_D_BYTES, ctypes.c_uint32(shape.d.alignment)),
        ):
            _set(lt.matmul_preference_set_attribute, preference.address, attribute, value)
        choices, found = np.zeros(wanted, lt.matmul_heuristic_result_dtype), ctypes.c_int32()
        described = (x.address for x in (self.operation, self.a, self.b, self.d, self.d, preference))
        lt.matmul_algo_get_heuristic(self.handle, *described, wanted, choices.ctypes.data, ctypes.addressof(found))
        return [choices[index : index + 1] for index in range(found.value)]

    def _splits_wrongly(self, choice: Any) -> bool:
        if self._setting(choice, "ID") != SPLIT_K_ALGORITHM:
            return False
        # A name such as STAGES_64xAUTO has the size. For one that the binding lacks, the smallest size stands in.
        names = {stages.value: stages.name for stages in self.lt.MatmulStages}
        size = re.search(r"\d+", names.get(self._setting(choice, "STAGES_ID"), ""))
        return is_wrong_split(self.shape.k, self._setting(choice, "SPLITK_NUM"), int(size[0]) if size else 8)

    def _setting(self, choice: Any, name: str) -> int:
        value, written = ctypes.c_int32(), ctypes.c_size_t()
        attribute = getattr(self.lt.MatmulAlgoConfigAttribute, name)
        self.lt.matmul_algo_config_get_attribute(
            choice.ctypes.data, attribute, ctypes.addressof(value), ctypes.sizeof(value), ctypes.addressof(written)
        )
        return value.value


class _LtGemm:
    def __init__(self, algorithm: _Algorithm, shape: GemmShape) -> None:
        self._algorithm = algorithm
        self._b, self._d, self.workspace_bytes = algorithm.b, algorithm.d, algorithm.workspace_bytes
        if shape.d != algorithm.shape.d:
            self._b = _layout(algorithm.lt, shape.b, shape.input_dtype, shape.batch)
            self._d = _layout(algorithm.lt, shape.d, shape.output_dtype, shape.batch)
            self.workspace_bytes = algorithm.shared_workspace_bytes

    def bind(self, step: Gemm, workspace_offset: int) -> Enqueue:
        algorithm = self._algorithm
        a, b, c, d = map(plain, (step.a, step.b, step.c, step.d))
        # One flat tuple, which `_multiply` unpacks faster than it could read so many fields by name.
        bound = (
            algorithm.lt.matmul, algorithm.handle, algorithm.operation.address, algorithm.address,
            *a, algorithm.a.address, *b, self._b.address, *c, *d, self._d.address,
            *factor_addresses(step), workspace_offset, self.workspace_bytes, self,
        )  # fmt: skip
        multiply = functools.partial(_multiply, bound)
        pointers = tuple(zip(algorithm.pointers, filter(None, (step.bias, *(step.scales or ()))), strict=True))
        return functools.partial(_with_pointers, algorithm, pointers, multiply) if pointers else multiply


def _multiply(bound: tuple[Any, ...], addresses: Addresses, stream: int, alpha: complex, beta: complex) -> None:
    (
        matmul, handle, operation, algorithm,
        a, a_offset, a_layout, b, b_offset, b_layout, c, c_offset, d, d_offset, d_layout,
        alpha_at, beta_at, given, workspace_offset, workspace_bytes, _owner_of_descriptors,
    ) = bound  # fmt: skip
    if given:
        alpha_at, beta_at, _owner_of_factors = given(alpha, beta)
    matmul(
        handle, operation, alpha_at,
        addresses[a] + a_offset, a_layout,
        addresses[b] + b_offset, b_layout, beta_at,
        addresses[c] + c_offset, d_layout,
        addresses[d] + d_offset, d_layout,
        algorithm, addresses["scratch"] + workspace_offset if workspace_bytes else 0, workspace_bytes, stream,
    )  # fmt: skip


def _with_pointers(
    algorithm: _Algorithm, pointers: Iterable[tuple[int, Address]], multiply: Enqueue, addresses: Addresses, *rest: Any
) -> None:
    setter, operation = algorithm.lt.matmul_desc_set_attribute, algorithm.operation.address
    with algorithm.pointer_lock:
        for attribute, (slot, offset) in pointers:
            _set(setter, operation, attribute, ctypes.c_uint64(addresses[slot] + offset))
        multiply(addresses, *rest)


class _LtSession:
    def __init__(self, card: Device) -> None:
        self._lt, self._gpu = _binding(), card.gpu
        self._handle = self._lt.create()

    @cached(4 * KIB)
    def _algorithm_for(self, shape: GemmShape) -> _Algorithm:
        return _Algorithm(self._lt, self._handle, self._gpu, shape)

    def prepare(self, shape: GemmShape) -> _LtGemm:
        if shape.has_scales and self._lt.get_version() < _FIRST_WITH_THEM:
            raise RefusedError("it has no scale for each line")
        if shape.has_bias and 1 in (shape.d.rows, shape.d.columns) and self._lt.get_version() < FIRST_WITH_SOUND_BIAS:
            raise RefusedError("it may add a bias to a vector wrongly")
        for chosen_for in (nominal_shape(shape), shape):
            try:
                return _LtGemm(self._algorithm_for(chosen_for), shape)
            except self._lt.cuBLASLtError as error:
                cause = f"it has no kernel for this layout ({error})"
            except RefusedError as refusal:
                cause = str(refusal)
        raise RefusedError(cause)


API = BlasApi(
    name="cublaslt",
    fuses=True,
    reads_fp8=True,
    oldest_version=120000,
    version=lambda: _binding().get_version(),
    start=_LtSession,
)
