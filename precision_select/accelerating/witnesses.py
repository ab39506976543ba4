"""How `trial` learns of caught calls. In any other run both lists are empty, and cost a call nothing but a look."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol


class Witness(Protocol):
    def see_first(self, operands: Sequence[Any] | None) -> None:
        """It gets each caught call while it is in `awaiting_first`. None stands for one whose values can't be seen."""

    def see_taken(self) -> None:
        """We run a call in place of its library."""

    def instead(self, original: Callable[..., Any], call: Any, arguments: Sequence[Any], keywords: Any) -> Any:
        """The result of a call that we would take, in a block that only watches. `call` is as we describe it."""

    def note(self, text: str) -> None:
        """Something that the user should read beside this run's outcome."""


witnesses: list[Witness] = []
awaiting_first: list[Witness] = []
