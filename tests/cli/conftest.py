import os
import subprocess
import sys
import textwrap

import pytest

from ..support import ROOT


@pytest.fixture
def python(tmp_path):
    """Runs it in an empty folder, into which `python.write` puts files."""

    def run(*arguments, **variables):
        path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
        path = os.pathsep.join(map(os.path.abspath, path.split(os.pathsep)))
        environment = {**os.environ, "PYTHONPATH": path, **variables}
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        notice, _, rest = done.stderr.partition("\n")
        done.says_no_gpu = "no GPU is available" in notice
        done.stderr = rest if done.says_no_gpu else done.stderr
        return done

    def write(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())

    run.write = write
    return run
