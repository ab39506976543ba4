"""Every kernel compiles with NVRTC for every capability that we support. No GPU is needed."""

import collections
import itertools
import re

import numpy as np
import pytest

from precision_select.algorithms.checks.launches import PLANES, apply_probes, compare_probes, seed_probes
from precision_select.algorithms.f16_sums.method import LongF16Sums
from precision_select.algorithms.fp8.method import Fp8
from precision_select.algorithms.passes.balancing import Balance, BalancingPass, survey_levels
from precision_select.algorithms.passes.conversions import (
    PLAIN_COPY,
    Embedding,
    Parts,
    TargetLayout,
    convert_guarded_columns,
    convert_guarded_rows,
    convert_rows,
)
from precision_select.algorithms.passes.finishing import finish
from precision_select.algorithms.plain.method import Gemms
from precision_select.algorithms.plain.repairing import repair_tf32
from precision_select.algorithms.plain.tiny import tiny_products
from precision_select.algorithms.product import Product, Target
from precision_select.algorithms.quantized.launches import Epilogue, RowSelection, fused_product, take_rows
from precision_select.algorithms.quantized.tilings import tiling_for
from precision_select.algorithms.residues.method import Residues
from precision_select.algorithms.split.method import ShortSums
from precision_select.algorithms.split.planner import Redo
from precision_select.device import compiler
from precision_select.device.launches import Launch
from precision_select.device.plans import PlanBuilder
from precision_select.device.views import EXPONENT, Slot, View, dense_view
from precision_select.dtypes import BF16, C64, C128, F8, F16, F32, F64
from precision_select.formats import FORMATS
from precision_select.hardware.catalogue import CATALOGUE
from precision_select.hardware.gpu import most_shared_bytes
from precision_select.precisions import Guard, Precision
from precision_select.solvers.launches import copying, elimination, substitution
from precision_select.specs import Folding

from ..support import plan_of

CAPABILITIES = [61, 70, 75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121]
VARIANTS = (87, 103, 110, 121)  # they take the branches of 86, 100 or 120, so one form of each kernel will do
CUPY_ADDS = ("-ftz=true", "--device-as-default-execution-space")
# For a thread. The repair spills only where it has something to repair, and the fused kernels at their most tokens.
# Splitting down columns spills a little on Blackwell cards, where it still has to fit two blocks.
MOST_SPILLED_BYTES = collections.defaultdict(lambda: 32, repair_tf32=96, fused_f32=112, fused_tiles=96, split_lines=64)
MOST_SHARED_BYTES = 40 * 1024  # every card gives a block 48 KiB unasked, and from 8.6 on two must fit 99


def dense(dtype, *shape):
    return dense_view(Slot.A, dtype, shape)


def residue_steps(dtype):
    plan = plan_of(Residues(Precision.SPLIT_F64, 15), Product(*[dense(dtype, 1024, 1024)] * 3))
    return launches(plan)


def launches(plan):
    return [step for step in plan.steps if isinstance(step, Launch)]


def steps_of_accurate_products():
    square, cut = dense(F32, 1024, 1024), dense(C64, 1023, 1023)
    general, gram = (Product(square, b, square, may_centre=True, is_gram=b != square) for b in (square, square.T))
    certified, target = Residues(Precision.SPLIT_F64, 15, certified=True), Target(CATALOGUE["H100"], 132)
    of_certificate = launches(plan_of(certified, Product(*[dense(C128, 1024, 1024)] * 3)))
    return [
        *launches(plan_of(LongF16Sums(Precision.F16_F16, 4096), general)),
        *launches(plan_of(Gemms(Precision.BF16_F32), gram))[2:],
        *launches(ShortSums(Precision.SPLIT_TF32).kernel_plan(general, target)),
        *launches(ShortSums(Precision.SPLIT_TF32, True, Redo.FP32).kernel_plan(Product(cut, cut, cut), target)),
        *of_certificate[8:11],
        of_certificate[-1],
    ]


