"""An interpreter of cuBLAS's column-major arguments, behind both drivers' bindings."""

import ctypes
import enum
import itertools
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from . import memory

TYPES = {
    0: "float32",
    1: "float64",
    2: "float16",
    4: "complex64",
    5: "complex128",
    3: "int8",
    10: "int32",
    14: ml_dtypes.bfloat16,
    28: ml_dtypes.float8_e4m3fn,
}
# By compute type: the input and output types that cuBLAS documents.
ALLOWED = {
    64: {(2, 2)},
    68: {(2, 2), (2, 0), (14, 14), (14, 0), (0, 0), (4, 4), (28, 0), (28, 2), (28, 14)},
    77: {(0, 0), (4, 4)},
    70: {(1, 1), (5, 5)},
    72: {(3, 10)},
}


def matrices(address, cuda_type, rows, columns, ld, stride, batch):
    dtype = np.dtype(TYPES[cuda_type])
    assert 0 < rows <= ld < 2**31 and 0 < columns < 2**31 and address % dtype.itemsize == 0 and stride >= 0
    return memory.view(address, dtype, (batch, rows, columns), [dtype.itemsize * step for step in (stride, 1, ld)])


def scalar(address, compute_type, is_complex):
    dtype = np.dtype({64: "float16", 70: "float64", 72: "int32"}.get(compute_type, "float32"))
    parts = np.frombuffer(ctypes.string_at(address, dtype.itemsize * (1 + is_complex)), dtype).tolist()
    return complex(*parts) if is_complex else parts[0]


def overflow_as_tf32(values):
    parts = values.copy().view(np.float32)
    parts[np.abs(parts) >= np.uint32(0x7F7FF000).view(np.float32)] *= np.inf
    return parts.view(values.dtype)


def multiply(compute_type, types, alpha_at, a, b, beta_at, c, d, bias=None):
    assert types in ALLOWED[compute_type]
    assert not np.shares_memory(d, a) and not np.shares_memory(d, b)
    is_complex = d.dtype.kind == "c"
    alpha, beta = (scalar(address, compute_type, is_complex) for address in (alpha_at, beta_at))
    wide = np.complex128 if is_complex else np.float64
    with np.errstate(all="ignore"):
        if compute_type == 77:
            a, b = map(overflow_as_tf32, (a, b))
        result = alpha * (a.astype(wide) @ b.astype(wide)) if alpha else np.zeros(d.shape, wide)
        if compute_type == 64:  # an FP16 accumulator overflows on the way, not only at the end
            result[np.isfinite(result) & (np.abs(a.astype(wide)) @ np.abs(b.astype(wide)) > 65504)] = np.inf
        if compute_type == 72:  # K along both operands' lines, all in whole words, and no overflow
            assert a.strides[2] == b.strides[1] == 1 and np.abs(result).max() < 2**31
            assert not any(x % 4 for x in (*a.shape[1:], b.shape[2], a.strides[1], b.strides[2]))
        if beta:
            result += beta * c.astype(wide)
        d[...] = result if bias is None else result + bias
    memory.check_margins()


def gemm_strided_batched(handle, trans_a, trans_b, m, n, k, alpha, a, a_type, lda, a_stride, *rest):
    b, b_type, ldb, b_stride, beta, d, d_type, ldd, d_stride, batch, compute_type, _ = rest
    assert a_type == b_type != 28
    left = matrices(a, a_type, *((k, m) if trans_a else (m, k)), lda, a_stride, batch)
    right = matrices(b, b_type, *((n, k) if trans_b else (k, n)), ldb, b_stride, batch)
    result = matrices(d, d_type, m, n, ldd, d_stride, batch)
    left, right = left.mT if trans_a else left, right.mT if trans_b else right
    multiply(compute_type, (a_type, d_type), alpha, left, right, beta, result, result)


def gemm(*arguments):
    gemm_strided_batched(*arguments[:10], 0, *arguments[10:13], 0, *arguments[13:17], 0, 1, *arguments[17:])


classic = SimpleNamespace(
    create=lambda: 1,
    destroy=lambda handle: None,
    setMathMode=lambda handle, mode: None,
    getVersion=lambda handle: 130100,
    gemmEx=gemm,
    gemmStridedBatchedEx=gemm_strided_batched,
)


class Names:
    def __getattr__(self, name):
        return name


