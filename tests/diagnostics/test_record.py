"""`ps.record`."""

import gc
import importlib
import json
import re
import sys
import threading
import types

import numpy as np
import pytest

import precision_select as ps
from precision_select.diagnostics import record
from precision_select.runtime.recording import recorders, timers

from ..support import contract_error, error, normal, on_devices, on_gpu, on_host_and_devices, random_weight, wide


def here(lines_back=0):
    frame = sys._getframe(1)
    return f"{__name__}.{frame.f_code.co_name}:{frame.f_lineno - lines_back}"


@on_host_and_devices
def test_a_row_for_each_name_and_shape(place):
    a, b = place.put(normal(70, 32), normal(32, 8, dtype="e"))
    ps.matmul(a, b)
    with ps.record() as recording, ps.override("head=bf16,typo=f32"):
        for rows in (70, 70, 3):
            ps.matmul(a[:rows], b, op="head")
        ps.linear(a, a, precision="f16")
        site = here(1)
        ps.select(a, b)
    ps.matmul(a, b, op="head")
    rows = {(row["op"] or row["site"], row["shapes"][0][0]): row for row in recording.rows}
    assert {key: (row["calls"], row["precision"], row["source"]) for key, row in rows.items()} == {
        ("head", 70): (2, "bf16_f32", "context"),
        ("head", 3): (1, "bf16_f32", "context"),
        (site, 70): (1, "f16_f16", "call"),
    }
    row, times = rows["head", 70], [row["time_us"] for row in recording.rows]
    assert (row["shapes"], row["dtypes"]) == ([[70, 32], [32, 8]], ["float32", "float16"])
    assert row["error"] is row["passed_on"] is None and times == sorted(times, reverse=True) and min(times) > 0
    assert recording.unmatched == ["typo"] and json.loads(json.dumps(recording.rows)) == recording.rows
    where = "the host" if place.is_host else ps.detect()[0].name
    assert where in str(recording).splitlines()[0] and "matched nothing: typo\n" in str(recording)


@on_host_and_devices
@pytest.mark.parametrize("precision", ["f16_f16", "bf16_f32", "split_f32", "f32_f32"])
def test_the_largest_error_is_measured(place, precision):
    pairs = [(normal(48, 300) + mean, normal(300, 40, seed=1)) for mean in (0, 100)]
    with ps.record(measure=True) as recording:
        errors = [contract_error(ps.matmul(*place.put(a, b), precision=precision), a, b) for a, b in pairs]
    (row,) = recording.rows
    assert row["calls"] == 2 and 0.5 < row["error"] / max(errors) < 2 and f"{row['error']:.1e}" in str(recording)


@on_host_and_devices
def test_measuring_changes_no_result(place):
    a, (weight, values) = normal(32, 32), random_weight(place, "q4_0", 32, 32)
    a[0, 0] = np.nan
    here = place.put(a)
    with ps.record(measure=True) as recording:
        assert ps.gemm(here, weight.T, here, out=here, op="in place") is here
        assert ps.matmul(weight, place.put(a[:, :0]), op="empty").shape == (32, 0)
    assert error(here[1:], (wide(a) @ values.T + a)[1:]) < 5e-3
    rows = {row["op"]: row for row in recording.rows}
    assert 0 < rows["in place"]["error"] < 5e-3 and rows["empty"]["error"] is None
    assert rows["empty"]["dtypes"] == ["q4_0", "float32"]


@on_host_and_devices
def test_a_lost_range_does_not_pass_for_a_small_error(place):
    a = place.put(normal(8, 8, dtype="d") * 1e100)
    with ps.record(measure=True) as recording:
        ps.matmul(a, a, precision="bf16")
    assert recording.rows[0]["error"] >= 1


@on_host_and_devices
def test_it_shows_what_ran_in_the_end(place):
    a = place.put(np.full((64, 64), 1.00385, np.float32))
    with ps.record() as recording, ps.override(gpu="H100"):
        ps.matmul(a, a, precision="fastest", tolerance=4e-3)
    assert [(row["calls"], row["precision"] != "bf16_f32") for row in recording.rows] == [(1, True)]
    assert ("as if on" in str(recording)) is place.is_host or place.is_gpu


