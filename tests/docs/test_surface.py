import re
import subprocess
import sys
from pathlib import Path

import pytest

import streamflow
from tests.docs.reference import DOCS, PAGES


def test_every_exported_name_imports_and_nothing_else_does():
    stub = Path(streamflow.__file__).with_suffix(".pyi").read_text()
    assert sorted(re.findall(r"(\w+) as \1\b", stub)) == streamflow.__all__
    assert [getattr(streamflow, name).__name__ for name in streamflow.__all__] == streamflow.__all__
    assert not hasattr(streamflow, "run_jobs")


def test_importing_every_name_loads_no_heavy_library():
    code = "from streamflow import *; import sys; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    heavy = {"aiohttp", "rich", "cyclopts", "jinja2", "genai_prices", "mcp", "ray", "pyarrow", "mistralrs"}
    assert loaded & heavy == set()


@pytest.mark.parametrize("file", PAGES)
def test_the_reference_is_current(file):
    """`make docs` rewrites it. Only words are compared, since the layout depends on the libraries' versions."""
    assert set(re.findall(r"--[a-z-]+|(?<=## ).*", PAGES[file]())) <= set(
        re.findall(r"--[a-z-]+|(?<=## ).*", (DOCS / file).read_text())
    )
