import shutil

import pytest

from streamflow import ChatPipeline, merge_shards, run_job
from streamflow.datasets import DatasetError, inspect_dataset
from streamflow.errors import ConflictError
from streamflow.jobs.validators import unique_answers
from tests.datasets.samples import answers, graded, write
from tests.jobs.support import cli, numbered, read


@pytest.fixture
def make(tmp_path):
    """Runs a shard, rejecting some rows, and deletes the side files that are not to be kept."""

    async def make(shard, prompts=None, *, rejecting=(), keep=(), system=None, name=None, **options):
        out = tmp_path / (name or f"{shard.replace('/', 'of')}.jsonl")
        validators = [lambda record: record.metadata["index"] not in rejecting]
        pipeline = ChatPipeline("mock:echo", system=system)
        await run_job(prompts or numbered(10), out, pipeline, shard=shard, validators=validators, **options)
        for side in {"journal", "errors"}.difference(keep):
            out.with_name(f"{out.name}.{side}").unlink(missing_ok=True)
        return out

    return make


@pytest.fixture
def out(tmp_path):
    return tmp_path / "all.jsonl"


async def refused(shards, out, why, **options):
    out.write_text("old")
    with pytest.raises(DatasetError, match=why):
        await merge_shards(shards, out, **options)
    assert out.read_text() == "old"
    assert [path.name for path in out.parent.glob("all*")] == [out.name]


async def test_shards_in_any_order_give_the_rows_of_an_unsharded_job(make, out, tmp_path):
    result = await merge_shards([await make(f"{i}/3", samples=2) for i in (2, 0, 1)], out)
    await run_job(numbered(10), tmp_path / "whole.jsonl", ChatPipeline("mock:echo"), samples=2)
    assert (result.records, result.absent, result.errors_path) == (20, 0, None)
    for merged, whole in zip(read(out), read(tmp_path / "whole.jsonl"), strict=True):
        assert (merged["messages"], merged["metadata"].keys()) == (whole["messages"], whole["metadata"].keys())


@pytest.mark.parametrize("keep", ["errors", "journal"])
async def test_gaps_and_an_empty_shard_are_explained_by_either_side_file(make, out, keep):
    rejecting = (0, 1, 4, 7)
    result = await merge_shards([await make(f"{i}/3", rejecting=rejecting, keep=[keep]) for i in range(3)], out)
    assert [row["metadata"]["index"] for row in read(out)] == [2, 3, 5, 6, 8, 9]
    assert tuple(line["index"] for line in read(result.errors_path)) == rejecting
    assert (await inspect_dataset(out)).rejected == result.absent == 4


async def test_an_empty_file_proves_nothing(make, out):
    shards = [await make(f"{i}/2") for i in range(2)]
    shards[1].write_bytes(b"")
    await refused(shards, out, r"shard 1/2 is missing; .*1of2.jsonl is empty", allow_gaps=True)


@pytest.mark.parametrize("lost", [0, 2, 4])
async def test_a_gap_that_no_side_file_explains_is_refused(make, out, lost):
    shards = [await make(f"{i}/2") for i in range(2)]
    lines = shards[1].read_bytes().splitlines(keepends=True)
    shards[1].write_bytes(b"".join(lines[:lost] + lines[lost + 1 :]))
    await refused(shards, out, f"1of2.jsonl lacks row {1 + 2 * lost},", allow_changes=True)
    assert (await merge_shards(shards, out, allow_gaps=True)).absent == 1


async def test_a_stale_errors_file_does_not_make_up_for_a_lost_row(make, out, tmp_path):
    await make("1/2", rejecting=(1,), keep=["errors"], name="earlier.jsonl")
    shards = [await make(f"{i}/2") for i in range(2)]
    (tmp_path / "earlier.jsonl.errors").rename(tmp_path / "1of2.jsonl.errors")
    shards[1].write_bytes(b"".join(shards[1].read_bytes().splitlines(keepends=True)[:-1]))
    await refused(shards, out, "row 1 is out of place")


async def test_a_shard_that_was_copied_with_crlf_merges_alike(make, out):
    shards = [await make(f"{i}/2") for i in range(2)]
    expected = (await merge_shards(shards, out)).path.read_bytes()
    shards[1].write_bytes(shards[1].read_bytes().replace(b"\n", b"\r\n").rstrip())
    assert (await merge_shards(shards, out)).path.read_bytes() == expected


async def test_shards_past_the_last_row_are_empty(make, out):
    assert (await merge_shards([await make(f"{i}/4", ["a", "b"]) for i in range(4)], out)).records == 2


