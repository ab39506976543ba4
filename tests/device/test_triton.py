"""Triton as our second compiler. No GPU is needed. `.ci/check-versions` runs this with the oldest and the newest."""

import re
import subprocess
from pathlib import Path

import pytest

import precision_select as ps
from precision_select.algorithms.attention.planner import Behaviour, attention_plan
from precision_select.algorithms.f16_sums.launches import TILINGS
from precision_select.algorithms.f16_sums.method import ShortF16Sums
from precision_select.algorithms.product import Product, Target
from precision_select.algorithms.split.method import ShortSums
from precision_select.algorithms.split.planner import Redo
from precision_select.device import triton_compiler
from precision_select.device.triton_launches import TritonKernel
from precision_select.device.views import Slot, dense_view
from precision_select.dtypes import BF16, F16, F32, I8, I32
from precision_select.errors import UnavailableError
from precision_select.hardware.gpu import most_shared_bytes
from precision_select.precisions import Precision

from ..support import run_python

triton = pytest.importorskip("triton")
GEFORCES = [(8, 6), (8, 9), (12, 0)]


def kernels_of(capability, sums_cross_in_fp16=False, redo=Redo.THIRDS):
    """The certificate, the product, and that of doubted tiles."""
    square = dense_view(Slot.A, F32, (4096, 4096))
    product = Product(square, square, square, square, square.cut(0, 0, 1).broadcast(square.shape), has_alpha=True)
    target = Target(ps.classify("NVIDIA Card", 14, capability), 128)
    plan = ShortSums(Precision.SPLIT_TF32, sums_cross_in_fp16, redo).kernel_plan(product, target)
    return [kernel for kernel in plan.kernels if isinstance(kernel, TritonKernel)]


def loops_of(cubin, folder):
    """The instructions of each innermost loop that multiplies."""
    (path := folder / "kernel.cubin").write_bytes(cubin)
    nvdisasm = next(Path(triton.__file__).parent.glob("backends/nvidia/bin/nvdisasm*"))
    text = subprocess.check_output([nvdisasm, "-c", path], text=True)
    loops = re.finditer(r"^(\.L_x_\d+):(?=(.*?)BRA[^`;]*`\(\1\))", text, re.MULTILINE | re.DOTALL)
    bodies = [loop[2] for loop in loops if re.search("MMA|FFMA", loop[2])]
    return [body for body in bodies if not any(other in body for other in bodies if len(other) < len(body))]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "sums_cross_in_fp16", "redo"),
    [
        *((capability, True, Redo.FP32) for capability in GEFORCES),
        *((capability, False, Redo.THIRDS) for capability in (*GEFORCES, (8, 0), (9, 0), (10, 0), (12, 1))),
    ],
)
def test_kernels_fit_shared_memory_and_spill_nothing_in_their_loops(capability, sums_cross_in_fp16, redo, tmp_path):
    if lack := triton_compiler.triton_lack(capability):
        pytest.skip(lack)
    for place, kernel in enumerate(kernels_of(capability, sums_cross_in_fp16, redo)):
        cubin = triton_compiler.cubin_of(kernel, capability)
        assert cubin.shared_bytes <= most_shared_bytes(capability)
        if place == 1 and capability in (*GEFORCES, (8, 0), (9, 0)):
            loops = loops_of(cubin.code, tmp_path)
            assert loops and all(re.search(r"LDGSTS.*\.128", loop) for loop in loops)  # wide, asynchronous copies
            # On Hopper the loop takes nearly all registers, and Triton 3.4 spills a few.
            assert capability == (9, 0) or not any(re.search(r"\b(LDL|STL)\b", loop) for loop in loops)
            assert any("HMMA.16816.F16" in loop for loop in loops) == sums_cross_in_fp16


