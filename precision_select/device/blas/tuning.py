"""What cuBLASLt is asked for, by a GEMM's shape and the device's capability."""

from typing import NamedTuple

from ...precisions import FEW_ROWS
from ..plans import GemmShape, Matrix
from ..views import round_up

_SMALL_SIDE = 576
SHARED_ROWS = 32


class GemmTuning(NamedTuple):
    workspace_bytes: int  # at most
    favoured_tile: str | None  # taken if the heuristic offers it


def nominal_shape(shape: GemmShape) -> GemmShape:
    """The shape to choose an algorithm for. A search takes 50 to 350 µs, so neighbouring row counts share one.

    Our rows are cuBLAS's columns. No tile is narrower than the step, and the choice never depends on earlier calls.
    """
    if shape.b.transposed or shape.batch > 1 or shape.d.columns <= FEW_ROWS:
        return shape
    (a, b, d), columns = shape[:3], round_up(shape.d.columns, SHARED_ROWS)
    return GemmShape(a, Matrix(b.rows, columns, *b[2:]), Matrix(d.rows, columns, *d[2:]), *shape[3:])


def tuning_for(shape: GemmShape, capability: tuple[int, int]) -> GemmTuning:
    results = shape.d.rows * shape.d.columns
    # With a workspace cuBLAS may cut K, whose second launch costs a small product more than it gains.
    is_small = shape.k <= _SMALL_SIDE and shape.batch * results <= _SMALL_SIDE**2
    # A large FP32 result of 16-bit inputs. On Hopper, one tile then beats the heuristic's choice by 5 to 11%.
    widens = (shape.input_dtype.itemsize, shape.output_dtype.itemsize) == (2, 4)
    is_held_up_by_stores = widens and results >= 24 * 2**20 and shape.k <= 8192
    return GemmTuning(
        workspace_bytes=0 if is_small else (32 if capability >= (9, 0) else 4) * 2**20,
        favoured_tile="TILE_176x128" if capability == (9, 0) and is_held_up_by_stores else None,
    )
