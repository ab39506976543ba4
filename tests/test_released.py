"""What users stored with a released version still opens."""

import pickle

import numpy as np
import pytest

import precision_select as ps

from .support import ROOT

STORED = ROOT / "tests/data/released-d3ea94f"


def test_pickled_values():
    pytest.importorskip("gguf")
    values = pickle.loads((STORED / "values.pickle").read_bytes()).values()
    kinds = [ps.Spec, ps.Decision, ps.Decision, ps.Gpu, ps.Precision, ps.Weight, ps.Weight]
    assert sorted(type(value).__name__ for value in values) == sorted(kind.__name__ for kind in kinds)
    square = ps.Spec((4096, 4096), "f32")
    for value in values:
        if isinstance(value, ps.Weight):
            np.testing.assert_allclose(ps.linear(np.ones(32, "f"), value), [62, 190, 318, 446], rtol=3e-3)
        elif isinstance(value, ps.Decision):
            assert ps.select(square, square, precision=value, gpu=value.gpu).precision is value.precision
        else:
            assert pickle.loads(pickle.dumps(value)) == value and hash(value) is not None


def test_a_saved_converted_model(observed):
    torch = pytest.importorskip("torch")
    model = torch.load(STORED / "converted_model.pt", weights_only=False)
    assert model(torch.tensor([1.0, 2, 3, 4])).tolist() == [10, 10] and len(observed) == 1
