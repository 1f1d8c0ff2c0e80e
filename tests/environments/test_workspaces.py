import asyncio
import json
import os
import pickle
import tempfile
import threading
from pathlib import Path

import pytest

from streamflow import AbortedError, CancelToken, ChatPipeline, ConfigError, ToolError, as_pipeline, run_job, run_loop
from streamflow.jobs.environments import Environment, Lease, filesystem, get_environment
from streamflow.jobs.environments.filesystem import copy_seed
from streamflow.jobs.preview import preview_job
from tests.environments.support import lease_of
from tests.jobs.support import start


@as_pipeline("marks", "mock:demo")
async def marks(context):
    """Leaves a file named for the prompt, and then ends as the prompt says."""
    (context.environment.cwd / context.prompt).touch()
    if context.prompt == "failure":
        raise ToolError("it failed")
    if context.prompt == "aborted":
        context.token.cancel()
        await asyncio.Future()
    return await run_loop(context)


async def end_in_each_way(**options):
    record = await marks.run("success", **options)
    with pytest.raises(ToolError):
        await marks.run("failure", **options)
    with pytest.raises(AbortedError):
        await marks.run("aborted", token=CancelToken(), **options)
    return record


async def test_the_default_is_the_current_directory_and_is_not_recorded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "environment" not in (await marks.run("here")).metadata
    assert (tmp_path / "here").exists()


@pytest.mark.parametrize(
    ("retain", "kept"),
    [
        (None, "aborted failure"),
        ("never", ""),
        ("always", "aborted failure success"),
        ("success", "success"),
        ("failure", "failure"),
        (["success", "aborted"], "aborted success"),
    ],
)
async def test_retain_says_which_workspaces_stay(retain, kept, workspaces):
    record = await end_in_each_way(environment="filesystem", retain=retain)
    assert sorted(file.name for file in workspaces.glob("*/workspace/*")) == kept.split()
    assert len(list(workspaces.iterdir())) == len(kept.split())
    places = [{"path": str(file.parent)} for file in workspaces.glob("*/workspace/success")] or [{}]
    assert record.metadata["environment"] == {"name": "filesystem", **places[0]}


async def test_the_user_is_told_where_a_workspace_is_kept(tmp_path, workspaces, caplog):
    out = tmp_path / "out.jsonl"
    await run_job(["failure", "no/folder"], out, marks, environment="filesystem", on_failure="skip")
    typed, untyped = map(json.loads, Path(f"{out}.errors").read_text().splitlines())
    (failed,) = workspaces.glob("*/workspace/failure")
    assert typed["message"].endswith(f"it failed (the workspace is kept in {failed.parent})")
    assert f"the workspace is kept in {workspaces}" in untyped["traceback"]
    await end_in_each_way(environment="filesystem")
    assert str(next(workspaces.glob("*/workspace/aborted")).parent) in caplog.text


async def test_each_run_gets_a_private_copy_of_the_seed(seed):
    (seed / "absolute").symlink_to(seed / "sub" / "note.txt")
    (seed / "sub" / "note.txt").chmod(0o555)
    os.mkfifo(seed / "pipe")
    async with lease_of("filesystem", workspace_from=seed) as one, lease_of("filesystem", workspace_from=seed) as two:
        (one.cwd / "absolute").write_text("changed")
        texts = [(folder / "sub" / "note.txt").read_text() for folder in (one.cwd, two.cwd, seed)]
        assert texts == ["changed", "seeded", "seeded"]
        assert (one.cwd / "sub" / "note.txt").stat().st_mode & 0o777 == 0o755
        assert len({(folder / "sub" / "note.txt").stat().st_mtime_ns for folder in (two.cwd, seed)}) == 1
        assert one.cwd.parent.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    "line", ["ln -s $OUT link; mkdir -p a/b; chmod 0 a", "cd ..; rmdir workspace; ln -s $OUT workspace"]
)
async def test_cleanup_follows_no_link(line, seed, workspaces):
    async with lease_of("filesystem") as lease:
        assert (await lease.run(line, env={"OUT": str(seed)})).exit_code == 0
    assert not list(workspaces.iterdir())
    assert (seed / "sub" / "note.txt").read_text() == "seeded"


async def test_a_link_that_leaves_the_seed_and_comes_back_leads_to_the_copy(seed):
    (seed / "round").symlink_to("../" * 30 + str(seed / "sub" / "note.txt"))
    async with lease_of("filesystem", workspace_from=seed) as lease:
        (lease.cwd / "round").write_text("changed")
        assert [(folder / "sub" / "note.txt").read_text() for folder in (seed, lease.cwd)] == ["seeded", "changed"]


async def test_cleanup_removes_what_it_made_wherever_cwd_was_moved_to(seed, workspaces):
    async with lease_of("filesystem") as lease:
        lease.cwd = seed / "sub"
    assert (seed / "sub" / "note.txt").read_text() == "seeded"
    assert not list(workspaces.iterdir())


async def test_a_lease_that_is_cancelled_while_it_is_made_leaves_nothing(seed, workspaces):
    async with get_environment("filesystem", workspace_from=seed) as environment:
        leasing = asyncio.create_task(environment.lease(None))
        await asyncio.sleep(0)
        leasing.cancel()
        with pytest.raises(asyncio.CancelledError):
            await leasing
    assert not list(workspaces.iterdir())


def test_a_copy_that_is_cancelled_stops(seed, workspaces):
    cancelled = threading.Event()
    cancelled.set()
    copy_seed(seed, workspaces, (), cancelled)
    assert not list(workspaces.iterdir())


