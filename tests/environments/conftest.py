import tempfile

import pytest


@pytest.fixture(autouse=True)
def workspaces(tmp_path, monkeypatch):
    """The folder in which workspaces are made."""
    folder = tmp_path / "workspaces"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


@pytest.fixture
def seed(tmp_path):
    folder = tmp_path / "seed"
    (folder / "sub").mkdir(parents=True)
    (folder / "sub" / "note.txt").write_text("seeded")
    return folder
