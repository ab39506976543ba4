import functools

import pytest


@pytest.fixture
def saved(tmp_path):
    from .models import save

    return functools.partial(save, tmp_path / "model.gguf")
