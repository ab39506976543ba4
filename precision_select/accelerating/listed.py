"""Functions that we leave to their library. A recording lists them, so that it explains a program that gains little."""

from collections.abc import Hashable, Iterable
from typing import Any

from ..runtime.recording.recorders import recorders
from .catching import Operation
from .verdicts import INTEGERS, PassedOn


def listed(places: Iterable[str]) -> list[Operation]:
    return [_operation(place) for place in places]


def librarys_own(name: str, cause: str | None = None) -> PassedOn:
    return PassedOn(f"{name} is the library's own{f', as {cause}' if cause else ''}", is_product=False)


def _operation(place: str) -> Operation:
    verdict = librarys_own(place.rpartition(":")[2])

    def key_of(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Hashable:
        return () if recorders else INTEGERS

    return Operation([place], lambda *arguments, **keywords: None, lambda caller, call: verdict, key_of)
