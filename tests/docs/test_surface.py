import pydoc
import re
import subprocess
import sys
import zipfile
from collections import Counter
from importlib import import_module
from pathlib import Path
from typing import Any

import pytest

import streamflow
import streamflow.types
from tests.docs import surface
from tests.docs.reference import EXACT, ROOT, api, cli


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


@pytest.mark.parametrize("file", EXACT)
def test_the_reference_is_current(file):
    assert (ROOT / file).read_text().splitlines() == EXACT[file]().splitlines(), "run `make docs`"


def test_the_reference_is_current_for_the_commands():
    """Only flags and headings are compared, since the layout depends on the libraries' versions."""
    words = re.compile(r"--[a-z-]+|(?<=## ).*").findall
    assert set(words(cli())) == set(words((ROOT / "docs/cli.md").read_text())), "run `make docs`"


def test_every_public_name_has_help():
    for module in (streamflow, import_module("streamflow.types")):
        assert all(pydoc.render_doc(getattr(module, name)) for name in module.__all__)


def test_every_type_in_a_public_signature_has_a_name_of_its_own_in_one_module():
    names = [each.name for each in surface.types()]
    assert [name for name, count in Counter(names).items() if count > 1] == []
    assert {"ManagedModel", "Generation", "LoopResult", "Event", "Hooks", "Job", "Verdict"} <= {
        *streamflow.types.__all__
    }
    assert all(getattr(streamflow.types, name) for name in streamflow.types.__all__)


def test_no_public_call_takes_untyped_options_and_no_field_of_the_context_is_untyped():
    assert re.findall(r".*\*\*(?:options|settings|changes): Any", api()) == []
    assert Any not in streamflow.RunContext.__annotations__.values()


@pytest.mark.full
def test_the_package_and_its_data_files_work_from_a_zip(tmp_path):
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        for path in Path(streamflow.__file__).parent.rglob("*.*"):
            if path.suffix != ".pyc":
                archive.write(path, path.relative_to(ROOT))
    program = """
import asyncio, sys
sys.path.insert(0, "app.zip")
import streamflow
from streamflow import as_pipeline, inspect_dataset, run_job, run_loop
from streamflow.chat import render_template
from streamflow.jobs.environments.base import package_file
from streamflow.types import LoopResult

@as_pipeline("zipped", "mock:echo")
async def zipped(context):
    return await run_loop(context, turns=[(await context.environment.run("echo ran")).stdout.strip()])

async def main():
    await run_job(["a"], "out.jsonl", zipped)
    await inspect_dataset("out.jsonl", html="out.html")

asyncio.run(main())
assert "app.zip" in streamflow.__file__ and render_template("general")
assert package_file("streamflow.jobs.pipelines.pi", "preload.cjs").read_text()
"""
    (tmp_path / "main.py").write_text(program)
    subprocess.run([sys.executable, "main.py"], cwd=tmp_path, check=True)
    assert "You said: ran" in (tmp_path / "out.html").read_text()
