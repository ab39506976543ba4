"""On a real cluster of two worker processes, on loopback."""

import json
import os
import socket

import numpy as np
import pytest

import precision_select as ps
from precision_select.cli import main
from precision_select.dask import matmul
from precision_select.dtypes import BF16, F16, F32

from .support import UNCENTRED, contract_error, error, limit, normal, to_host, wide

da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        yield client


def blocked(a, b):
    return da.from_array(a, chunks=24), da.from_array(b, chunks=32)


@pytest.mark.parametrize(
    ("a", "b"),
    [((50, 70), (70, 40)), ((70,), (70, 40)), ((50, 70), (70,)), ((70,), (70,)), ((3, 1, 30, 70), (26, 70, 5))],
)
def test_shapes(client, a, b):
    a, b = normal(*a), normal(*b, seed=1)
    result = matmul(*blocked(a, b))
    assert (result.shape, result.dtype) == ((a @ b).shape, F32)
    assert error(np.atleast_1d(result.compute()), np.atleast_1d(wide(a) @ wide(b))) < limit("f32_f32")


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_partial_products_are_added_in_fp32(client, dtype):
    a, b = np.full((2, 96), 256, dtype), np.repeat(np.array([[64], [-64]], dtype), 48, axis=0)
    b[-1] = -63
    result = matmul(*blocked(a, b)).compute()
    assert result.dtype == dtype and np.all(wide(result) == 256)


def test_checks_sites_and_policy_files_reach_the_workers(client, monkeypatch, tmp_path):
    a, b = np.tile(np.float32([1.0039, 1.0039, 1.0039, -3.0117]), (12, 128)), 100 + normal(512, 12)
    (path := tmp_path / "policy.txt").write_text("*policy_files_reach_the_workers:*=bf16")
    monkeypatch.setenv("PRECISION_SELECT", f"@{path}")
    lazy = [
        matmul(da.from_array(a), da.from_array(b), gpu="h100", tolerance=1e-2, check=check) for check in (False, True)
    ]
    path.unlink()
    unchecked, checked = (contract_error(result, a, b) for result in da.compute(*lazy))
    assert unchecked > 1e-2 > checked


@pytest.mark.parametrize("library", ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("by_override", [False, True])
def test_a_tolerance_holds_where_chunks_of_k_cancel(client, library, by_override):
    a, b = 1 + normal(2, 40, 2048) / 4, (1 + normal(2048, 24) / 4) * np.repeat(np.float32([[1], [-1]]), 1024, axis=0)
    a[1, 5, 7] = np.inf
    put = pytest.importorskip(library).asarray
    left, right = da.from_array(a, (1, 24, 1024)).map_blocks(put), da.from_array(b, (1024, 16)).map_blocks(put)
    with ps.override(2e-3 if by_override else "f16_f32"):
        lazy = matmul(left, right, gpu="H100", tolerance=None if by_override else 2e-3, op=UNCENTRED)
    result = to_host(lazy.compute())
    assert contract_error(result[0], a[0], b) < 2e-3 and np.isinf(result[1, 5]).all()


def test_a_named_precision_that_misses_the_whole_is_an_error(client):
    a, b = np.full((24, 512), 1.0037, "f"), np.repeat(np.float32([[1], [-1]]), 256, axis=0) * np.ones(24, "f")
    a[:, 256:] = 1
    lazy = matmul(da.from_array(a, 256), da.from_array(b, 256), precision="bf16", tolerance=1e-2, op=UNCENTRED)
    with pytest.raises(ValueError, match=r"over tolerance=0\.01, as its chunks of K cancel"):
        lazy.compute()


def test_options_and_overrides_reach_the_workers(client, monkeypatch):
    a, b = normal(48, 96), normal(96, 48)
    with ps.override("f32,*.up=bf16"):
        lazy = [matmul(*blocked(a, b), op=op) for op in ("mlp.up", "mlp.down")]
        lazy.append(matmul(*blocked(a, b), op="mlp.up", tolerance=1e-9, out_dtype="f64"))
    monkeypatch.setenv("PRECISION_SELECT", "tf32")
    lazy.append(matmul(*blocked(a, b), gpu="h100"))
    monkeypatch.delenv("PRECISION_SELECT")
    for result, precision in zip(da.compute(*lazy), ("bf16_f32", "f32_f32", "f64_f64", "tf32_f32"), strict=True):
        assert limit(precision) / 100 * (precision != "f64_f64") <= error(result, wide(a) @ wide(b)) < limit(precision)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"precision": "fast"}, "precision must be"),
        ({"tolerance": 1e-5, "out_dtype": "f16"}, "tolerance must be above"),
    ],
)
def test_bad_options_fail_before_anything_runs(keywords, message):
    with pytest.raises(ValueError, match=message):
        matmul(*blocked(normal(4, 4), normal(4, 4)), **keywords)
    with pytest.raises(TypeError, match="b must be a Dask array"):
        matmul(da.ones((4, 4)), normal(4, 4))


def test_the_report_warns_of_a_mixed_fleet(client, capsys):
    def report(*flags):
        assert main(["report", "--scheduler", client.scheduler.address, *flags]) == 0
        return capsys.readouterr().out

    workers = sorted(client.nthreads())
    uniform = json.loads(report("--json"))
    assert [worker["address"] for worker in uniform["workers"]] == workers and uniform["warnings"] == []
    for worker, card in zip(workers, ("RTX 4090", "A100"), strict=True):
        client.run(lambda card=card: os.environ.update(PRECISION_SELECT_GPU=card), workers=[worker])
    try:
        expected = f"differently for float32, 8192 x 8192 x 8192: f16_f16 on {workers[0]}; bf16_f32 on {workers[1]}"
        assert expected in report()
    finally:
        client.run(lambda: os.environ.pop("PRECISION_SELECT_GPU"))


def test_a_scheduler_that_does_not_answer(capsys, monkeypatch):
    monkeypatch.setattr("precision_select.diagnostics.fleet._CONNECT_SECONDS", 0.5)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        assert main(["report", "--scheduler", f"tcp://127.0.0.1:{ours.getsockname()[1]}"]) == 2
    assert "no Dask scheduler answers" in capsys.readouterr().err


@pytest.mark.gpu
def test_cupy_blocks(client, capsys):
    import cupy

    a, b = normal(1500, 2000), normal(2000, 1000)
    left, right = (da.from_array(x, chunks=700).map_blocks(cupy.asarray) for x in (a, b))
    with ps.override("bf16"):
        lazy = matmul(left, right)
    result = lazy.compute()
    assert isinstance(result, cupy.ndarray) and 1e-3 < error(result, wide(a) @ wide(b)) < limit("bf16_f32")
    assert main(["report", "--scheduler", client.scheduler.address]) == 0
    assert capsys.readouterr().out.count(f": {ps.detect()[0].name} (") == 2
