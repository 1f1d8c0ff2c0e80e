import os
from pathlib import Path

import pytest

from tests.environments.conftest import workspaces

__all__ = ["workspaces"]

TOOLS = Path(__file__).parents[2] / ".tools"


@pytest.fixture(autouse=True)
def programs(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("PATH", f"{TOOLS}/node/bin:{TOOLS}/pi/node_modules/.bin:{os.environ['PATH']}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "add.sh").write_text("echo $((2 - 3))\n")
    return folder
