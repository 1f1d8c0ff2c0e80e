import os
import shutil
from pathlib import Path

import pytest

from streamflow import ConfigError, Tool
from streamflow.errors import JobStoppedError
from streamflow.jobs.pipelines.pi.pipeline import PiTracePipeline
from streamflow.testing import ScriptedModel, call
from tests.jobs.support import cli


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def broken_pi(tmp_path):
    package = tmp_path / "node_modules" / "@earendil-works" / "pi-coding-agent"
    script = program(package / "cli.js", "console.error('it is broken'); process.exit(4)")
    (package / "package.json").write_text('{"version": "1.0.0"}')
    return script


async def test_a_missing_or_old_program_comes_with_the_way_to_install_it(tmp_path, monkeypatch, broken_pi):
    monkeypatch.setenv("PATH", str(tmp_path))

    async def refused(said, **options):
        with pytest.raises(ConfigError, match=said):
            await PiTracePipeline("mock:a", **options).run("a", environment="filesystem")

    await refused("not found.*npm install -g @earendil-works/pi-coding-agent")
    program(tmp_path / "pi", "")
    await refused("is not the Pi that npm installs")
    await refused(r"Node 22\.19 or newer.*nodejs", pi=broken_pi)
    program(tmp_path / "node", "echo 22.9.0; echo /node")
    await refused(r"Node 22\.19 or newer.*this is 22\.9\.0", pi=broken_pi)


async def test_a_trace_is_refused_without_bubblewrap(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match=r"needs bubblewrap.*--environment filesystem.*unconfined"):
        await PiTracePipeline("mock:a").run("a")


def test_tool_names_are_checked():
    with pytest.raises(ConfigError, match="pi_tools"):
        PiTracePipeline("mock:a", pi_tools=["browse"])
    with pytest.raises(ConfigError, match="Pi has a tool named 'read'"):
        PiTracePipeline("mock:a", tools=[Tool("read", "", {})])


@pytest.mark.full
async def test_a_pi_that_never_starts_stops_the_job(broken_pi):
    with pytest.raises(JobStoppedError, match=r"Pi does not start.*code 4: it is broken"):
        await PiTracePipeline("mock:a", pi=broken_pi).run("a")


async def test_a_dry_run_looks_for_pi(tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "a"}')
    flags = ["-o", tmp_path / "out.jsonl", "--model", "mock:a", "--pi", tmp_path / "none", "--dry-run"]
    assert (await cli(["trace", tmp_path / "prompts.jsonl", *flags]))[0] == 2


@pytest.mark.full
async def test_a_tool_whose_program_is_missing_is_refused_before_any_request(tmp_path, monkeypatch):
    pi, model = shutil.which("pi"), ScriptedModel(["Done."])
    (tmp_path / "node").symlink_to(shutil.which("node"))
    monkeypatch.setenv("PATH", str(tmp_path))
    pipeline = PiTracePipeline(model, pi=pi, pi_tools=["grep", "find"])
    for tool, missing in (("grep", "rg"), ("find", "fdfind")):
        with pytest.raises(ConfigError, match=f"Pi's {tool} tool needs .*apt install"):
            await pipeline.run("a", environment="filesystem")
        program(tmp_path / missing, "")
    assert not model.requests
    assert (await pipeline.run("a", environment="filesystem")).messages[-1].content == "Done."


@pytest.mark.full
async def test_a_node_in_the_home_shows_the_sandbox_only_the_libraries_that_it_loads(tmp_path, monkeypatch):
    real, local = Path(shutil.which("node")).resolve(), tmp_path / ".local"
    (local / "bin").mkdir(parents=True)
    shutil.copy(real, local / "bin")
    (local / "lib").mkdir()
    for library in real.parent.parent.glob("lib/*.so*"):
        (local / "lib" / library.name).symlink_to(library)
    (local / "lib" / "settings.py").write_text("planted-secret")
    monkeypatch.setenv("PATH", f"{local}/bin:{os.environ['PATH']}")
    model = ScriptedModel([call("bash", command="cat /opt/node/lib/settings.py"), "Done."])
    assert "No such file" in (await PiTracePipeline(model).run("a")).messages[-2].content
