import asyncio
import os
import sqlite3
from contextlib import closing

import pytest
from msgspec.structs import replace

from streamflow import (
    AbortedError,
    CancelToken,
    ChatPipeline,
    ConflictError,
    InputError,
    ProviderError,
    RowsFailedError,
    run_job,
)
from tests.jobs.support import failing, numbered, read, until


class Spy:
    def before_run(self, context):
        pass


async def stop_after(desk, count, prompts, **options):
    drain = CancelToken()
    count += len(desk.bought)
    desk.before_answer = lambda prompt: len(desk.bought) + 1 >= count and drain.cancel()
    with pytest.raises(AbortedError):
        await desk.run(prompts, concurrency=1, drain=drain, **options)
    desk.before_answer = None


async def test_a_stopped_job_goes_on_where_it_was(desk):
    await stop_after(desk, 1, ["A", "B", "C"])
    await desk.run()
    assert desk.answers == ["A#1", "B#2", "C#3"]


async def test_a_finished_job_sends_nothing_and_gives_the_same_bytes(desk):
    first = await desk.run(numbered(600))
    written = desk.out.read_bytes()
    desk.out.unlink()
    assert replace(await desk.run(), calls=first.calls) == first
    assert (desk.out.read_bytes(), len(desk.bought)) == (written, 600)


async def test_a_cancelled_task_saves_what_had_finished(desk):
    desk.before_answer = lambda prompt: asyncio.sleep(60 if prompt == "p0" else 0)
    seen = []
    task = asyncio.create_task(desk.run(numbered(10), on_progress=seen.append))
    await until(lambda: seen and seen[-1].completed == 9)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    desk.before_answer = None
    await desk.run()
    assert (desk.asked, len(desk.bought)) == (numbered(10), 10)


async def test_only_new_and_changed_rows_are_bought_and_equal_prompts_keep_their_own_answers(desk):
    await desk.run(["a", "b", "a", "c"], concurrency=1)
    await desk.run(["new", "c", "a", "B", "a", "a"], concurrency=1)
    assert desk.answers == ["new#5", "c#4", "a#1", "B#6", "a#3", "a#7"]
    assert [row["metadata"]["index"] for row in desk.rows] == list(range(6))
    await desk.run(["b", "new", "c", "a", "B", "a", "a"])
    assert (desk.answers[0], len(desk.bought)) == ("b#2", 7)


async def test_a_row_that_moves_into_a_gap_is_not_bought_again(desk):
    token = CancelToken()
    desk.before_answer = lambda prompt: asyncio.sleep(60 if prompt == "a" else 0)
    with pytest.raises(AbortedError):
        await desk.run(["a", "b"], token=token, on_progress=lambda p: p.completed and token.cancel())
    desk.before_answer = None
    await desk.run(["b", "a"])
    assert desk.answers == ["b#1", "a#2"]


async def test_metadata_comes_from_the_present_input(desk):
    await desk.run([{"prompt": "a", "tag": 1}])
    await desk.run([{"prompt": "a", "tag": 2}])
    assert (desk.rows[0]["metadata"]["input"], desk.bought) == ({"tag": 2}, ["a"])


async def test_metadata_that_user_code_can_read_is_part_of_the_row(desk):
    await desk.run([{"prompt": "a", "x": 1, "y": 1}, {"prompt": "a", "x": 2}], concurrency=1)
    await desk.run(
        [{"prompt": "a", "x": 3}, {"y": 1, "x": 1, "prompt": "a"}], desk.pipeline(hooks=Spy()), allow_changes=True
    )
    assert desk.answers == ["a#3", "a#1"]


async def test_a_torn_partial_file_is_made_anew(desk):
    await stop_after(desk, 2, numbered(4))
    desk.partial.write_bytes(b'{"messages": [{"ro')
    await desk.run()
    assert (desk.asked, len(desk.bought)) == (numbered(4), 4)


async def test_changed_settings_are_named_and_refused_until_they_are_allowed(desk):
    await desk.run(["a"], desk.pipeline(parameters={"temperature": 0}))
    hotter = desk.pipeline(parameters={"temperature": 1})
    with pytest.raises(ConflictError, match=r"parameters\.temperature: 0, now 1"):
        await desk.run(["a", "b"], hotter)
    await desk.run(None, hotter, allow_changes=True)
    assert [row["metadata"]["parameters"]["temperature"] for row in desk.rows] == [0, 1]


async def test_settings_may_change_freely_until_something_is_bought(desk):
    desk.before_answer = failing(ProviderError("no such parameter"))
    await desk.run(["a"], desk.pipeline(parameters={"temprature": 1}), on_failure="skip")
    desk.before_answer = None
    assert (await desk.run(None, desk.pipeline(parameters={"temperature": 1}))).records == 1


