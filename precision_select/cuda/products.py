"""Launches that compute a whole product."""

import math

from ..dtypes import F32
from .launches import THREADS, Extent, Launch, launch, merged, source_name, type_name
from .views import View, ceil_div, round_up

# The oldest that has the BF16 instruction of fused_bf16.cu.
FUSED_TENSOR_CAPABILITY = (8, 0)


def fused_product(x: View, weight: View, out: View, bias: View | None, tensor_cores: bool = False) -> Launch:
    """out = x @ weight + bias for single matrices. `x` must allow vectors, and be BF16 for the tensor cores."""
    rows, warps = (32, 8) if tensor_cores else (4, 4)
    if not tensor_cores and out.rows > 1 and weight.format and weight.format.block_values <= 64:
        rows = 8  # these formats leave registers free, and are otherwise held up by reading x
    return launch(
        "fused_bf16" if tensor_cores else "fused_f32",
        grid=Extent(ceil_div(out.columns, rows)),
        block=Extent(32 * warps),
        shape=out.shape,
        views={"X": x, "WEIGHT": weight, "OUT": out, "BIAS": bias},
        settings={"k": x.columns},
        macros={
            "SOURCE": source_name(weight.T),
            "X_TYPE": type_name(x.dtype),
            "OUT_TYPE": type_name(out.dtype),
            "HAS_BIAS": int(bias is not None),
            "BIAS_TYPE": type_name(bias.dtype if bias else F32),
            "TOKENS": round_up(out.rows, 8 if tensor_cores else 1),
            "ROWS": rows,
            "WARPS": warps,
        },
    )


def tiny_products(a: View, b: View, out: View) -> Launch:
    views, batch = merged(A=a, B=b, OUT=out)
    shape = (*batch, out.rows * out.columns, 1)
    return launch(
        "tiny_products",
        grid=Extent(ceil_div(math.prod(shape), THREADS)),
        block=Extent(THREADS),
        shape=shape,
        views=views,
        settings={"n": out.columns, "k": a.columns},
        macros={},
    )