def steps_of_fp8_products():
    wide = dense(BF16, 1024, 14336)
    product = Product(wide, dense(F32, 14336, 1024), dense(BF16, 1024, 1024), may_centre=True)
    steps = launches(plan_of(Fp8(Precision.F8_F32), product, scales_lines=True))[4:]
    return [
        *(step for step in steps if "REDOES" not in dict(step.kernel.macros).values()),
        convert_rows(wide, wide._replace(dtype=F8), Guard.LARGEST, dense(EXPONENT, 1024, 1)),
        finish(wide, [wide._replace(dtype=F8)]),
    ]


def fused(name, tokens, dtype, tensor_cores, capability, n=14336, k=4096):
    format = FORMATS.get(name)
    weight = View(Slot.B, F32, (k, n), (1, format.row_bytes(k)), format=format) if format else dense(F32, n, k).T
    x = dense(dtype, tokens, k)
    tiling = tiling_for(x, weight, tensor_cores, divmod(capability, 10))
    epilogue = Epilogue(
        dense(F16, tokens, n), True, dense(EXPONENT, tokens, 1) if dtype == F16 and tensor_cores else None
    )
    return fused_product(x, weight, [dense(F32, tokens, n)] * tiling.slices, epilogue, tiling, tensor_cores)


def sample_kernels(capability):
    """Between them, these take each branch of each file."""
    rows, columns = dense(EXPONENT, 8, 1), dense(EXPONENT, 1, 256)
    f16, f32 = dense(F16, 8, 256), dense(F32, 8, 256)
    reserve, balance, planes = PlanBuilder().reserve, Balance(columns, columns, rows, -6), dense(F32, PLANES, 256)
    first, again = BalancingPass(balance, False, redoes=False), BalancingPass(balance, True, redoes=True)
    stored = dense(np.dtype("B"), 8, 18)
    folded, scattered = (f32._replace(folding=Folding((8, 4, 64), (256, 2048, step))) for step in (4, 8192))
    split, c64 = TargetLayout(Parts(0, 1, 2)), dense(C64, 8, 256)
    left, right = (
        TargetLayout(parts, Embedding(form, 8)) for parts, form in ((None, "LEFT_COLUMNS"), (split.parts, "RIGHT_ROWS"))
    )
    steps = [
        *residue_steps(F64),
        *steps_of_accurate_products(),
        *(x for x in steps_of_fp8_products() if capability >= 89 or "f8" not in dict(x.kernel.macros).values()),
        *(copying(dense(dtype, 99, 99), dense(F32, 99, 99).T, dtype == F32) for dtype in (F32, F64)),
        *(substitution(dense(dtype, 99, 99), dense(dtype, 99, 99).T, True) for dtype in (F32, F64)),
        *elimination(dense(F32, 30, 30), dense(F32, 30, 1)),
        *residue_steps(C128)[:2],
        *residue_steps(C128)[-3:],
        convert_rows(c64, dense(BF16, 8, 256), layout=left),
        convert_rows(c64, f16, Guard.LARGEST, rows, right, first),
        *convert_guarded_rows(dense(C128, 8, 256), f16, Guard.LARGEST, rows, right, reserve, again),
        *convert_guarded_columns(c64, f16, Guard.NORM, columns, left, reserve, first),
        apply_probes(dense(F64, 8, 256), planes, planes),
        apply_probes(dense(C128, 8, 256), *[dense(C64, PLANES, 256)] * 2),
        convert_rows(dense(F32, 2, 8, 255), dense(BF16, 2, 8, 256)),
        convert_rows(dense(F64, 8, 256), f16, Guard.NORM, rows),
        convert_rows(dense(BF16, 8, 256), f16, Guard.LARGEST, rows, split, first),
        convert_rows(dense(C64, 8, 256), dense(C128, 8, 256)),
        convert_rows(f32, f16, Guard.NORM, rows, PLAIN_COPY, first),
        convert_rows(f32, f16, Guard.LARGEST, rows, PLAIN_COPY, first),
        convert_rows(dense(F32, 8, 16384), dense(F16, 8, 16384), Guard.NORM, rows),
        convert_rows(dense(F32, 8, 2**15), dense(F16, 8, 2**15), Guard.NORM, rows, PLAIN_COPY, first),
        convert_rows(f16, f16, Guard.NORM, rows),
        convert_rows(dense(BF16, 8, 4096), dense(F16, 8, 4096), Guard.NORM, rows, PLAIN_COPY, first),
        convert_rows(dense(F32, 2, 8, 255), dense(F16, 2, 8, 256), Guard.NORM, dense(EXPONENT, 2, 8, 1)),
        convert_rows(dense(F32, 8, 16384), dense(F16, 8, 16384), Guard.LARGEST, rows, split, first),
        *convert_guarded_rows(dense(F32, 8, 2**15), dense(F16, 8, 2**15), Guard.NORM, rows, PLAIN_COPY, reserve, first),
        *convert_guarded_rows(f32, f16, Guard.NORM, rows, PLAIN_COPY, reserve, again),
        *convert_guarded_columns(f32, f16, Guard.LARGEST, columns, split, reserve, again),
        survey_levels(f32, dense(F64, 8, 256), rows, rows, balance),
        repair_tf32(*[dense(C64, 8, 8)] * 3, True, dense(C64, 8, 8), None, reserve),
        repair_tf32(*[dense(F32, 8, 8)] * 3, False, None, dense(F32, 8, 8), reserve),
        repair_tf32(dense(F32, 8, 8192), dense(F32, 8192, 8), dense(F32, 8, 8), False, None, None, reserve),
        seed_probes(planes, 0, planes, 16),
        apply_probes(f32, planes, planes),
        apply_probes(dense(F32, 256, 8).T, planes, planes),
        apply_probes(f16, dense(F64, PLANES, 256), None),
        apply_probes(dense(C64, 8, 256), *[dense(C128, PLANES, 256)] * 2, masked=True),
        apply_probes(View(Slot.B, F32, (256, 8), (1, 144), format=FORMATS["q4_k"]), planes, planes),
        compare_probes(*[planes] * 4, *[dense(F64, 1, 13)] * 2),
        take_rows(stored, RowSelection(rows, wraps=True), stored, rows, rows),
        convert_rows(folded, dense(BF16, 8, 256)),
        convert_rows(scattered, f16, Guard.NORM, rows, PLAIN_COPY, first),
        *convert_guarded_rows(folded, f16, Guard.NORM, rows, PLAIN_COPY, reserve, again),
        *convert_guarded_columns(folded, f16, Guard.NORM, columns, PLAIN_COPY, reserve, first),
        survey_levels(f32, scattered, rows, rows, balance),
        apply_probes(scattered, planes, planes),
        tiny_products(*[dense(F32, 2, 8, 8)] * 3),
        fused("expanded", 8, F64, False, capability),
        fused("expanded", 64, F16, True, capability, k=77),
        *convert_guarded_columns(f32, f16, Guard.NORM, columns, PLAIN_COPY, reserve, first),
        finish(dense(BF16, 8, 256), [f16] * 3, carry=f32, row_exponents=rows, column_exponents=columns),
        finish(dense(C128, 8, 255), [dense(C64, 8, 255)], alpha=True, c=dense(F64, 1, 1), bias=dense(F16, 255)),
    ]
    for index, entry in enumerate(FORMATS.values()):
        blocks = View(Slot.B, F32, (8, 256), (entry.row_bytes(256), 1), format=entry)
        if index % 3 == 0:
            steps.append(convert_rows(blocks, f16, Guard.NORM, rows))
        elif index % 3 == 1:
            steps.append(fused(entry.name, min(9 * index, 128), (F16, BF16)[index % 2], True, capability))
        else:
            steps.append(fused(entry.name, 1 + index % 8, BF16, False, capability))
    steps += fused("q4_1", 8, F32, False, capability), fused("q4_k", 128, BF16, True, capability)  # the most crowded
    return [step.kernel for step in steps]


