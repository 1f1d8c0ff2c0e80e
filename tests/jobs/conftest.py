import sys

import pytest

from streamflow.cli.app import run
from tests.jobs.support import Desk, numbered


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


@pytest.fixture
def generate(desk, monkeypatch, capsys):
    """Runs the command in this process, in the desk's folder, and gives its exit code and stderr."""
    monkeypatch.chdir(desk.folder)
    monkeypatch.setattr("streamflow.cli.jobs.prepare_for_load", lambda: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    desk.write(numbered(3))

    def generate(*flags, base=("prompts.jsonl", "-o", "out.jsonl", "--model", "mock:m")):
        monkeypatch.setattr(sys, "argv", ["streamflow", "generate", *base, *flags])
        code = run(sys.argv[1:])
        generate.out, err = capsys.readouterr()
        return code, err

    return generate
