import pytest

from precision_select import caches
from precision_select.hardware import calibration
from precision_select.policies import timings


class Card:
    """The ways really run, but take the microseconds that a test gives them by their names."""

    def __init__(self):
        self.times, self.delay, self.raced = {}, 10, []

    def race(self, contestants, trivial, clock, real=timings.race):
        names = {contestant.work: name for name, contestant in contestants.items()}
        self.raced.append(list(contestants))

        def scripted(work):
            work()
            found = self.times.get(names[work], 1e5) if work in names else self.delay
            return found() if callable(found) else found

        return real(contestants, trivial, scripted)

    def next_process(self):
        calibration.calibration_of.cache_clear()
        caches.clear()
        self.raced.clear()


@pytest.fixture
def card(measuring, monkeypatch):
    monkeypatch.setattr(timings, "race", (card := Card()).race)
    return card
