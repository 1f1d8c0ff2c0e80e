"""A journal that is damaged, stale or read-only: no wrong dataset leaves, and no sound row is bought again."""

import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from streamflow import AbortedError, CancelToken, ConflictError, as_pipeline, export_dataset
from streamflow.testing import ScriptedModel
from tests.formats.test_format_1 import unpack
from tests.jobs.support import numbered, read, until
from tests.jobs.test_resume import stop_after

ROWS = [{"prompt": f"p{i}", "tag": f"t{i}"} for i in range(300)]


def not_p7(record):
    return not record.answer.startswith("p7#")


def alter(path, old, new):
    content = path.read_bytes()
    assert old in content
    path.write_bytes(content.replace(old, new))


async def rebuilt(desk, **options):
    """Run the job, and once more if it has repaired the journal. Returns whether it had to."""
    try:
        await desk.run(**options)
    except ConflictError as error:
        if "has been repaired" not in str(error):
            raise
        await desk.run(**options)
        return True
    return False


async def test_one_altered_letter_costs_one_row_and_the_damaged_file_is_kept(desk):
    await desk.run(ROWS, concurrency=1)
    before, answers = desk.out.read_bytes(), desk.answers
    alter(desk.journal, b"p150#151", b"p150#951")
    with pytest.raises(ConflictError, match="repaired, with 299 sound answers"):
        await desk.run()
    assert desk.out.read_bytes() == before
    assert b"p150#951" in (desk.folder / "out.jsonl.journal.damaged").read_bytes()
    await desk.run()
    assert desk.answers == [*answers[:150], "p150#301", *answers[151:]]


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE places SET result = result + 1 WHERE position = 5",
        "UPDATE places SET status = 2, result = NULL WHERE position = 5",
        'UPDATE places SET input = CAST(\'{"tag":"t6"}\' AS BLOB) WHERE position = 5',
        "UPDATE places SET problem = NULL WHERE position = 7",
        "UPDATE places SET answer = 1, result = 1 WHERE position = 5",
    ],
)
async def test_an_entry_that_points_elsewhere_is_found(desk, statement):
    await desk.run(ROWS[:10], validators=[not_p7], concurrency=1)
    with closing(sqlite3.connect(desk.journal)) as db, db:
        db.execute(statement)
    assert await rebuilt(desk, validators=[not_p7])
    assert (desk.asked, len(desk.bought)) == ([f"p{i}" for i in range(10) if i != 7], 11)
    assert [row["metadata"]["input"]["tag"][1:] for row in desk.rows] == [asked[1:] for asked in desk.asked]


def cut(content, dice):
    return content[: -dice.choice([1, 100, 5000, 20_000])]


def flip(content, dice):
    while not content[at := dice.randrange(len(content))]:  # most of the zeros are unused
        pass
    return content[:at] + bytes([content[at] ^ 1 << dice.randrange(8)]) + content[at + 1 :]