@pytest.mark.slow
@pytest.mark.parametrize("capability", GEFORCES)
@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
@pytest.mark.parametrize("tiling", range(len(TILINGS)))
def test_fp16_sums_fit_shared_memory_and_spill_nothing_in_their_loop(capability, dtype, tiling, tmp_path):
    if lack := triton_compiler.triton_lack(capability):
        pytest.skip(lack)
    x, w, out = (dense_view(slot, dtype, (4096, 4096)) for slot in (Slot.A, Slot.B, Slot.OUT))
    layer = Product(x, w.T, out, bias=dense_view(Slot.BIAS, dtype, (1, 4096)).broadcast(out.shape))
    plan = ShortF16Sums(Precision.F16_F16, tiling).kernel_plan(layer, Target(ps.classify("Card", 5, capability), 128))
    cubin = triton_compiler.cubin_of(plan.kernels[-1], capability)
    (loop,) = (loop for loop in loops_of(cubin.code, tmp_path) if "HMMA.16816.F16" in loop)
    assert cubin.shared_bytes <= most_shared_bytes(capability)
    assert re.search(r"LDGSTS.*\.128", loop) and not re.search(r"\b(LDL|STL)\b", loop)


def test_tiles_that_are_also_measured_keep_their_swizzle():
    square = dense_view(Slot.A, BF16, (4096, 4096))
    layer = Product(square, square.T, square._replace(slot=Slot.OUT))
    (kernel,) = ShortF16Sums(Precision.F16_F16).kernel_plan(layer, Target(ps.classify("Card", 5, (8, 9)), 128)).kernels
    ours, plain = (triton_compiler.compile_with_triton(kernel._replace(swizzles=x), (8, 9)).asm for x in (True, False))
    # Triton 3.2 does not keep the code that it was given, so the change is made again here.
    changed = plain["ttgir"].replace(triton_compiler._UNSWIZZLED, triton_compiler._SWIZZLED)
    assert set(re.findall(r"shared<\{vec = (\d+)", changed)) == {"8"}
    assert changed == plain["ttgir"] or ours["ptx"].count("xor.b32") > plain["ptx"].count("xor.b32")


@pytest.mark.slow
@pytest.mark.parametrize("capability", [*GEFORCES, (8, 0), (9, 0)])
@pytest.mark.parametrize(("width", "mask_type"), [(64, F32), (128, I8), (128, F32)], ids=str)
def test_attention_fits_shared_memory(capability, width, mask_type):
    if lack := triton_compiler.triton_lack(capability):
        pytest.skip(lack)
    shapes = dict.fromkeys(["query", "key", "value", "out"], (1, 2, 512, width)) | {"statistics": (1, 2, 3, 512)}
    forward = {name: dense_view(name, F32, shape) for name, shape in shapes.items()}
    forward |= {
        "doubts": dense_view("doubts", I32, (1, 2, 1, 1)),
        "mask": dense_view("mask", mask_type, (1, 2, 512, 512)),
    }
    backward = forward | dict.fromkeys(["gradient", "of_query", "of_key", "of_value"], forward["out"])
    kernels = {
        x for arrays in (forward, backward) for x in attention_plan(arrays, Behaviour(False, False), capability).kernels
    }
    assert max(triton_compiler.cubin_of(x, capability).shared_bytes for x in kernels) <= most_shared_bytes(capability)


def test_a_cubin_is_compiled_once_and_a_damaged_one_again(monkeypatch, tmp_path):
    kernel, compiled, compile = kernels_of((8, 9))[0], [], triton_compiler.compile_with_triton
    monkeypatch.setattr(triton_compiler, "compile_with_triton", lambda *x: compiled.append(x) or compile(*x))
    first = triton_compiler.cubin_of(kernel, (8, 9))
    assert triton_compiler.cubin_of(kernel, (8, 9)) == first and first.code.startswith(b"\x7fELF")
    assert len(compiled) == 1
    (path,) = (tmp_path / "cache" / "kernels").iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert triton_compiler.cubin_of(kernel, (8, 9)) == first and len(compiled) == 2


def test_it_compiles_without_pytorch_or_a_c_compiler_and_then_loads_without_triton():
    program = f"""
import sys
sys.modules["torch"] = None
from precision_select.device.triton_compiler import TritonKernel, cubin_of
print(len(cubin_of({kernels_of((8, 9), True)[1]!r}, (8, 9)).code) > 0, "triton" in sys.modules)
"""
    assert [run_python(program, PATH="", CC="false").split() for _ in range(2)] == [["True", "True"], ["True", "False"]]


def test_a_launch_that_disagrees_with_its_kernel_does_not_compile():
    kernel = kernels_of((8, 9))[0]
    with pytest.raises(UnavailableError, match="cannot compile with Triton"):
        triton_compiler.cubin_of(kernel._replace(parameters=kernel.parameters[::-1]), (8, 9))