@on_devices
def test_what_cupy_ran_is_listed_with_the_cause(place):
    import cupy

    with ps.accelerate(), ps.record() as recording:
        for dtype in "ifd":
            a = place.put(normal(4, 4, dtype=dtype))
            for _ in range(2):
                cupy.dot(a, a)
        cupy.tensordot(a, a, 1)
    found = {(row["dtypes"][0], row["calls"]): (row["precision"], row["passed_on"]) for row in recording.rows}
    assert found == {
        ("int32", 2): (None, "integers are not ours to multiply"),
        ("float32", 2): (
            "f32_f32",
            "a block keeps products accurate, and no other means is estimated to be clearly faster",
        ),
        ("float64", 2): (
            "f64_f64",
            "a block keeps float64 and complex products accurate, and no other means is estimated to be clearly faster",
        ),
        ("float64", 1): found["float64", 2],
    }
    assert all(row["time_us"] > 0 and row["site"].startswith("tests.") for row in recording.rows)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_pytorch_model_with_its_gradients_and_attention(device):
    torch = pytest.importorskip("torch")
    layer, x = torch.nn.Linear(16, 16, device=device), torch.randn(2, 12, 16, device=device)
    with ps.accelerate(), ps.override("bf16,*gradient=bf16", gpu="H100"), ps.record() as recording:
        y = layer(x)
        site = here(1)
        torch.nn.functional.scaled_dot_product_attention(y[None], y[None], y[None]).sum().backward()
        x.double() @ x.double().mT, x[..., :1] @ x[:, :1]
    found = {row["op"] or row["site"]: row["precision"] for row in recording.rows if not row["passed_on"]}
    assert found == dict.fromkeys((site, f"{site}.gradient", "attention"), "bf16_f32") and not recording.unmatched
    assert sorted(row["passed_on"][:12] for row in recording.rows if row["passed_on"]) == [
        "a block keep",
        "each sum has",
    ]


def test_recordings_nest_and_take_in_other_threads():
    a = normal(4, 4)
    with ps.record() as outer:
        with ps.record(measure=True) as inner:
            threads = [threading.Thread(target=lambda: [ps.matmul(a, a) for _ in range(50)]) for _ in range(4)]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
        with pytest.raises(ValueError, match="rows"):
            ps.matmul(a, a[1:])
        ps.matmul(a, a, op="line\nbreak \x1b[31m")
    assert [sum(row["calls"] for row in x.rows) for x in (outer, inner)] == [201, 200]
    assert r"line\nbreak \x1b[31m" in str(outer) and str(ps.record()) == "No product was recorded."
    with pytest.raises(TypeError, match="measure must be True or False"):
        ps.record("yes")


def test_a_pattern_for_a_prepared_weight_has_matched():
    with ps.record() as recording, ps.override("up=bf16"):
        ps.linear(normal(2, 8), ps.prepare(normal(8, 8), op="up"))
    assert recording.unmatched == []


def test_the_gpu_is_waited_for_only_when_it_is_read(emulate, monkeypatch):
    a, waits = emulate().put(normal(4, 4)), []
    runtime = sys.modules["cupy"].cuda.runtime
    for name in ("eventSynchronize", "streamSynchronize", "deviceSynchronize"):
        monkeypatch.setattr(runtime, name, lambda *_: waits.append(1))
    monkeypatch.setattr(runtime, "eventQuery", lambda event: 600)
    with ps.record() as recording:
        for _ in range(100):
            ps.matmul(a, a)
    assert not waits and recording.rows[0]["time_us"] > 0 and waits


@on_devices
def test_memory_stays_flat(place):
    a = place.put(normal(4, 4, dtype="i"))
    calls = 1_000_000 if place.is_gpu else 3000
    with ps.accelerate(), ps.record() as recording:
        sizes = []
        for count in (1000, calls - 2000, 1000):
            for _ in range(count):
                a @ a
            gc.collect()
            sizes.append(sys.getallocatedblocks())
    timer = timers.timer_of(0)
    assert recording.rows[0]["calls"] == calls and len(timer._free) < 2000
    assert sizes[2] - sizes[0] < 1000 + 5 * len(timer._free)  # a busy GPU leaves more events waiting


def test_endless_shapes_and_names_share_rows(monkeypatch):
    monkeypatch.setattr(recorders, "_EXACT_ROWS", 5)
    a = normal(50, 4)
    with ps.record() as recording:
        for rows in range(50):
            ps.matmul(a[:rows], a.T, op=f"step{rows}")
    assert len(recording.rows) == 11 and sum(row["calls"] for row in recording.rows) == 50
    assert "others" in str(recording) and "other shapes" in str(recording)