def flip_in_a_page_header(content, dice):
    at = dice.randrange(1, len(content) // 16384) * 16384 + dice.randrange(24)
    return content[:at] + bytes([content[at] ^ 1 << dice.randrange(8)]) + content[at + 1 :]


def blank(content, dice):
    at = dice.randrange(2, len(content) // 4096) * 4096
    return content[:at] + bytes(4096) + content[at + 4096 :]


@pytest.mark.parametrize(
    ("damage", "tries"),
    [
        (flip, 4),
        *(pytest.param(each, 60, marks=pytest.mark.full) for each in (cut, flip, flip_in_a_page_header, blank)),
    ],
)
async def test_any_damage_gives_the_right_dataset_or_a_refusal(desk, damage, tries):
    await desk.run(ROWS, validators=[not_p7])
    sound, dice, noticed = desk.journal.read_bytes(), random.Random(tries), 0
    answers = dict(zip(desk.asked, desk.answers, strict=True))
    for _ in range(tries):
        desk.journal.write_bytes(damage(sound, dice))
        for file in (desk.out, desk.partial):
            file.unlink(missing_ok=True)
        bought = len(desk.bought)
        try:
            noticed += await rebuilt(desk, validators=[not_p7])
        except ConflictError as error:
            assert ("move it away" in str(error), desk.out.exists()) == (True, False)
            noticed += 1
            continue
        again = set(desk.bought[bought:])
        assert desk.asked == list(answers)
        assert [row["metadata"]["input"]["tag"][1:] for row in desk.rows] == [asked[1:] for asked in answers]
        asked = dict(zip(desk.asked, desk.answers, strict=True))
        assert all(asked[prompt] == answer for prompt, answer in answers.items() if prompt not in again)
        assert [error["index"] for error in read(desk.errors)] == [7]
    assert noticed


async def test_a_file_that_is_cut_short_keeps_all_but_its_last_rows(desk):
    await desk.run(numbered(1000))
    os.truncate(desk.journal, desk.journal.stat().st_size - 20_000)
    assert await rebuilt(desk)
    assert desk.asked == numbered(1000)
    assert len(desk.bought) - 1000 < 500


async def test_a_damaged_call_is_bought_again_and_never_replayed(desk):
    model = ScriptedModel(lambda request: f"reply {len(model.requests)}")

    @as_pipeline("two", model)
    async def two(context):
        texts = [(await context.model.generate(each)).text for each in ("first", "second")]
        return [{"role": "assistant", "content": " and ".join(texts)}]

    await desk.run(["a"], two)
    alter(desk.journal, b'"reply 2"', b'"reply 9"')
    two.name = "renamed"
    await desk.run(["a"], two, rerun=True)
    assert desk.answers == ["reply 1 and reply 3"]


async def test_an_export_from_a_damaged_journal_is_refused(desk):
    await stop_after(desk, 3, numbered(5))
    alter(desk.journal, b"p1#2", b"p1#3")
    with pytest.raises(ConflictError, match="is damaged"):
        await export_dataset(desk.out, desk.folder / "exported.jsonl", format="trl")
    assert not (desk.folder / "exported.jsonl").exists()


async def test_the_main_file_alone_holds_every_committed_row(desk):
    async def copy_when_saved():
        await until(lambda: desk.partial.exists() and desk.partial.read_bytes().count(b"\n") == 5)
        subprocess.run(["cp", desk.journal, desk.folder / "copy"], check=True)

    desk.before_answer = lambda prompt: prompt == "p5" and copy_when_saved()
    await desk.run(numbered(6), concurrency=1)
    desk.before_answer = None
    desk.out.unlink()
    (desk.folder / "copy").replace(desk.journal)
    await desk.run()
    assert desk.bought[6:] == ["p5"]


async def test_a_journal_that_is_behind_its_partial_file_is_refused(desk):
    await stop_after(desk, 2, numbered(10))
    older = desk.journal.read_bytes()

    token = CancelToken()

    async def stop_at_the_last(prompt):
        if prompt == "p9":
            await until(lambda: desk.partial.exists() and desk.partial.read_bytes().count(b"\n") == 9)
            token.cancel()

    desk.before_answer = stop_at_the_last
    with pytest.raises(AbortedError):
        await desk.run(concurrency=1, token=token)
    desk.before_answer = None
    desk.journal.write_bytes(older)
    with pytest.raises(ConflictError, match=r"older than out\.jsonl\.partial"):
        await desk.run()
    desk.partial.unlink()
    assert (await desk.run()).records == 10


async def test_no_shared_memory_is_used_which_network_file_systems_lack(desk):
    seen = set()
    desk.before_answer = lambda prompt: seen.update(desk.files())
    await desk.run(numbered(3))
    with closing(sqlite3.connect(desk.journal)) as db:
        assert db.execute("PRAGMA journal_mode").fetchone() == ("delete",)
    assert not [name for name in seen if name.endswith(("-wal", "-shm"))]


DIE_INSIDE_A_COMMIT = """
import os, sqlite3, sys
db = sqlite3.connect(sys.argv[1])
db.execute("PRAGMA cache_size = 1")
db.execute("UPDATE answers SET body = zeroblob(100000)")
os._exit(0)
"""


def in_read_only(folder, *arguments):
    """Run the command with `folder` mounted read-only, which holds for the superuser too."""
    script = 'mount --bind -o ro "$0" "$0" && exec "$@"'
    code = "from streamflow.cli import main; main()"
    command = ["unshare", "-rm", "sh", "-c", script, folder, sys.executable, "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.full
@pytest.mark.parametrize("state", ["finished", "killed", "format 1"])
async def test_inspect_and_export_work_in_a_read_only_folder(desk, tmp_path_factory, monkeypatch, state):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        pytest.skip("it needs a mount namespace")
    if state == "finished":
        await desk.run(numbered(19))
    elif state == "killed":
        await stop_after(desk, 19, numbered(40))
        subprocess.run([sys.executable, "-c", DIE_INSIDE_A_COMMIT, desk.journal], check=True)
        (desk.folder / ".out.jsonl.journal.lock").touch()
    else:
        monkeypatch.chdir(desk.folder)
        unpack("killed")
    inspected = in_read_only(desk.folder, "inspect", desk.out, "--json")
    assert inspected.returncode == 0, inspected.stderr
    summary = json.loads(inspected.stdout)
    assert (summary["accepted"], summary["state"]) == (19, "finished" if state == "finished" else "stopped")
    exported = tmp_path_factory.mktemp("elsewhere") / "exported.jsonl"
    in_read_only(desk.folder, "export", desk.out, "--format", "trl", "-o", exported)
    assert len(read(exported)) == 19
    refused = in_read_only(desk.folder, "export", desk.out, "--format", "trl", "-o", desk.folder / "exported.jsonl")
    assert (refused.returncode > 0, "Traceback" in refused.stderr) == (True, False), refused.stderr
