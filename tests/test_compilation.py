"""Every kernel compiles with NVRTC for every capability that we support. No GPU is needed."""

import pytest

from precision_select.dtypes import BF16, C64, C128, F16, F32, F64
from precision_select.execution import compiler, launches
from precision_select.execution.steps import Plan
from precision_select.execution.views import Slot, View, dense_view
from precision_select.formats import FORMATS
from precision_select.precisions import Guard

CAPABILITIES = [61, 70, 75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121]


def dense(dtype, *shape):
    return dense_view(Slot.A, dtype, shape)


def sample_kernels():
    """Between them, these take each branch of each file."""
    rows, columns = dense(launches.EXPONENT, 8, 1), dense(launches.EXPONENT, 1, 256)
    f16, f32 = dense(F16, 8, 256), dense(F32, 8, 256)
    steps = [
        launches.convert_rows(dense(F32, 2, 8, 255), dense(BF16, 2, 8, 256)),
        launches.convert_rows(dense(F64, 8, 256), f16, Guard.NORM, rows),
        launches.convert_rows(dense(BF16, 8, 256), f16, Guard.LARGEST, rows, (0, 1, 2)),
        launches.convert_rows(dense(C64, 8, 256), dense(C128, 8, 256)),
        launches.repair_tf32(*[dense(C64, 8, 8)] * 3, True, dense(C64, 8, 8), None),
        launches.tiny_products(*[dense(F32, 2, 8, 8)] * 3),
        *launches.convert_columns(Plan(), f32, f16, Guard.NORM, columns, ()),
        launches.finish(dense(BF16, 8, 256), [f16] * 3, carry=f32, row_exponents=rows, column_exponents=columns),
        launches.finish(
            dense(C128, 8, 255), [dense(C64, 8, 255)], alpha=True, c=dense(F64, 1, 1), bias=dense(F16, 255)
        ),
    ]
    for index, entry in enumerate(entry for entry in FORMATS.values() if entry.has_decoder):
        blocks = View(Slot.B, F32, (8, 256), (entry.row_bytes(256), 1), format=entry)
        x, out = dense(BF16, 1 + index % 8, 256), dense(F32, 1 + index % 8, 8)
        fused = launches.fused_product(x, blocks.T, out, f16, tensor_cores=index % 3 == 1)
        steps.append(fused if index % 3 else launches.convert_rows(blocks, f16, Guard.NORM, rows))
    return [step.kernel for step in steps]


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_kernels_compile(capability):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    if capability not in nvrtc.nvrtcGetSupportedArchs()[1]:
        pytest.skip("this version of NVRTC does not compile for that capability")
    options = [option.encode() for option in (*compiler.OPTIONS, "-ftz=true", f"-arch=sm_{capability}")]
    kernels = sample_kernels()
    files = {path.name for path in (compiler.resources.files(compiler.__package__) / "kernels").iterdir()}
    assert {kernel.file for kernel in kernels} == {name for name in files if name.endswith(".cu")}
    for kernel in kernels:
        _, program = nvrtc.nvrtcCreateProgram(compiler.source_of(kernel).encode(), kernel.file.encode(), 0, [], [])
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        assert status == 0 and nvrtc.nvrtcGetCUBINSize(program)[1] > 0, f"{kernel}: {log.decode()}"
        nvrtc.nvrtcDestroyProgram(program)