@on_gpu
def test_the_time_is_the_gpus_and_a_graph_can_be_captured(place):
    import cupy

    a, small = place.put(normal(4096, 4096), normal(8, 8))
    with cupy.cuda.Stream() as stream, ps.record(measure=True) as recording:
        ps.matmul(a, a, op="large", precision="f32"), ps.matmul(small, small, op="small")
        stream.begin_capture()
        result = ps.matmul(small, small, op="captured")
        stream.end_capture().launch(stream)
    stream.synchronize()
    rows = {row["op"]: row["time_us"] for row in recording.rows}
    # No card multiplies FP32 at 300 TFLOP/s, and no launch takes that long.
    assert rows["large"] > 450 and rows["captured"] is None and error(result, wide(small) @ wide(small)) < 1e-6


@pytest.fixture
def clock(monkeypatch):
    """A second passes at each reading, so every call takes as long as any other, however busy the machine is."""

    def read():
        clock.now += 1
        return clock.now

    clock = types.SimpleNamespace(now=0.0, perf_counter=read)
    for module in (record, recorders):
        monkeypatch.setattr(module, "time", clock)
    return clock


def test_it_ends_with_the_share_of_products_and_what_to_try(slow_h100, clock):
    def ending(dtype, pause=0, **keywords):
        a = normal(512, 512, dtype=dtype)
        with ps.record() as recording:
            ps.matmul(a, a, **keywords)
            clock.now += pause
        return str(recording).splitlines()[-2:]

    share, advice = ending("f", gpu=slow_h100, precision="accurate")
    assert re.fullmatch(r"Products took 33% of the run's 3\.0+ s\.", share) and "fast=True" in advice
    assert "tolerance" in ending("d", gpu=slow_h100)[1] and "ps.tune" in ending("f", gpu=slow_h100)[1]
    assert "on the host" in ending("d")[1] and "gain little" in ending("f", pause=10)[1]


@pytest.mark.parametrize(("convolutions", "costliest"), [(1, "linalg.eigh"), (3, "conv2d")])
def test_convolutions_and_solvers_are_listed(clock, convolutions, costliest):
    torch = pytest.importorskip("torch")
    x, layer = torch.randn(400, 400), torch.nn.Conv2d(1, 1, 3)
    with ps.accelerate(), ps.record() as recording:
        gram = x[:, :2] @ x[:, :2].T
        for _ in range(2):
            values = torch.linalg.eigh(gram).eigenvalues
        for _ in range(convolutions):
            layer(x[None, :9])
    assert torch.equal(values, torch.linalg.eigh(x[:, :2] @ x[:, :2].T).eigenvalues)
    causes = {row["passed_on"]: row["time_us"] for row in recording.rows}
    assert causes["linalg.eigh is the library's own"] == 2e6
    assert causes["conv2d is the library's own"] == convolutions * 1e6
    assert str(recording).startswith("1 product on") and f"The most is in {costliest}," in str(recording)


@pytest.fixture
def package(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages" / "fitting").mkdir(parents=True)
    (folder / "__init__.py").write_text("import precision_select as ps\ndef fit(x):\n    return ps.matmul(x, x)\n")
    monkeypatch.syspath_prepend(folder.parent)
    yield importlib.import_module("fitting")
    del sys.modules["fitting"]


def test_a_site_in_an_installed_package_has_its_caller(package):
    a = normal(8, 8)
    with ps.record() as recording, ps.override(f"fitting.fit:3=f16,{here(-2)}=bf16"):
        package.fit(a)
        package.fit(a)
        ps.matmul(a, a)
    first, second, own = here(3), here(2), here(1)
    found = {(row["site"], row["caller"]) for row in recording.rows}
    assert found == {("fitting.fit:3", first), ("fitting.fit:3", second), (own, None)}
    assert f"fitting.fit:3 from {first}" in str(recording) and not recording.unmatched
    with ps.record() as recording, ps.override(f"{here(-1)}=bf16"):
        package.fit(a)
    assert recording.rows[0]["precision"] == "bf16_f32"


@pytest.mark.parametrize(
    ("pattern", "spelling"),
    [("fitting.*", "fitting.*:*"), ("fitting", "fitting.*:*"), ("fitting.fit", "fitting.fit:*")],
)
def test_a_pattern_that_lacks_its_colon_gets_one_line(package, capsys, pattern, spelling):
    with ps.override(f"{pattern}=bf16,json.*=bf16"):
        package.fit(normal(8, 8)), package.fit(normal(9, 9))
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith(f"write {spelling}")
    with ps.override(f"{spelling}=bf16"), ps.record() as recording:
        package.fit(normal(8, 8))
    assert recording.rows[0]["precision"] == "bf16_f32" and not capsys.readouterr().err