def compiled(source, capability):
    """Whether it compiles, and the compiler's log."""
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    if capability not in nvrtc.nvrtcGetSupportedArchs()[1]:
        pytest.skip("this version of NVRTC does not compile for that capability")
    options = [option.encode() for option in (*compiler.OPTIONS, *CUPY_ADDS, f"-arch=sm_{capability}", "-Xptxas=-v")]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    succeeded = status == 0 and nvrtc.nvrtcGetCUBINSize(program)[1] > 0
    nvrtc.nvrtcDestroyProgram(program)
    return succeeded, log.decode()


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.slow
def test_kernels_compile_within_their_registers_and_shared_memory(capability):
    kernels = sample_kernels(capability)
    assert {kernel.file for kernel in kernels} == {name for name in compiler.kernel_files() if name.endswith(".cu")}
    if capability in VARIANTS:
        kernels = {kernel.entry: kernel for kernel in kernels}.values()
    for kernel in kernels:
        succeeded, log = compiled(compiler.source_of(kernel), capability)
        assert succeeded, f"{kernel}: {log}"
        assert max(map(int, re.findall(r"(\d+) bytes spill stores", log))) <= MOST_SPILLED_BYTES[kernel.entry], (
            f"{kernel}: {log}"
        )
        assert max(map(int, re.findall(r"(\d+) bytes smem", log)), default=0) <= MOST_SHARED_BYTES, f"{kernel}: {log}"


