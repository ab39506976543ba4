"""The values that one call took in one run, and their distance from those that it took in another."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .records import SUFFIX, Aside, Changed, Fingerprint, Note, Process, Sample, Take, Taker, records_in, sampled_places

# By the process and thread that took them, a call's takes in order.
Pool: TypeAlias = dict[tuple[str, int, str], list[Take]]
Pairs: TypeAlias = list[tuple[Sample, Sample]]

_MATCHED_VALUES = 16


@dataclass
class Watched:
    """All that the processes of one run wrote down."""

    pools: dict[Taker, Pool] = field(default_factory=lambda: defaultdict(lambda: defaultdict(list)))
    fingerprints: dict[bool, list[list[Sample]]] = field(default_factory=dict)  # by whether the process is the main one
    changed_at: float = math.inf
    asides: list[Aside] = field(default_factory=list)
    notes: dict[str, None] = field(default_factory=dict)


def read_run(folder: Path) -> Watched:
    files = [records for path in folder.glob(f"*{SUFFIX}") if (records := list(records_in(path)))]
    watched, roles = Watched(), Counter[str]()
    for process, *records in sorted(files, key=lambda records: getattr(records[0], "started", 0)):
        assert isinstance(process, Process)
        roles[process.role] += any(isinstance(record, Take) for record in records)
        for record in records:
            if isinstance(record, Take):
                watched.pools[record.taker][process.role, roles[process.role], record.thread].append(record)
            elif isinstance(record, Fingerprint):
                watched.fingerprints.setdefault(process.is_main, []).append(record.samples)
            elif isinstance(record, Changed):
                watched.changed_at = min(watched.changed_at, record.time)
            elif isinstance(record, Aside):
                watched.asides.append(record)
            elif isinstance(record, Note):
                watched.notes[record.text] = None
    return watched


class Move(NamedTuple):
    """How far some values are from plain's."""

    relative: float  # in norm. It is infinite if they differ in being finite, cannot be paired, or plain's are zeros.
    value: Any  # the element that moved most, or the shape if they cannot be paired
    plain: Any
    absolute: float = math.inf
    has_finite: bool = True


def takes_of(pool: Pool) -> list[Take]:
    return [take for takes in pool.values() for take in takes]


def split_by_argument(taker: Taker, pools: Sequence[Pool | None]) -> Iterator[list[Pool | None]]:
    """A call such as `print(energy, error)` that ran once took different things, so each is compared by itself."""
    counts = {len(takes_of(pool)) for pool in pools if pool}
    if len(counts) > 1 or max(counts) > taker.arguments:
        yield list(pools)
        return
    for place in range(max(counts)):
        yield [pool and {("", 0, ""): [takes_of(pool)[place]._replace(number=1)]} for pool in pools]


def move_of(pool: Pool, plain: Pool) -> Move:
    if len(pool) == len(plain) == 1:
        return distance(_in_order(*pool.values(), *plain.values()))
    # Workers may share out their tasks in another way each time.
    pairings = [_nearest(takes_of(pool), takes_of(plain))]
    if pool.keys() == plain.keys():
        pairings.append([pair for source in plain for pair in _in_order(pool[source], plain[source])])
    return min(map(distance, pairings), key=lambda move: move.relative)


def _in_order(takes: list[Take], plain: list[Take]) -> Pairs:
    """The common ones, and the last with the last. So a solver may take one more cycle."""
    earlier = {take.number: take.sample for take in plain[:-1]}
    common = [(take.sample, earlier[take.number]) for take in takes[:-1] if take.number in earlier]
    return [*common, (takes[-1].sample, plain[-1].sample)]


def _nearest(takes: list[Take], plain: list[Take]) -> Pairs:
    pairs: Pairs = []
    for shape in {take.sample.shape for take in plain}:
        ours, theirs = ([take.sample for take in found if take.sample.shape == shape] for found in (takes, plain))
        if math.prod(shape) == 1 and len(ours) == len(theirs):
            pairs += zip(*(sorted(x, key=lambda one: _starts([one])[0, 0].real) for x in (ours, theirs)), strict=True)
        elif ours:
            starts, is_used = _starts(theirs), np.zeros(len(theirs), bool)
            for sample, start in zip(ours[: len(theirs)], _starts(ours), strict=False):
                place = int(np.where(is_used, np.inf, np.nan_to_num(abs(starts - start).max(1))).argmin())
                is_used[place] = True
                pairs.append((sample, theirs[place]))
    return pairs or [(takes[-1].sample, plain[-1].sample)]


def _starts(samples: list[Sample]) -> Any:
    return np.nan_to_num(np.array([_wide(sample.values[:_MATCHED_VALUES]) for sample in samples])) / 4


def distance(pairs: Pairs) -> Move:
    """Each sampled element counts for as many as it stands for."""
    parts = []
    for sample, plain in pairs:
        ours, theirs = _common(sample, plain)
        if not ours.size:
            return Move(math.inf, f"shape {sample.shape}", f"shape {plain.shape}")
        parts.append((_wide(ours), _wide(theirs), np.full(ours.size, math.sqrt(math.prod(plain.shape) / ours.size))))
    ours, theirs, weights = map(np.concatenate, zip(*parts, strict=True))
    is_finite = np.isfinite(ours) & np.isfinite(theirs)
    if (differ := ~is_finite & (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))).any():
        return Move(math.inf, ours[differ][0].item(), theirs[differ][0].item())
    if not is_finite.any():
        return Move(0, ours[-1].item(), theirs[-1].item(), 0, has_finite=False)
    ours, theirs, weights = ours[is_finite], theirs[is_finite], weights[is_finite]
    unit = max(abs(ours).max(), abs(theirs).max()) or 1  # so that no difference overflows
    moves = abs(ours / unit - theirs / unit)
    moved, size = (_norm(weights * x) for x in (moves, abs(theirs) / unit))
    worst = len(moves) - 1 - int(moves[::-1].argmax())
    relative = moved / size if size else math.inf if moved else 0.0
    return Move(relative, ours[worst].item(), theirs[worst].item(), absolute=float(unit) * moved)


def _norm(sizes: Any) -> float:
    largest = float(sizes.max())
    return largest and largest * float(np.linalg.norm(sizes / largest))


def _common(sample: Sample, plain: Sample) -> tuple[Any, Any]:
    """The elements that both have. Arrays may differ in length, as a list of residuals does."""
    if sample.shape == plain.shape:
        count = min(sample.values.size, plain.values.size)
        return sample.values[:count], plain.values[:count]
    squeezed = [[size for size in x.shape if size != 1] for x in (sample, plain)]
    if squeezed[0][1:] != squeezed[1][1:]:
        return np.empty(0), np.empty(0)
    places = (sampled_places(math.prod(x.shape), x.values.size) for x in (sample, plain))
    _, ours, theirs = np.intersect1d(next(places), next(places), return_indices=True)
    return sample.values[ours], plain.values[theirs]


def _wide(values: Any) -> Any:
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)
