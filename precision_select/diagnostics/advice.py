"""How a recording ends: the share of the run that was in products, and what to try next."""

from collections import Counter
from collections.abc import Iterator, Sequence
from enum import Enum

from ..policies.request import Baseline
from ..precisions import TRAITS
from ..runtime.recording.recorders import RecordedCall, Tally
from ..text import duration

# Under this share, even products that took no time would hardly be noticed.
_LEAST_SHARE = 0.1
_LEAST_US = 50  # a shorter call's time is mostly the host's


class _Advice(Enum):
    """Each is for one kind of product, and the kind that took longest gets its say."""

    HOST = "They ran on the host, where nothing is faster. Move their operands to a GPU."
    SMALL = "Most of that is in products too small to gain. Try fewer and larger ones, or a CUDA graph."
    DOUBLE = "Most of that is float64 or complex. If fewer digits will do, try a tolerance: PRECISION_SELECT=1e-5."
    SINGLE = "Most of that has FP32's accuracy. If less will do, try fast=True or run --fast; ps.tune finds where."
    ASKED = (
        'Most of that keeps FP32 because the program asks for it, with allow_tf32 = False, a precision of "highest" or '
        "autocast(enabled=False). That beats fast, and PRECISION_SELECT=class beats it."
    )
    LOWERED = "Most of that is lowered already. To see whether the answer bears it, try ps.tune or run --measure."


def closing_lines(tallies: Sequence[Tally], wall_us: float) -> Iterator[str]:
    if not tallies:
        return
    times, left, rebuilt = Counter[_Advice](), Counter[str](), 0
    for tally in tallies:
        if tally.call.is_product:
            times[_advice_for(tally.call, (tally.time_us or 0) / tally.calls)] += round(tally.time_us or 0)
        elif tally.call.decision:
            rebuilt += round(tally.time_us or 0)
        else:
            left[str(tally.call.passed_on).partition(" ")[0]] += round(tally.time_us or 0)
    # The GPU may still have been at work when the recording ended.
    whole = max(wall_us, times.total() + left.total() + rebuilt, 1)
    others = f"; factorizations on our products took {rebuilt / whole:.0%}" if rebuilt else ""
    others += f"; convolutions and solvers took {left.total() / whole:.0%}" if left else ""
    yield f"Products took {times.total() / whole:.0%} of the run's {duration(whole)}{others}."
    if left.total() > max(times.total(), _LEAST_SHARE * whole):
        yield f"The most is in {left.most_common(1)[0][0]}, so faster products will gain little."
    elif rebuilt > max(times.total(), _LEAST_SHARE * whole):
        yield "The most is in those factorizations, which are as fast as we can make them: fast changes nothing there."
    elif times.total() < _LEAST_SHARE * whole:
        yield "So faster products will gain little. Try a profiler, or record only the part that repeats."
    else:
        yield times.most_common(1)[0][0].value


def _advice_for(call: RecordedCall, each_us: float) -> _Advice:
    if call.device is None and not (call.decision and call.decision.gpu):
        return _Advice.HOST
    if call.device is not None and each_us < _LEAST_US:
        return _Advice.SMALL
    if call.decision and not (TRAITS[call.decision.precision].bounds_elements or call.decision._method.certified):
        return _Advice.LOWERED
    if call.options and call.options.baseline is Baseline.FP32:
        return _Advice.ASKED
    return _Advice.DOUBLE if any(name.startswith(("float64", "complex")) for name in call.dtypes) else _Advice.SINGLE