async def test_a_shorter_input_commits_nothing_unless_allowed_and_loses_no_row(desk):
    await desk.run(numbered(3))
    with pytest.raises(ConflictError, match="2 rows, but it made 3"):
        await desk.run(numbered(2))
    assert len(desk.rows) == 3
    assert (await desk.run(allow_changes=True)).records == len(desk.rows) == 2
    await desk.run(numbered(3))
    assert len(desk.bought) == 3


async def test_failed_rows_run_again_only_when_asked_and_into_their_places(desk):
    desk.before_answer = failing(ProviderError("no"), "b")
    await desk.run(["a", "b", "c"], on_failure="skip")
    desk.before_answer = None
    with pytest.raises(RowsFailedError):
        await desk.run(["new", "a", "b", "c"])
    assert read(desk.errors)[0]["message"].endswith("prompts.jsonl:3: no")
    await desk.run(None, desk.pipeline(max_tokens=99), retry_failed=True)
    assert (desk.asked, len(desk.bought)) == (["new", "a", "b", "c"], 4)
    assert not desk.errors.exists()


async def test_overwrite_starts_afresh_but_continues_an_unfinished_job(desk):
    await desk.run(numbered(3))
    old = desk.out.read_bytes()
    await stop_after(desk, 2, None, overwrite=True)
    assert desk.out.read_bytes() == old
    await desk.run(overwrite=True)
    assert desk.answers == ["p0#4", "p1#5", "p2#6"]


async def test_overwrite_starts_an_unfinished_job_afresh_if_its_code_has_changed(desk):
    await stop_after(desk, 2, numbered(4))
    await desk.run(validators=[lambda _: True], overwrite=True)
    assert desk.bought[-4:] == desk.asked == numbered(4)


async def test_overwrite_removes_nothing_if_the_input_cannot_be_read(desk):
    await desk.run(["a"])
    with pytest.raises(InputError):
        await run_job(desk.folder / "typo.jsonl", desk.out, desk.pipeline(), overwrite=True)
    await desk.run()
    assert desk.bought == ["a"]


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.errors", "out.jsonl.partial", "out.jsonl.journal"])
async def test_a_file_of_the_users_is_not_touched(desk, name):
    (desk.folder / name).write_text("mine")
    with pytest.raises(ConflictError, match=name):
        await desk.run(["a"])
    assert ((desk.folder / name).read_text(), desk.files(), desk.bought) == ("mine", [name, "prompts.jsonl"], [])


async def test_an_edited_output_is_refused(desk):
    await desk.run(["a"])
    desk.out.write_text("corrected")
    with pytest.raises(ConflictError, match="was edited"):
        await desk.run(["a", "b"])
    assert desk.bought == ["a"]


async def test_an_output_that_appears_during_the_job_is_not_replaced(desk):
    desk.before_answer = lambda prompt: desk.out.write_text("mine")
    with pytest.raises(ConflictError, match="while the job ran"):
        await desk.run(["a"])
    assert desk.out.read_text() == "mine"


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.errors", "out.jsonl.partial", "link"])
async def test_the_input_may_not_be_one_of_the_jobs_files(desk, name):
    desk.prompts = desk.folder / name
    desk.write(["a"])
    if name == "link":
        desk.out.hardlink_to(desk.prompts)
    with pytest.raises(ConflictError, match="would be overwritten"):
        await desk.run(overwrite=True)


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
async def test_the_output_must_be_a_regular_file(desk, make):
    make(desk.out)
    with pytest.raises(ConflictError, match="not a regular file"):
        await desk.run(["a"], overwrite=True)


async def test_a_url_as_the_output_is_refused_and_not_taken_for_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConflictError, match="memory:// URLs cannot be written to"):
        await run_job(["a"], "memory://bucket/out.jsonl", ChatPipeline("mock:demo"))
    assert list(tmp_path.iterdir()) == []


async def test_a_second_job_on_the_same_output_is_refused(desk):
    async def compete(prompt):
        with pytest.raises(ConflictError, match="another job"):
            await desk.run(journal=desk.folder / "other.journal")

    desk.before_answer = compete
    assert (await desk.run(["a"])).records == 1


async def test_a_symlink_and_the_files_mode_survive(desk):
    real = desk.folder / "real"
    real.touch(0o600)
    desk.out.symlink_to(real)
    await desk.run(["a"], overwrite=True)
    assert (desk.out.is_symlink(), len(read(real))) == (True, 1)
    assert real.stat().st_mode & 0o777 == desk.journal.stat().st_mode & 0o777 == 0o600


async def test_a_journal_from_a_later_release_is_refused(desk):
    await desk.run(["a"])
    with closing(sqlite3.connect(desk.journal)) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(ConflictError, match="newer streamflow"):
        await desk.run(overwrite=True)
