"""Why the split has FP16 parts and pieces of 4096: the error of each choice at 4096 x 4096 x 4096.

Both kinds of part are made with CuPy here, and their products are added in FP32 by cuBLAS.
"""

from collections.abc import Iterator
from typing import Any

import cupy

import precision_select as ps

from .harness import error, normal, print_table

SIDE = 4096


def split_product(a: Any, b: Any, dtype: str, precision: str, piece: int) -> Any:
    a_high, b_high = a.astype(dtype), b.astype(dtype)
    a_low, b_low = (a - a_high.astype("f")).astype(dtype), (b - b_high.astype("f")).astype(dtype)
    pieces = [(a_high[:, start : start + piece], b_high[:, start : start + piece]) for start in range(0, SIDE, piece)]
    result = cupy.zeros((SIDE, SIDE), "f")
    for left, right in [(a_low, b_high), (a_high, b_low), *pieces]:
        ps.gemm(left, right.T, result, out=result, precision=precision)
    return result


def rows() -> Iterator[list[Any]]:
    # Scaled as the guard would, so that FP16's low parts are not subnormal.
    data = [(1024 * normal(SIDE, SIDE), 1024 * normal(SIDE, SIDE))]
    data.append((abs(data[0][0]), abs(data[0][1])))
    data.append((cupy.full((SIDE, SIDE), 1027.99, "f"),) * 2)
    exact = [a.astype("d") @ b.astype("d").T for a, b in data]
    for dtype, precision in (("float16", "f16_f32"), ("bfloat16", "bf16_f32")):
        for piece in (4096, 1024, 256):
            errors = (error(split_product(*x, dtype, precision, piece), y) for x, y in zip(data, exact, strict=True))
            yield [dtype, piece, *(f"{value:.1e}" for value in errors)]


def main() -> None:
    print_table("The split's parts", ["Parts", "Piece", "Normal", "All positive", "Constant"], rows())


if __name__ == "__main__":
    main()
