"""Fuzzes the readers of prompt files, and `inspect`, `export` and `merge`.

    python -m fuzz.readers -max_total_time=30

A sound file is damaged and read. Only streamflow's own errors may escape, and no row may vanish without one.
"""

import asyncio
import csv
import gzip
import io
import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import atheris
import pyarrow
import pyarrow.parquet

with atheris.instrument_imports(include=["streamflow.jobs.inputs", "streamflow.jobs.tables", "streamflow.datasets"]):
    from streamflow.datasets import export_dataset, inspect_dataset, merge_shards, read_row
    from streamflow.jobs.inputs import InputOptions, arrow_rows, formats, read_prompts, sheet_rows  # noqa: F401
    from streamflow.jobs.tables import write
    from streamflow.jobs.tables.write import Results

from fuzz.harness import Choices, damaged, pick, run, several
from streamflow.errors import StreamflowError
from streamflow.jobs.rows import InputError, Prompt
from tests.datasets.samples import PLAIN, WITH_IMAGE, WITH_TOOLS
from tests.inputs.spreadsheets import ods, xlsx

PIECES = [*"\"',;|\t \n\r[]{}\\:#\0\x1a\ufeff\u2028é😀", '""', "```", "sep=;", "prompt", "NaN", "1e999", "\\ud800"]
NOISE = [piece.encode() for piece in PIECES] + [b"\xff", b"\xff\xfe", b"\xc3", b"\x1f\x8b"]
USAGE = {"prompt_tokens": 3, "completion_tokens": 5, "cost_usd": 0.01}
FIGURES = [7] * 12 + [0, -1, 2**53, 2**53 + 2, 2**64, 10**400, 1e308, 5e-324, 1e-9, 7.000000000000001]
SHARD = {"count": 2, "rows": 5, "input": "i", "settings": "s"}
FAILURE = {"index": 4, "line": 5, "status": "failed", "code": "c", "message": "m", "metadata": {"usage": USAGE}}
TOOL = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {"a": {"type": "string"}}}}
SPEAKERS = {"human": "a", "function_call": '{"name": "f", "arguments": {}}', "observation": "b", "gpt": "c"}
LAYOUTS = [
    {"conversations": [{"from": who, "value": text} for who, text in SPEAKERS.items()], "tools": [TOOL]},
    {"instruction": "a", "input": "b", "history": [["c", "d"]], "tools": json.dumps([TOOL])},
    {"custom_id": "a", "body": {"messages": [{"role": "user", "content": "a"}], "tools": [{"function": TOOL}], "n": 1}},
    {"prompt": [{"role": "user", "content": "a"}], "messages": [{"role": "user", "content": "b"}]},
]

Rows = list[dict[str, str]]


def table(rows: Rows, delimiter: str) -> bytes:
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def parquet(rows: Rows) -> bytes:
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO(), row_group_size=2)
    return file.getvalue()


def json_lines(rows: list) -> bytes:
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


WRITERS: dict[str, Callable[[Rows], bytes]] = {
    "jsonl": json_lines,
    "json": lambda rows: json.dumps(rows, indent=1).encode(),
    "wrapped.json": lambda rows: json.dumps({"version": 1, "data": rows}, indent=1).encode(),
    "csv": lambda rows: table(rows, ","),
    "tsv": lambda rows: table(rows, "\t"),
    "txt": lambda rows: "\n".join(row["prompt"] for row in rows).encode(),
    "parquet": parquet,
    "xlsx": lambda rows: xlsx({"Sheet": [list(rows[0]), *(list(row.values()) for row in rows)]}),
    "ods": lambda rows: ods([list(rows[0]), *([(cell, 1) for cell in row.values()] for row in rows)]),
}


def spliced(choices: Choices, data: bytes, *, overwrite: bool = False) -> bytes:
    """`data` with noise put in, or written over it."""
    for noise in several(choices, NOISE, 3):
        at = choices.ConsumeIntInRange(0, len(data))
        data = data[:at] + noise + data[at + len(noise) * overwrite :]
    return data


