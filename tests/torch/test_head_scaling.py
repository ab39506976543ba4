"""The kernels that scale attention's inputs, on an emulated GPU too. test_attention.py has the whole."""

import numpy as np
import pytest

from precision_select.algorithms.passes.head_scaling import narrow_heads, widen_heads
from precision_select.arrays import library_of
from precision_select.device.bound_plans import BoundPlan
from precision_select.device.plans import PlanBuilder
from precision_select.device.resources import resources_of
from precision_select.device.views import dense_view
from precision_select.dtypes import I8
from precision_select.weights.device_views import stored_view

from ..support import error, normal, on_devices, to_host, wide


@on_devices
@pytest.mark.parametrize(("group", "rows", "channels"), [(1, 5, 8), (2, 150, 64), (3, 70, 80), (1, 40, 256)])
def test_scores_and_values_survive_fp16(place, group, rows, channels):
    check_heads(place, group, rows, channels)


@on_devices
def test_unused_slots_set_no_scale(place):
    check_heads(place, 2, 40, 16, unused=7)


def check_heads(place, group, rows, channels, unused=0):
    units = np.logspace(-9, 9, channels, dtype="f")
    query = (normal(rows, 2, group, channels) * units).transpose(1, 2, 0, 3)
    key, value = normal(2, 1, rows + 3, channels) / units, normal(2, 1, rows + 3, channels, seed=1) * units
    query[1, 0, 0] *= 1e10
    key[0, 0, 0, 0], value[0, 0, 1, 0] = 0, np.inf
    used = np.arange(rows + 3).reshape(1, 1, -1, 1).repeat(2, 0) < (kept := rows + 3 - unused)
    key[..., kept:, :], value[..., kept:, :] = -3e38, 1e33
    made = [np.zeros(x.shape, "e") for x in (query, key, value)]
    made += [np.zeros(shape, "f") for shape in ((2, 1, 4, channels), (2, group, rows, 1), value.shape)]
    arrays = place.put(query, key, value, *made, used.view("i1"))
    library, plan = library_of(arrays[0]), PlanBuilder()
    views = [stored_view(str(slot), library.signature(array)) for slot, array in enumerate(arrays[:9])]
    views.append(dense_view("used", I8, used.shape))
    plan.steps += narrow_heads(views[:3], views[3:6], views[6], views[7], plan.reserve, views[9] if unused else None)
    plan.steps.append(widen_heads(views[5], views[8], views[6]))
    addresses = {view.slot: library.address(array) for view, array in zip(views, arrays, strict=True)}
    BoundPlan(plan.build(), resources_of(0)).run(library, addresses, 0.3)

    narrow_query, narrow_key, _, _, damping, back = map(to_host, arrays[3:9])
    assert not narrow_key[..., kept:, :].any() and not back[..., kept:, :].any()
    narrow_key, key, value, back = (x[..., :kept, :] for x in (narrow_key, key, value, back))
    scores = wide(narrow_query) @ wide(narrow_key).mT / damping
    assert error(scores, 0.3 * wide(query) @ wide(key).mT, axis=-1) < 3e-3
    assert np.argwhere(damping != 1).tolist() == [[1, 0, 0, 0]]
    assert back[0, 0, 1, 0] == np.inf and error(back[..., 2:, :], wide(value[..., 2:, :]), axis=-2) < 5e-4
