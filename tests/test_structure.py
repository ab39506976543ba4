"""What docs/architecture.md says of the layout, as far as import-linter cannot check it."""

import ast
import collections
import re

from precision_select.device.compiler import kernel_files

from .support import ROOT

PACKAGE = ROOT / "precision_select"
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")


def test_folders_say_where_to_start():
    for name, source in SOURCES.items():
        if name.endswith("__init__.py"):
            folder, introduction = (PACKAGE / name).parent, ast.get_docstring(ast.parse(source))
            named = re.findall(r"`(\w+\.py)`", introduction)
            assert named and all((folder / module).exists() for module in named), name


def test_no_two_types_share_a_name():
    names = [name for source in SOURCES.values() for name in re.findall(r"^class ([A-Z]\w*)", source, re.MULTILINE)]
    assert [name for name, count in collections.Counter(names).items() if count > 1] == []


def test_the_architecture_page_names_real_files():
    named = set(re.findall(r"`([\w/]+\.py)`", ARCHITECTURE))
    assert named and [name for name in named if name not in SOURCES and not (ROOT / name).exists()] == []


def test_no_two_kernel_files_share_a_name():
    assert len(kernel_files()) == len(list(PACKAGE.rglob("*.cu*")))