async def read(name: str, data: bytes, **options: object) -> list[Prompt]:
    (path := FOLDER / name).write_bytes(data)
    prompts = [prompt async for prompt in read_prompts(path, InputOptions.parse(options), keep_cells=True)]
    for prompt in prompts:  # a job writes all of these as UTF-8
        json.dumps([str(prompt.error), prompt.metadata, prompt.system], ensure_ascii=False).encode()
    return prompts


async def odd_text_is_kept(choices: Choices) -> None:
    suffix = pick(choices, ["jsonl", "json", "wrapped.json", "csv", "parquet"])
    texts = ["".join(several(choices, PIECES, 5)).replace("\r", "") for _ in range(6)]
    rows = [{"note": texts[n], "prompt": f"{texts[n + 3]}?"} for n in range(3)]
    prompts = await read(f"in.{suffix}", WRITERS[suffix](rows))
    assert [{**prompt.metadata, "prompt": "".join(prompt.turns)} for prompt in prompts] == rows, (rows, prompts)


async def a_csv_comes_back_as_it_was(choices: Choices) -> None:
    texts = ["".join(several(choices, PIECES, 5)) for _ in range(6)]
    rows = [{"note": texts[n], "prompt": f"{texts[n + 3]}?"} for n in range(3)]
    cells = [(index, prompt.cells) for index, prompt in enumerate(await read("in.csv", table(rows, ",")))]
    results = Results(lambda: [b'{"messages":[]}'] * len(cells), tuple, lambda: cells)
    write.write_table([results], file := io.BytesIO(), Path("out.csv"), exact=True)
    written = csv.DictReader(io.StringIO(file.getvalue().decode(), newline=""))
    assert [{"note": row["note"], "prompt": row["prompt"]} for row in written] == rows, (rows, file.getvalue())


@cache  # writing a sheet takes longer than reading it
def sound_file(suffix: str, endings: tuple[str, ...]) -> bytes:
    rows = [{"id": str(n), "prompt": f"ask{n} {ending}", "system": "Be brief."} for n, ending in enumerate(endings)]
    return WRITERS[suffix](rows)


async def damage_loses_no_row(choices: Choices) -> None:
    suffix = pick(choices, list(WRITERS))
    endings = tuple(pick(choices, ["a", "a, b", 'a "b"', "a\nb"]) for _ in range(4))
    binary = suffix in ("parquet", "xlsx", "ods")
    data = spliced(choices, sound_file(suffix, endings), overwrite=binary)
    packed = gzip.compress(data, mtime=0)
    saved = pick(choices, [data, data, packed, spliced(choices, packed, overwrite=True)])
    with suppress(StreamflowError):
        prompts = await read(pick(choices, [f"in.{suffix}", "in"]), saved)
        if any(prompt.error for prompt in prompts) or (saved != packed and saved != data):
            return
        if binary:
            assert len(prompts) == len(endings), (data, prompts)
        elif b"\0" not in data[:4] and not data.startswith(b"\xff\xfe"):  # which would make it UTF-16
            assert all(mark.decode() in repr(prompts) for mark in re.findall(rb"ask\d", data)), (data, prompts)


async def a_damaged_row_fails_alone(choices: Choices) -> None:
    row = pick(choices, [WITH_TOOLS, WITH_IMAGE]) | {
        "prompt": ["a", "b"],
        "system": "Be brief.",
        "images": ["http://a/b"],
    }
    rows = [{"prompt": "a"}, damaged(choices, damaged(choices, row)), {"prompt": "b"}]
    template = pick(choices, [None, "{{ prompt }}"])
    prompts = await read("in.jsonl", json_lines(rows), template=template, system_field="system")
    assert [prompt.line for prompt in prompts] == [1, 2, 3]


async def a_damaged_row_of_a_public_dataset_fails_alone(choices: Choices) -> None:
    rows = [{"prompt": "a"}, damaged(choices, damaged(choices, pick(choices, LAYOUTS))), {"prompt": "b"}]
    with suppress(InputError):  # what is ambiguous refuses the whole
        prompts = await read("in.jsonl", json_lines(rows), regenerate=pick(choices, [None, "last", "all"]))
        assert [prompt.line for prompt in prompts] == [1, 2, 3]


