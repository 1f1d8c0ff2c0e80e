"""Several files, globs, folders and frames."""

import bz2
import gzip
from datetime import date

import pytest

from streamflow.errors import ConfigError
from streamflow.jobs.inputs import InputFiles, read_prompts
from streamflow.jobs.rows import InputError
from tests.inputs.reading import asked, read


@pytest.fixture
def folder(tmp_path):
    files = {
        "b.csv": b"id,prompt\n1,b\n2,\n",
        "a.csv.gz": gzip.compress(b"Prompt;id\na;1\n"),
        "more/c[1].csv": b"prompt\nc\n",
        "README.md": b"No prompt.",
        ".hidden.csv": b"prompt\nhidden\n",
        "~$b.csv": b"\0",
        "out.csv": b"prompt\nan answer\n",
        "out.csv.errors": b"{}",
    }
    (tmp_path / "more").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    return tmp_path


@pytest.mark.parametrize("pattern", ["", "**/*.csv*"])
async def test_a_folder_or_a_glob_gives_its_files_in_sorted_order_without_the_output(folder, pattern):
    reader = read_prompts(folder / pattern, output=folder / "out.csv")
    prompts = [prompt async for prompt in reader]
    assert asked(prompts) == ["a", "b", None, "c"]
    assert str(prompts[2].error).startswith(f"{folder / 'b.csv'}:3: ")
    assert (reader.total, reader.describe()) == (4, "Reading 3 files: the prompt from 'Prompt'; passed on: 'id'")


async def test_named_files_are_read_once_each_in_the_order_given(folder):
    names = [folder / "more/c[1].csv", folder / "a.csv.gz", folder / "more"]
    assert asked(await read(names)) == asked(await read(InputFiles(*map(str, names)))) == ["c", "a"]
    assert asked(await read(names, limit=1)) == ["c"]
    with pytest.raises(ConfigError, match=r"InputFiles\(\*names\)"):
        read_prompts([str(name) for name in names[:2]])


async def test_a_missing_file_is_found_before_the_first_row(folder):
    with pytest.raises(InputError, match=r"gone\.csv cannot be read: No such file"):
        await anext(aiter(read_prompts([folder / "b.csv", folder / "gone.csv"])))
    with pytest.raises(InputError, match="matches no file"):
        await read(folder / "*.tsv")


async def test_a_folder_of_several_formats_needs_a_choice(folder):
    (folder / "LICENSE.txt").write_text("All rights reserved")
    with pytest.raises(InputError, match=r"several formats \('csv', 'text'\); choose with --format"):
        await read(folder)
    assert asked(await read(folder, format="text")) == ["All rights reserved"]


async def test_images_are_beside_their_own_file(tmp_path):
    for name, image in {"a": b"\x89PNG", "b": b"GIF89a"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "image").write_bytes(image)
        (tmp_path / name / "rows.jsonl").write_text('{"prompt": "What?", "images": "image"}')
    assert [turn[1].image_url.url[:14] for turn in asked(await read(tmp_path))] == ["data:image/png", "data:image/gif"]


COLUMNS = {"Prompt": ["a", None, "c"], "n": [1, None, 3], "day": [date(2024, 1, 2)] * 3, "tags": [["x"], [], None]}


def frame_of(kind):
    import pyarrow

    table = pyarrow.table(COLUMNS)
    if kind == "pandas":
        return table.to_pandas(integer_object_nulls=True)
    if kind == "polars":
        return pytest.importorskip("polars").DataFrame(COLUMNS)
    if kind == "datasets":
        return pytest.importorskip("datasets").Dataset(table).select([2, 1, 0]).select([2, 1, 0])
    return table if kind == "arrow" else table.to_reader()


@pytest.mark.full
@pytest.mark.parametrize("kind", ["pandas", "polars", "datasets", "arrow", "stream"])
async def test_a_frame(kind):
    first, empty, last = await read(frame_of(kind))
    assert (first.turns, first.metadata) == (("a",), {"n": 1, "day": "2024-01-02", "tags": ["x"]})
    assert (str(empty.error), last.metadata["tags"]) == ("<prompts>:2: the prompt is empty", None)


@pytest.mark.full
async def test_a_pandas_frame_keeps_a_named_index_and_mixed_values():
    import pandas

    frame = pandas.DataFrame({"id": [7, 8], "prompt": ["a", "b"], 0: [1, "x"], "d": [{"k": 1}, {"l": 2}]})
    assert [prompt.metadata for prompt in await read(frame.set_index("id"))] == [
        {"id": 7, "0": 1, "d": {"k": 1}},
        {"id": 8, "0": "x", "d": {"l": 2}},
    ]
    assert asked(await read(frame["prompt"])) == ["a", "b"]
    with pytest.raises(InputError, match="two columns are named 'id'"):
        await read(frame[["id", "id", "prompt"]])


async def test_a_folder_is_read_once_though_links_lead_to_it(tmp_path):
    (tmp_path / "v2").mkdir()
    (tmp_path / "v2" / "a.csv").write_text("prompt\na\n")
    (tmp_path / "latest").symlink_to("v2")
    (tmp_path / "v2" / "top").symlink_to("..")
    assert [prompt.source for prompt in await read(tmp_path)] == [str(tmp_path / "v2" / "a.csv")]


async def test_a_folders_shard_in_another_compression_is_not_passed_over(tmp_path):
    (tmp_path / "a.jsonl").write_text('"a"\n')
    (tmp_path / "b.jsonl.bz2").write_bytes(bz2.compress(b'"b"\n', 1))
    with pytest.raises(InputError, match="bz2 is compressed with bzip2"):
        await read(tmp_path)
