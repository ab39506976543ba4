"""Functions that we leave to their library. A recording lists them, so that it explains a program that gains little."""

from collections.abc import Hashable, Iterable
from typing import Any

from ..runtime.recording.recorders import recorders
from .catching import Operation
from .verdicts import INTEGERS, PassedOn


def listed(places: Iterable[str]) -> list[Operation]:
    return [_operation(place) for place in places]


def _operation(place: str) -> Operation:
    verdict = PassedOn(f"{place.rpartition(':')[2]} is the library's own", is_product=False)

    def key_of(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Hashable:
        return () if recorders else INTEGERS

    return Operation(
        [place],
        lambda *arguments, **keywords: None,
        lambda caller, call: verdict,
        key_of,
        is_negligible=lambda arguments: True,
    )
