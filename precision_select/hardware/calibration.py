"""What has been measured on a card: its rates, and the timings of each kind of work.

There is one JSON file for each card model, multiprocessor count and cuBLAS version. A writer holds a lock, reads the
file again and replaces it whole. So processes lose none of each other's results, and a reader never sees a part.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import re
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from ..files import write_atomically
from ..precisions import TRAITS
from .cuda_libraries import cublas_version
from .devices import inventory
from .rates import Rates

FORMAT_VERSION = 2  # version 1 has no timings, and always has rates
# The microseconds of each way to run one kind of work. The first is the one to beat.
WayTimes: TypeAlias = dict[str, float]

_MOST_TIMING_BYTES = 900_000  # beyond that the oldest are dropped
_LOCK_SECONDS = 5


@dataclass(frozen=True)
class CardKey:
    model: str
    multiprocessors: int
    cublas_version: int

    @property
    def file_name(self) -> str:
        readable = re.sub(r"[^a-z0-9]+", "-", self.model.lower()).strip("-")[:60]
        digest = hashlib.sha256(self.model.encode()).hexdigest()[:8]
        return f"calibration-{readable}-{digest}-sm{self.multiprocessors}-cublas{self.cublas_version}.json"


class Calibration:
    """What this process knows of one card."""

    def __init__(self, key: CardKey, setting: str | None) -> None:
        self._key, self.path = key, cache_folder(setting) / key.file_name
        self.rates: Rates | None = None
        self.timings: dict[str, WayTimes] = {}
        try:
            record = self._read()
            self.rates, self.timings = _rates_of(record), record.get("timings", {})
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValueError) as error:
            warnings.warn(f"ignoring the calibration in {self.path}: {error}", stacklevel=2)

    def refresh(self) -> None:
        """Take in the timings that other processes have stored since."""
        with contextlib.suppress(OSError, ValueError):
            self.timings = {**self._read().get("timings", {}), **self.timings}

    def keep(self, kind: str, times: WayTimes) -> None:
        """If another process has come first, its times hold here too. OSError if they cannot be stored."""
        try:
            with self._changing() as record:
                times = record["timings"].setdefault(kind, times)
                while len(json.dumps(timings := record["timings"], indent=2)) > _MOST_TIMING_BYTES:
                    record["timings"] = dict(list(timings.items())[len(timings) // 10 + 1 :])
        finally:
            self.timings[kind] = times

    def start_afresh(self, rates: Rates, details: dict[str, Any]) -> dict[str, Any]:
        """Use these rates from now on, and drop all timings. It returns the new record."""
        self.rates, self.timings = rates, {}
        fresh = {**self._empty_record(), "rates": dataclasses.asdict(rates), **details}
        try:
            with self._changing() as record:
                record.clear()
                record.update(fresh)
        except OSError as error:
            warnings.warn(f"this calibration lasts only for this process: {self.path}: {error}", stacklevel=3)
        return fresh

    def _empty_record(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "card": dataclasses.asdict(self._key), "timings": {}}

    def _read(self) -> dict[str, Any]:
        record = read_record(self.path)
        if CardKey(**record["card"]) != self._key:
            raise ValueError("it describes another card")
        return record

    @contextlib.contextmanager
    def _changing(self) -> Iterator[dict[str, Any]]:
        """The stored record, which is written back when the block ends. A damaged one is replaced."""
        from filelock import FileLock

        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path.with_suffix(".lock"), _LOCK_SECONDS).acquire()
        except NotImplementedError as error:  # as on some clusters' shared folders
            raise OSError("its file system has no locks") from error
        with lock:
            record = self._empty_record()
            try:
                record |= {**self._read(), "version": FORMAT_VERSION}
            except _NewerError:
                raise FileExistsError("a newer precision_select wrote the file, so it is left alone") from None
            except (FileNotFoundError, ValueError):
                pass
            yield record
            for left_over in self.path.parent.glob(f".{self.path.name}.*.tmp"):  # by a writer that was killed
                left_over.unlink()
            write_atomically(self.path, (json.dumps(record, indent=2) + "\n").encode())


class _NewerError(ValueError):
    """The file's format is from a later release."""


@functools.cache
def calibration_of(key: CardKey, setting: str | None) -> Calibration:
    """`setting` is the value of PRECISION_SELECT_CACHE. A file that cannot be used costs one warning."""
    return Calibration(key, setting)


def card_key(device: int) -> CardKey | None:
    found = inventory().devices[device]
    if found.multiprocessors is None:
        return None
    try:
        return CardKey(found.gpu.name, found.multiprocessors, cublas_version())
    except ImportError:  # deciding works without cuBLAS
        return None


def cache_folder(setting: str | None) -> Path:
    """`setting` is the value of PRECISION_SELECT_CACHE."""
    if setting:
        return Path(os.path.expanduser(setting))
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(base or os.path.expanduser("~/.cache")) / "precision_select"


def read_record(path: Path) -> dict[str, Any]:
    """A whole, valid record; OSError or ValueError otherwise."""
    try:
        record = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error}); run `precision-select calibrate` again") from None
    try:
        if record["version"] > FORMAT_VERSION:
            raise _NewerError(f"its format, version {record['version']}, is from a newer precision_select")
        CardKey(**record["card"])
        _rates_of(record)
        timings = record.get("timings", {}).values()
        is_valid = record["version"] >= 1 and all(x and all(map(_is_positive, x.values())) for x in timings)
    except (KeyError, TypeError, AttributeError):
        is_valid = False
    if not is_valid:
        raise ValueError("it is not a calibration record; run `precision-select calibrate` again")
    return record


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 1e-9 < value < 1e12


def _rates_of(record: dict[str, Any]) -> Rates | None:
    if (stored := record.get("rates")) is None:
        return None
    may_be_zero = [traits.rate for traits in TRAITS.values() if traits.min_capability > (0, 0)]
    values = {field.name: stored[field.name] for field in dataclasses.fields(Rates) if field.name in stored}
    for name, value in values.items():
        if not (_is_positive(value) or (value == 0 and name in may_be_zero)):
            raise ValueError(f"its {name} must be a positive number; got {value!r}")
    return Rates(**values)
