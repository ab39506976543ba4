"""Centring on the host, by the rules of passes/kernels/centring.cuh and the kernels that use it."""

from typing import NamedTuple

import numpy as np

from ...dtypes import F32, F64, real_of
from ...precisions import Traits
from ...rounding import Array
from ..passes.centring import SAMPLED

_ALIKE, _LEAST_COSINE_SQUARED = 0.55, 1 - 0.6**2
_MOST_RATIO_BITS = 8
_HUGE, _MOST_SIZES, _WIDEST_RANGE = 2.0**90, 2.0**16, 2.0**100


class Centred(NamedTuple):
    a: Array
    b: Array
    terms: Array  # to be added to the rests' product


def centred(a: Array, b: Array, traits: Traits) -> Centred | None:
    """Both have K along their rows. None where no line would change."""
    with np.errstate(all="ignore"):
        (u, size_of_a), (v, size_of_b) = _direction(a), _direction(b)
        if not (size_of_a.any() or size_of_b.any()):
            return None
        u, v = _clear_of_huge_values(u, b, size_of_a), _clear_of_huge_values(v, a, size_of_b)
        r, s = _factors(a, u, size_of_a, traits), _factors(b, v, size_of_b, traits)
        if not (r.any() or s.any()):
            return None
        of_a, of_b = (np.nan_to_num(x, posinf=0, neginf=0) for x in (a @ v.mT - r * (u @ v.mT), b @ u.mT))
        rests = (a - r * u).astype(real_of(a.dtype)), (b - s * v).astype(real_of(b.dtype))
        return Centred(*rests, r * of_b.mT + of_a * s.mT)


def _sampled_lines(count: int) -> Array:
    runs = SAMPLED // 4
    bits = np.arange(1, runs + 1, dtype=np.uint32)
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    starts = np.arange(runs + 1) * -(-count // 4) // runs
    lengths = np.diff(starts)
    lines = 4 * (starts[:-1] + (bits ^ bits >> 16) % np.maximum(lengths, 1))[lengths > 0, None] + np.arange(4)
    return lines[lines < count]


def _direction(lines: Array) -> tuple[Array, Array]:
    """A row for each matrix, and a typical factor, which is 0 where no two sampled lines are alike."""
    sample = lines[..., _sampled_lines(lines.shape[-2]), :].astype(F64)
    norms = np.linalg.norm(sample, axis=-1, keepdims=True)
    units = np.where((norms > 1 / _WIDEST_RANGE) & (norms < _WIDEST_RANGE), sample / norms, 0)
    cosines = units @ units.mT
    alike = np.where(abs(cosines) > _ALIKE, cosines, 0)
    scores = (abs(alike) * (1 - np.eye(sample.shape[-2]))).sum(-1, keepdims=True)
    leader, is_found = scores.argmax(-2, keepdims=True), scores.any(-2, keepdims=True)
    signs = np.sign(np.take_along_axis(alike, leader, -2))
    direction = np.where(is_found, signs @ units / abs(signs).sum(-1, keepdims=True), 0)
    return direction.astype(F32).astype(F64), np.where(is_found, np.take_along_axis(norms, leader, -2), 0)


def _clear_of_huge_values(direction: Array, others: Array, size: Array) -> Array:
    largest = np.fmax.reduce(abs(others), -2, keepdims=True).astype(F64)
    return np.where(largest > _HUGE / np.maximum(size, 1), 0, direction)


def _factors(lines: Array, u: Array, size: Array, traits: Traits) -> Array:
    narrow, lines = lines.astype(F32), lines.astype(F64)
    along = lines @ u.mT
    factors = along / (u @ u.mT)
    shrinks = along * factors > _LEAST_COSINE_SQUARED * np.square(lines).sum(-1, keepdims=True)
    is_lossy = (narrow.view(np.uint32) & np.uint32(2 ** (24 - traits.input_bits) - 1)).any(-1, keepdims=True)
    centres = shrinks & is_lossy & (abs(factors) < _MOST_SIZES * size)
    ratios = np.where(u, np.fmin(np.log2(abs(u * size / lines)), _MOST_RATIO_BITS), 0).sum(-1, keepdims=True)
    centres &= ratios / np.count_nonzero(u, -1, keepdims=True) + np.log2(abs(factors) / size) <= 1
    return np.where(centres, factors, 0)