async def test_missing_and_doubled_shards_are_named(make, out, tmp_path):
    shards = [await make(f"{i}/4") for i in range(4)]
    await refused(shards[:3], out, "shard 3/4 is missing")
    await refused(shards[1:3], out, "shards 0/4, 3/4 are missing")
    copy = shutil.copy(shards[1], tmp_path / "copy.jsonl")
    await refused([*shards, copy], out, r"shard 1/4 is given twice: .*1of4.jsonl and .*copy.jsonl")


@pytest.mark.parametrize(
    ("odd", "why"),
    [
        ({"shard": "0/2"}, "is shard 0/2, but .* is one of 3"),
        ({"prompts": numbered(11)}, "was made from another input"),
        ({"prompts": [*numbered(8), "edited in another shard's row", "p9"]}, "was made from another input"),
        ({"prompts": [{"prompt": each, "id": 1} for each in numbered(10)]}, "was made from another input"),
        ({"samples": 2}, "was made from another input"),
        ({"system": "Be brief."}, "was made with other settings"),
    ],
)
async def test_the_odd_one_out_is_named(make, out, odd, why):
    shards = [await make(**{"shard": "0/3", **odd}, name="odd.jsonl"), await make("1/3"), await make("2/3")]
    await refused(shards, out, f"odd.jsonl {why}")
    if "system" in odd:
        assert (await merge_shards(shards, out, allow_changes=True)).records == 10


async def test_shards_that_were_run_again_on_a_longer_input_belong_together(make, out):
    shards = [await make(f"{i}/2", keep=["journal"]) for i in range(2)]
    await make("0/2", numbered(13), keep=["journal"])
    await refused(shards, out, "another input")
    await make("1/2", numbered(13))
    assert (await merge_shards(shards, out)).records == 13


async def test_a_damaged_shard_is_refused(make, out):
    shards = [await make(f"{i}/2", keep=["journal"]) for i in range(2)]
    lines = shards[1].read_bytes().splitlines(keepends=True)
    for damaged, why in [
        (lines[:-1], "1of2.jsonl lacks row 9"),
        ([*lines[:-1], lines[-1][:50]], "1of2.jsonl:5: not a row"),
        (lines + lines, "1of2.jsonl was edited .* row 1 is out of place"),
    ]:
        shards[1].write_bytes(b"".join(damaged))
        await refused(shards, out, why)


async def test_what_is_no_finished_shard_is_refused(make, out, tmp_path):
    def breaking():
        yield from numbered(600)
        raise OSError

    good = await make("0/2")
    with pytest.raises(OSError):
        await make("1/2", breaking())
    await refused([good, tmp_path / "1of2.jsonl"], out, "1of2.jsonl is not finished")
    await refused([good, tmp_path / "1of2.jsonl.journal"], out, "is a side file")
    await run_job(["a"], tmp_path / "plain.jsonl", ChatPipeline("mock:echo"))
    await refused([good, tmp_path / "plain.jsonl"], out, "plain.jsonl is not a shard")
    with pytest.raises(ConflictError, match="is one of the shards"):
        await merge_shards([good, other := await make("1/2", name="other.jsonl")], other)


async def test_the_command_merges_or_exits_2(make, out):
    shards = [str(await make(f"{i}/2", rejecting=(3,), keep=["errors"])) for i in range(2)]
    code, _, said = await cli(["merge", *shards, "-o", str(out)])
    assert (code, len(read(out))) == (0, 9)
    assert "Wrote 9 of 10 rows" in said
    assert await cli(["merge", shards[0], "-o", str(out)]) == (2, "", "streamflow: shard 1/2 is missing\n")


async def test_the_parts_of_a_row_stay_together(tmp_path):
    paths = [tmp_path / f"{n}.jsonl" for n in range(2)]
    for n, path in enumerate(paths):
        await run_job(["7 7 1 9", "2", "6 5"], path, answers, validators=[graded, unique_answers], shard=f"{n}/2")
    merged = await merge_shards(paths, tmp_path / "all.jsonl")
    places = [(row["metadata"]["index"], row["metadata"]["part"]) for row in read(merged.path)]
    assert (places, merged.absent) == ([(0, 0), (0, 3), (2, 0), (2, 1)], 1)
    write(paths[0], [row for row in read(paths[0]) if row["metadata"]["part"] or not row["metadata"]["index"]])
    with pytest.raises(DatasetError, match="lacks row 2"):
        await merge_shards(paths, tmp_path / "all.jsonl")
