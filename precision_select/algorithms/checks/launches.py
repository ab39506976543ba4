"""Launches that measure a result's error with random vectors. See kernels/probes.cuh."""

import math

from ...device.launches import THREADS, Extent, Launch, launch, merged, source_name, team_size, type_name
from ...device.views import VECTOR_BYTES, View, ceil_div, round_up
from ...dtypes import C64, F32, F64, DType, is_complex, is_double, working_dtype
from ...precisions import PROBES

PLANES = PROBES + 1

# Enough blocks to fill any card at once, of which each still reads a few tiles.
_WANTED_BLOCKS = 256
_LEAST_TILES = 4


def seed_probes(vectors: View, round: int, cleared: View, cleared_bytes: int) -> Launch:
    """`vectors` is dense. `cleared_bytes` from the start of `cleared` are zeroed."""
    count, words = math.prod(vectors.shape), ceil_div(cleared_bytes, VECTOR_BYTES)
    return launch(
        "seed_probes",
        grid=Extent(min(ceil_div(count + words, 2 * THREADS), 8 * _WANTED_BLOCKS)),
        shape=vectors.shape[-2:],
        views={"VECTORS": vectors.first_matrix(), "CLEARED": cleared.first_matrix()},
        settings={
            "round": round,
            "count": count,
            "words": words,
        },
        macros={"VALUE": type_name(vectors.dtype)},
    )


def apply_probes(x: View, vectors: View, sums: View | None, masked: bool = False) -> Launch:
    """sums += the planes of x @ vectors. With no `sums`, zero the vectors at x's columns that are not finite."""
    views, batch = merged(X=x, VECTORS=vectors, SUMS=sums)
    held_rows, octets = VECTOR_BYTES // vectors.dtype.itemsize, ceil_div(x.columns, 8)
    across = team_size(min(ceil_div(x.rows, held_rows), 32), THREADS)
    depth = team_size(octets, min(THREADS // across, 32 * held_rows))
    blocks = ceil_div(x.rows, THREADS // depth * held_rows)
    slices = min(max(_WANTED_BLOCKS // (math.prod(batch) * blocks), 1), ceil_div(octets, _LEAST_TILES * depth))
    slice_columns = round_up(ceil_div(x.columns, slices), 8 * depth)
    slices = ceil_div(x.columns, slice_columns)
    return launch(
        "apply_probes",
        grid=Extent(math.prod(batch) * blocks * slices),
        shape=(*batch, blocks, x.columns),
        views=views,
        settings={
            "rows": x.rows,
            "depth_bits": depth.bit_length() - 1,
            "slices": slices,
            "slice_columns": slice_columns,
        },
        macros={
            "SOURCE": source_name(x if x.runs_along_rows else x.T),
            "ELEMENT": type_name(working_dtype(x.dtype) if is_double(vectors.dtype) else _narrowed(x.dtype)),
            "VALUE": type_name(vectors.dtype),
            "ALONG_ROWS": int(x.runs_along_rows),
            "MASKED": int(masked),
            "MARKS": int(sums is None),
        },
    )


def _narrowed(dtype: DType) -> DType:
    return C64 if is_complex(dtype) else F32


def compare_probes(
    of_result: View, of_product: View, of_c: View | None, of_bias: View | None, running: View, totals: View
) -> Launch:
    """The planes all have the shape of the result's."""
    views, batch = merged(
        OF_RESULT=of_result.T,
        OF_PRODUCT=of_product.T,
        OF_C=of_c and of_c.T,
        OF_BIAS=of_bias and of_bias.T,
        RUNNING=running.broadcast((*of_result.shape[:-2], *running.shape)),
        TOTALS=totals.broadcast((*of_result.shape[:-2], *totals.shape)),
    )
    rows = math.prod(batch) * of_result.columns
    return launch(
        "compare_probes",
        grid=Extent(ceil_div(rows, THREADS)),
        shape=(*batch, of_result.columns, PLANES),
        views=views,
        settings={"rows": rows},
        macros={
            "VALUE": type_name(of_result.dtype),
            "WIDE": type_name(working_dtype(of_result.dtype, F64)),
            "HAS_C": int(of_c is not None),
            "HAS_BIAS": int(of_bias is not None),
        },
    )
