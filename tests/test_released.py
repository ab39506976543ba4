"""What users stored with a released version still opens."""

import json
import pickle

import numpy as np
import pytest

import precision_select as ps
from precision_select.cli import main
from precision_select.versions import version_of

from .support import ROOT, run_python

FIRST, SECOND, THIRD = (ROOT / "tests/data" / f"released-{commit}" for commit in ("d3ea94f", "2a42b02", "6a5c688"))


@pytest.mark.parametrize("release", [FIRST, SECOND, THIRD], ids=lambda path: path.name)
def test_pickled_values(release):
    pytest.importorskip("gguf")
    values = pickle.loads((release / "values.pickle").read_bytes()).values()
    assert {type(value) for value in values} >= {ps.Decision, ps.Weight}
    square = ps.Spec((4096, 4096), "f32")
    for value in values:
        if isinstance(value, ps.Weight):
            np.testing.assert_allclose(ps.linear(np.ones(32, "f"), value), [62, 190, 318, 446], rtol=3e-3)
        elif isinstance(value, ps.Decision):
            again = ps.select(square, square, precision=value, gpu=value.gpu)
            assert again.precision is value.precision and pickle.loads(pickle.dumps(value)) == value
            is_same_method = again.reason.partition("; ")[2] == value.reason.partition("; ")[2]
            assert "short sums" in again.reason if value.precision == "split_tf32" else is_same_method
            assert b"algorithms" not in pickle.dumps(value)
        else:
            assert pickle.loads(pickle.dumps(value)) == value and hash(value) is not None


def test_a_pickled_gguf_file_and_tuning_in_a_fresh_process():
    pytest.importorskip("gguf")
    opened = f"cprecision_select.weights.gguf_file\nGgufWeights\n(V{SECOND / 'tiny.gguf'}\nNI00\ntR."
    tuning = "ccopyreg\n_reconstructor\n(cprecision_select.diagnostics.tuning\nTuning\ncbuiltins\nobject\nNtR"
    tuning += "(dVpolicy\nVf32\nsV_text\nVPolicy: f32\nsb."
    code = "import pickle, sys; a, b = (pickle.loads(x.encode()) for x in sys.argv[1:]); print(len(a), b.policy)"
    assert run_python(code, opened, tuning).split() == [str(len(ps.load_gguf(SECOND / "tiny.gguf", "cpu"))), "f32"]


def test_a_saved_converted_model(observed):
    torch = pytest.importorskip("torch")
    model = torch.load(FIRST / "converted_model.pt", weights_only=False)
    assert model(torch.tensor([1.0, 2, 3, 4])).tolist() == [10, 10] and len(observed) == 1


@pytest.mark.parametrize(("release", "expected"), [(SECOND, 4), (THIRD, 4.004)], ids=["bf16", "split_tf32"])
def test_an_exported_program(release, expected):
    torch = pytest.importorskip("torch")
    if version_of("torch") < (2, 10):
        pytest.skip("PyTorch cannot read what a much later one has exported")
    import precision_select.torch  # noqa: F401

    result = torch.export.load(release / "exported.pt2").module()(torch.full((3, 4), 1.001))
    assert result.flatten().tolist() == pytest.approx([expected] * 6, rel=1e-6)


@pytest.mark.parametrize("name", ["gguf_model.pt", "gguf_state.pt"])
@pytest.mark.parametrize("release", [SECOND, THIRD], ids=lambda path: path.name)
def test_a_saved_gguf_model(release, name):
    torch, _, _ = map(pytest.importorskip, ("torch", "transformers", "gguf"))
    if name == "gguf_model.pt":
        pytest.importorskip("kernels", reason="the version of transformers that pickled its classes needs it")
    model = saved = torch.load(release / name, weights_only=name == "gguf_state.pt")
    if name == "gguf_state.pt":
        from precision_select.torch import from_gguf

        model = from_gguf(SECOND / "tiny.gguf")
        for tensor in model.state_dict().values():
            tensor.zero_()
        model.load_state_dict(saved)
    logits = model(torch.tensor([[1, 2, 3]])).logits[0, -1, :3]
    assert logits.tolist() == pytest.approx([-0.0066, 2.7505, -0.1248], abs=1e-4)


def test_a_policy_file():
    square = ps.Spec((4096, 4096), "f32")
    with ps.override(f"@{SECOND / 'policy.txt'}", gpu="H100"):
        found = [ps.select(square, square, op=op).precision for op in ("mlp.up", "mlp.down", None)]
    assert found == ["bf16_f32", "f32_f32", "f32_f32"]


def test_a_new_recording_says_all_that_a_stored_one_does(tmp_path):
    script, report = tmp_path / "script.py", tmp_path / "report.json"
    script.write_text(
        "import numpy, precision_select as ps\na = numpy.ones((8, 8), 'f')\nps.matmul(a, a, op='up', precision='bf16')"
    )
    assert main(["run", "--json", str(report), str(script)]) == 0
    stored, new = (json.loads(path.read_text()) for path in (SECOND / "recording.json", report))
    (stored_row,), (new_row,) = stored.pop("rows"), new.pop("rows")
    assert stored_row.pop("time_us") > 0 < new_row["time_us"]
    assert stored.items() <= new.items() and stored_row.items() <= new_row.items()