class Lt:
    """Descriptors are dictionaries of attributes."""

    MatmulDescAttribute = MatrixLayoutAttribute = MatmulPreferenceAttribute = MatmulAlgoConfigAttribute = Names()
    MatmulStages = enum.IntEnum("MatmulStages", {"STAGES_64xAUTO": 35, "STAGES_128xAUTO": 36})
    matmul_heuristic_result_dtype = np.dtype([("alignments", "u8", 4), ("workspace_size", "u8"), ("settings", "i4", 4)])
    cuBLASLtError = type("cuBLASLtError", (Exception,), {})

    def __init__(self):
        self.descriptors, self.numbers = {}, itertools.count(1)
        self.refuses = lambda operation: False
        self.searches = 0
        # The ID, SPLITK_NUM and STAGES_ID of what the heuristic offers, and of what was run last.
        self.algorithms, self.last_algorithm = [(0, 1, 0)], None

    def new(self, **attributes):
        self.descriptors[number := next(self.numbers)] = attributes
        return number

    def destroy(self, descriptor):
        del self.descriptors[descriptor]

    def set_attribute(self, descriptor, name, address, size):
        self.descriptors[descriptor][name] = int.from_bytes(ctypes.string_at(address, size), "little")

    matmul_preference_create = new
    matmul_desc_destroy = matrix_layout_destroy = matmul_preference_destroy = destroy
    matmul_desc_set_attribute = matrix_layout_set_attribute = matmul_preference_set_attribute = set_attribute

    def create(self):
        return 1

    def get_version(self):
        return classic.getVersion(0)

    def matmul_desc_create(self, compute_type, scale_type):
        assert scale_type in {64: (2,), 70: (1, 5), 72: (10,)}.get(compute_type, (0, 4))
        return self.new(compute_type=compute_type)

    def matrix_layout_create(self, cuda_type, rows, columns, ld):
        return self.new(shape=(cuda_type, rows, columns, ld), STRIDED_BATCH_OFFSET=0, BATCH_COUNT=1)

    def matmul_algo_get_heuristic(self, handle, operation, a, b, c, d, preference, count, result, found):
        self.searches += 1
        if "EPILOGUE" in self.descriptors[operation]:  # the bias's alignment is read from its address, now
            assert self.descriptors[operation]["BIAS_POINTER"] % 32 == 16
        promised = [self.descriptors[preference][f"MIN_ALIGNMENT_{name}_BYTES"] for name in "ABCD"]
        offered = [x for x in self.algorithms if x[1] == 1 or self.descriptors[preference]["REDUCTION_SCHEME_MASK"]]
        offered = [] if self.refuses({**self.descriptors[operation], **self.descriptors[d]}) else offered[:count]
        choices = np.array([(promised, 0, (*x, 0)) for x in offered], self.matmul_heuristic_result_dtype)
        ctypes.memmove(result, choices.ctypes.data, choices.nbytes)
        ctypes.c_int32.from_address(found).value = len(offered)

    def settings_of(self, algo):
        return tuple((ctypes.c_int32 * 3).from_address(algo + self.matmul_heuristic_result_dtype.fields["settings"][1]))

    def matmul_algo_config_get_attribute(self, algo, name, address, size, written):
        ctypes.c_int32.from_address(address).value = self.settings_of(algo)[
            ("ID", "SPLITK_NUM", "STAGES_ID").index(name)
        ]

    def matmul_algo_check(self, handle, operation, a, b, c, d, algo, result):
        ctypes.memmove(result, algo, self.matmul_heuristic_result_dtype.itemsize)

    def matmul(self, handle, operation, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, algo, *_):
        operation, found, self.last_algorithm = self.descriptors[operation], [], self.settings_of(algo)
        pairs = ((a, a_layout), (b, b_layout), (c, c_layout), (d, d_layout))
        for (address, number), promised in zip(pairs, (ctypes.c_uint64 * 4).from_address(algo), strict=True):
            assert address % promised == 0
            layout = self.descriptors[number]
            found.append(matrices(address, *layout["shape"], layout["STRIDED_BATCH_OFFSET"], layout["BATCH_COUNT"]))
        left, right = (x.mT if operation[name] else x for x, name in zip(found, ("TRANSA", "TRANSB"), strict=False))
        types, rows = (self.descriptors[a_layout]["shape"][0], self.descriptors[d_layout]["shape"][0]), left.shape[1]
        assert operation.get("BIAS_POINTER", 0) % 16 == 0
        bias = matrices(operation["BIAS_POINTER"], types[1], rows, 1, rows, 0, 1) if "EPILOGUE" in operation else None
        if types[0] == 28:  # K along both operands' lines, all in whole 16 bytes, and no bias in FP32
            assert operation["TRANSA"] and not operation["TRANSB"] and (bias is None or types[1])
            sizes = [size for x in found for size in (x.shape[1] * x.itemsize, x.strides[0], x.strides[2])]
            assert not any(size % 16 for size in (*sizes, a, b, c, d))
        if "A_SCALE_MODE" in operation:
            assert (types[0], len(left), operation["A_SCALE_MODE"], operation["B_SCALE_MODE"]) == (28, 1, 3, 3)
            of_a, of_b = (
                matrices(operation[f"{name}_SCALE_POINTER"], 0, size, 1, size, 0, 1).astype(float)
                for name, size in (("A", rows), ("B", right.shape[2]))
            )
            left, right = left.astype(float) * of_a, right.astype(float) * of_b.mT
        multiply(operation["compute_type"], types, alpha, left, right, beta, *found[2:], bias)


lt = Lt()