async def test_a_resumed_job_clears_only_what_it_was_using_when_it_was_killed(tmp_path, workspaces):
    (tmp_path / "dies.py").write_text(
        "import os, streamflow\n"
        "@streamflow.as_pipeline('marks', 'mock:demo')\n"
        "async def pipeline(context):\n"
        "    (context.environment.cwd / context.prompt).touch()\n"
        "    assert context.prompt == 'killed'\n"
        "    os.kill(os.getpid(), 9)\n"
    )
    prompts, out = tmp_path / "prompts.txt", tmp_path / "out.jsonl"
    prompts.write_text("failure\nkilled\n")
    flags = ["-o", out, "--environment", "filesystem", "--concurrency", "1"]
    await (await start(["run", tmp_path / "dies.py", prompts, *flags])).communicate()
    killed = next(workspaces.glob("*/workspace/killed")).parent.parent
    (saved := Path(f"{killed}.bak")).mkdir()
    options = {"environment": "filesystem", "retain": "never", "on_failure": "skip"}
    for output, left in ((tmp_path / "other.jsonl", {"failure", "killed"}), (out, {"failure"})):
        await run_job(prompts, output, marks, overwrite=True, **options)
        assert {file.name for file in workspaces.glob("*/workspace/*")} == left
    saved.rmdir()
    assert len(list(workspaces.iterdir())) == 1


async def test_the_workspaces_of_a_live_process_are_not_cleared():
    async with lease_of("filesystem") as first, lease_of("filesystem"):
        assert first.cwd.exists()


async def test_jobs_that_start_and_end_together_do_not_clear_each_other(workspaces):
    def start_and_end():
        for _ in range(100):
            filesystem.clear_abandoned(workspaces, "job")
            with filesystem.claim(workspaces, "job") as prefix:
                Path(tempfile.mkdtemp(prefix=prefix, dir=workspaces)).rmdir()

    await asyncio.gather(*(asyncio.to_thread(start_and_end) for _ in range(4)))
    assert not list(workspaces.iterdir())


class Logged(Environment):
    def __init__(self):
        self.log = []

    async def open(self, stack):
        self.log.append("open")
        stack.callback(self.log.append, "close")

    async def lease(self, context):
        log = self.log

        class Own(Lease):
            async def release(self, ending):
                await asyncio.sleep(0.001)
                log.append(ending)
                raise OSError("the cleanup failed")

        return Own(Path(os.environ["TMPDIR"]), {"for": context.prompt})


async def test_a_users_environment_hears_each_ending_and_its_failure_hides_nothing(caplog):
    own = Logged()
    record = await end_in_each_way(environment=own)
    assert record.metadata["environment"] == {"for": "success"}
    assert own.log == [word for ending in ("success", "failure", "aborted") for word in ("open", ending, "close")]
    assert caplog.text.count("the cleanup failed") == 3


async def test_a_job_opens_its_environment_once(tmp_path):
    own = Logged()
    await run_job(["a", "b"], tmp_path / "out.jsonl", marks, environment=own)
    assert own.log == ["open", "success", "success", "close"]


async def test_a_job_is_not_continued_in_another_environment(tmp_path):
    await run_job(["a"], tmp_path / "out.jsonl", ChatPipeline("mock:demo"))
    with pytest.raises(ConfigError, match="environment: not set, now 'filesystem'"):
        await run_job(["a", "b"], tmp_path / "out.jsonl", ChatPipeline("mock:demo"), environment="filesystem")


async def test_a_job_is_not_continued_from_another_seed(tmp_path, seed):
    await run_job(["a"], tmp_path / "out.jsonl", marks, environment="filesystem", workspace_from=seed)
    with pytest.raises(ConfigError, match="workspace_from"):
        await run_job(["a", "b"], tmp_path / "out.jsonl", marks, environment="filesystem", workspace_from=seed / "sub")


async def test_a_jobs_own_files_are_not_copied_with_the_seed(seed, workspaces):
    options = {"environment": "filesystem", "workspace_from": seed, "retain": "always", "on_failure": "skip"}
    for prompts in (["failure", "a"], ["failure", "a", "b"]):
        await run_job(prompts, seed / "out.jsonl", marks, **options)
    assert {file.name for file in workspaces.glob("*/workspace/*")} == {"failure", "a", "b", "sub"}


async def test_a_dry_run_checks_the_environment(tmp_path):
    with pytest.raises(ConfigError, match="is not a folder"):
        await preview_job(["a"], tmp_path / "out", marks, environment="filesystem", workspace_from=tmp_path / "none")


async def test_an_environment_can_be_pickled(seed):
    copied = pickle.loads(pickle.dumps(get_environment("filesystem", workspace_from=seed, retain="always")))
    path = (await marks.run("a", environment=copied)).metadata["environment"]["path"]
    assert Path(path, "sub", "note.txt").exists()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"environment": "docker"}, "environment"),
        ({"retain": "always"}, "need --environment filesystem or sandbox"),
        ({"environment": "filesystem", "retain": "sometimes"}, "retain"),
        ({"environment": "filesystem", "retain": ["never", "failure"]}, "never cannot"),
        ({"environment": "filesystem", "sandbox_network": "none"}, "need --environment sandbox"),
        ({"environment": "filesystem", "workspace_from": "no-such-folder"}, "is not a folder"),
        ({"environment": "filesystem", "workspace_from": "/"}, "set TMPDIR elsewhere"),
        ({"environment": Logged(), "retain": "always"}, "has its own settings"),
        ({"environment": "sandbox"}, "--environment filesystem .* unconfined"),
        ({"retian": "always"}, "did you mean 'retain'"),
    ],
)
async def test_a_wrong_setting_or_a_missing_bubblewrap_is_refused(options, said, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match=said):
        await marks.run("a", **options)