@pytest.mark.parametrize("dtype", [F16, BF16, F32])
@pytest.mark.parametrize("name", ["q4_0", "q4_k", "q6_k", "q8_0"])
def test_decoding_one_token_keeps_everything_in_registers(name, dtype):
    succeeded, log = compiled(compiler.source_of(fused(name, 1, dtype, False, 90).kernel), 90)
    assert succeeded and set(re.findall(r"(\d+) bytes stack frame", log)) == {"0"}, log


@pytest.mark.parametrize(("capability", "kibibytes"), [(61, 48), (75, 64), (86, 99), (89, 99), (90, 227), (120, 99)])
def test_every_fused_kernel_fits_its_cards_shared_memory(capability, kibibytes):
    assert most_shared_bytes(divmod(capability, 10)) == 1024 * kibibytes
    names = ["expanded", *FORMATS]
    inputs = [(1, F32, False), (8, F64, False), *((tokens, F16, True) for tokens in (16, 32, 48, 64, 96, 128))]
    for name, (tokens, dtype, tensor_cores), n in itertools.product(names, inputs, (100, 14336)):
        assert fused(name, tokens, dtype, tensor_cores, capability, n, 4352).shared_bytes <= 1024 * kibibytes


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"settings": ("k", "n")}, "a launch expects PLACES.k == 0"),
        ({"settings": ("n",)}, "a launch expects sizeof(Settings)"),
        ({"settings": ("n", "depth")}, "depth"),
        ({"views": ("B", "A", "OUT")}, "a launch expects B == 0"),
        ({"views": ("A", "B")}, "a launch expects sizeof(Args::start)"),
    ],
)
def test_a_launch_that_disagrees_with_its_kernel_does_not_compile(change, complaint):
    kernel = tiny_products(*[dense(F32, 2, 8, 8)] * 3).kernel
    succeeded, log = compiled(compiler.source_of(kernel._replace(**change)), 90)
    assert not succeeded and complaint in log


def test_a_type_that_the_kernels_were_not_taught_is_an_error():
    with pytest.raises(NotImplementedError, match="do not know the type float8_e5m2"):
        convert_rows(dense(F32, 8, 256), dense(np.dtype("float8_e5m2"), 8, 256))
    source = compiler.source_of(convert_rows(dense(F32, 8, 256), dense(BF16, 8, 256)).kernel)
    succeeded, log = compiled(source.replace("#define TARGET bf16", "#define TARGET short"), 90)
    assert not succeeded and "no conversion between these types" in log