async def a_table_with_no_header_loses_no_row(choices: Choices) -> None:
    data = spliced(choices, b"".join(b"%d,ask%d\n" % (n, n) for n in range(4)))
    with suppress(StreamflowError):
        prompts = await read("in.csv", data, header_line=0, prompt_field="column_2", encoding="utf-8")
        if not any(prompt.error for prompt in prompts):
            assert all(mark.decode() in repr(prompts) for mark in re.findall(rb"ask\d", data)), (data, prompts)


def write_shards(choices: Choices) -> list[Path]:
    """Two shards of five rows, of which the last failed. One row is damaged."""
    rows: list = []
    for index, row in enumerate([WITH_TOOLS, PLAIN, WITH_IMAGE, WITH_TOOLS]):
        usage = USAGE | {pick(choices, list(USAGE)): pick(choices, FIGURES)}
        shard = {"index": index % 2, **SHARD}
        facts = {"index": index, "duration_ms": pick(choices, FIGURES), "usage": usage, "shard": shard}
        facts |= {"sample": index, "output": {"mark": pick(choices, FIGURES)}}
        rows.append(row | {"metadata": row["metadata"] | facts})
    rows.append(FAILURE)
    place = choices.ConsumeIntInRange(0, 4)
    rows[place] = damaged(choices, rows[place])
    files = {"0.jsonl": rows[0:4:2], "1.jsonl": rows[1:4:2], "0.jsonl.errors": rows[4:]}
    for name, held in files.items():
        data = json_lines(held)
        (FOLDER / name).write_bytes(spliced(choices, data) if choices.ConsumeIntInRange(0, 3) == 3 else data)
    return [FOLDER / "0.jsonl", FOLDER / "1.jsonl"]


async def inspect_counts_every_row(choices: Choices) -> None:
    path = write_shards(choices)[0]
    with suppress(StreamflowError):
        summary = await inspect_dataset(path, html=FOLDER / "page.html")
        assert (summary.accepted, summary.failed + summary.rejected) == (2, 1)
    with suppress(StreamflowError):
        await read_row(path, pick(choices, [0, 2, 4]))


async def export_accounts_for_every_row(choices: Choices) -> None:
    kind = pick(choices, ["trl", "openai", "sharegpt", "parquet"])
    with suppress(StreamflowError):
        result = await export_dataset(write_shards(choices)[0], FOLDER / "exported", format=kind)
        assert result.rows + sum(count for what, count in result.left_out.items() if "whole rows" in what) == 2


async def ranking_adds_no_row(choices: Choices) -> None:
    kind, score = pick(choices, ["trl", "dpo", "kto"]), pick(choices, [None, "mark"])
    with suppress(StreamflowError):
        result = await export_dataset(write_shards(choices)[0], FOLDER / "exported", format=kind, score=score, best=1)
        assert result.rows <= 2


async def a_table_has_every_row(choices: Choices) -> None:
    with suppress(StreamflowError):
        name = f"exported.{pick(choices, ['csv', 'parquet', 'xlsx'])}"
        assert (await export_dataset(write_shards(choices)[0], FOLDER / name, format="table")).rows == 3


async def merge_keeps_every_row(choices: Choices) -> None:
    with suppress(StreamflowError):
        result = await merge_shards(write_shards(choices), FOLDER / "merged")
        assert (result.records, result.absent) == (4, 1)
        assert result.errors_path is not None


OF_READERS = [
    odd_text_is_kept,
    a_csv_comes_back_as_it_was,
    damage_loses_no_row,
    a_damaged_row_fails_alone,
    a_damaged_row_of_a_public_dataset_fails_alone,
    a_table_with_no_header_loses_no_row,
]
OF_DATASETS = [
    a_table_has_every_row,
    inspect_counts_every_row,
    export_accounts_for_every_row,
    ranking_adds_no_row,
    merge_keeps_every_row,
]
CHECKS = OF_READERS * 3 + OF_DATASETS  # each of the latter takes three times as long
IN_MEMORY = Path("/dev/shm")  # where syncing a file costs nothing

if __name__ == "__main__":
    with TemporaryDirectory(dir=IN_MEMORY if IN_MEMORY.is_dir() else None) as folder, asyncio.Runner() as runner:
        FOLDER = Path(folder)
        run(lambda choices: runner.run(pick(choices, CHECKS)(choices)))
