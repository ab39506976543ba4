import json

import pytest

from precision_select.cli import main
from precision_select.cli.trial import command


@pytest.fixture
def trial(tmp_path, monkeypatch, capfd):
    """It tries a script in an empty folder, and gives the JSON. `no_gpu` is what the command is to believe."""
    monkeypatch.chdir(tmp_path)

    def run(code, *options, arguments=(), no_gpu=None, program=("script.py",)):
        monkeypatch.setattr(command, "lack_of_gpu", lambda: no_gpu)
        (tmp_path / "script.py").write_text(code, encoding="utf-8")
        run.status = main(["trial", "--json", "out.json", *options, *program, *arguments])
        run.out, run.err = capfd.readouterr()
        print(run.out, run.err)  # for a failure's report
        return json.loads((tmp_path / "out.json").read_text(), parse_constant=pytest.fail) if run.status == 0 else None

    return run
