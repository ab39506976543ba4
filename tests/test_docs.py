"""The manual's examples run, and its lists are the code's."""

import re
import runpy
import shlex

import numpy as np
import pytest

import precision_select as ps
from precision_select.cli import main
from precision_select.formats import FORMATS
from precision_select.hardware.catalogue import CATALOGUE
from precision_select.policies.requirements import BUILT_IN
from precision_select.precisions import TRAITS
from precision_select.runtime.settings.snapshots import VARIABLES

from .support import ROOT, normal

PAGES = {path: path.read_text(encoding="utf-8") for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
EXAMPLES = [
    pytest.param(code, id=f"{path.name}-{index}", marks=[pytest.mark.gpu] * ("cupy" in code))
    for path, text in PAGES.items()
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
]
# The report on a cluster is tested in test_dask.py, which starts one.
COMMANDS = [
    pytest.param(line, marks=[pytest.mark.gpu] * ("calibrate" in line or "examples/" in line))
    for line in re.findall(r"^precision-select(.*)$", "".join(PAGES.values()), re.MULTILINE)
    if not re.search(r"--scheduler|\[|^:|\b(your_)?(program|train)\.py", line)
]


@pytest.fixture
def users_files(tmp_path, monkeypatch):
    from .weights.gguf.test_files import write

    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    write("model.gguf")
    np.save("A.npy", normal(16, 64))
    np.save("B.npy", normal(64, 8))


@pytest.mark.parametrize("code", EXAMPLES)
def test_python_examples(users_files, code):
    if "import torch" in code:
        pytest.importorskip("torch")
    if "from_gguf" in code:
        from .torch.gguf.models import original, save

        save("llama.gguf", original())
    names = {}
    exec(code, names)
    assert names.keys() & {"y", "chosen", "x"}


@pytest.mark.parametrize("line", COMMANDS)
def test_commands(users_files, capsys, line):
    assert main(shlex.split(line)) == 0 and capsys.readouterr().out


def test_the_own_gemm_example(capsys):
    pytest.importorskip("torch")
    runpy.run_path(str(ROOT / "examples/own_gemm.py"))
    lines = capsys.readouterr().out.splitlines()
    assert [line.partition(" because")[0] for line in lines] == ["f16_f16", "bf16_f32", "finite: True"]


def page(name):
    return PAGES[ROOT / "docs" / name]


def test_the_lists_are_complete():
    rows = re.findall(r"^\| `(\w+_t?f\d+)` \|([^|]*)\|", page("accuracy.md").partition("## The guard")[0], re.MULTILINE)
    assert [(name, also.strip()) for name, also in rows] == [(p, ", ".join(t.aliases)) for p, t in TRAITS.items()]
    choosing = " ".join(page("choosing.md").split())
    assert [name for name in (*CATALOGUE, *VARIABLES) if name not in choosing] == []
    for op, requirement in BUILT_IN.items():
        assert re.search(rf"\| `{requirement}` \| [^|]*`{re.escape(op.lstrip('^'))}`", choosing)
    assert [name for name in FORMATS if not re.search(rf"\b{name.upper()}\b", page("weights.md"))] == []


def test_the_reference_is_that_of_the_docstrings():
    pytest.importorskip("torch")
    assert runpy.run_path(str(ROOT / "docs/make_reference.py"))["reference"]() == page("reference.md")
    assert [name for name in ps.__all__ if f"`ps.{name}" not in page("reference.md")] == []


def test_links_lead_somewhere():
    for path, text in PAGES.items():
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
            linked = (path.parent / target).resolve() if target else path
            assert linked.exists(), f"{path.name}: {target}"
            headings = re.findall(r"^#+ (.*)", PAGES.get(linked, ""), re.MULTILINE)
            assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], anchor
