import asyncio
import io
import os
import sys
from contextlib import aclosing
from pathlib import Path

import pytest

from streamflow.errors import ConfigError
from streamflow.jobs.inputs import InputOptions, read_prompts
from streamflow.jobs.rows import InputError
from tests.inputs.reading import asked, read

ROWS = 20_000


@pytest.fixture
def large(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"prompt": "a prompt of some length"}\n' * ROWS)
    return path


@pytest.fixture
def fifo(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    return path


def is_open(path):
    return any(os.path.realpath(link) == str(path) for link in Path("/proc/self/fd").iterdir())


async def test_the_total_is_estimated_and_then_known_and_a_file_reads_again(large):
    reader = read_prompts(large)
    assert (reader.path, reader.total) == (large, None)
    async with aclosing(aiter(reader)) as prompts:
        await anext(prompts)
        assert reader.total == pytest.approx(ROWS, rel=0.01)
        assert is_open(large)
    assert not is_open(large)
    assert len([prompt async for prompt in reader]) == reader.total == ROWS


@pytest.mark.parametrize("change", [lambda path: os.truncate(path, 99), os.unlink, lambda path: os.utime(path, (1, 1))])
async def test_a_file_that_changes_while_it_is_read_is_refused(large, change):
    async with aclosing(aiter(read_prompts(large))) as prompts:
        await anext(prompts)
        change(large)
        with pytest.raises(InputError, match="changed while it was being read"):
            async for prompt in prompts:
                assert prompt.error is None


@pytest.mark.parametrize(("name", "message"), [("absent.jsonl", "No such file"), ("", "holds no file")])
async def test_what_is_no_file_is_refused(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        await read(tmp_path / name)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (b'{"prompt": "a"}\n{"pro', b'mpt": "b"}\n'),
        (b'id,prompt\r\n1,a\r\n2,"', b'b"\r\n'),
        (b'[{"prompt": "a"},\n', b'{"prompt": "b"}'),
        (b"a\n", b"b\n"),
        (b'{"messages": [{"role": "user", "content": "a"}]}\n', b'{"prompt": "b"}\n'),
    ],
)
async def test_a_row_that_has_arrived_on_a_pipe_is_not_held_back(fifo, first, second):
    with io.FileIO(fifo, "r+") as pipe:
        async with aclosing(aiter(reader := read_prompts(fifo))) as prompts:
            for data, text in (first, "a"), (second, "b"):
                pipe.write(data)
                assert (await anext(prompts)).turns == (text,)
    assert reader.total is None
    with pytest.raises(InputError, match="read already"):
        aiter(reader)


async def test_a_silent_pipe_can_be_cancelled(fifo):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(read(fifo), 0.05)
    assert not is_open(fifo)


async def test_standard_input():
    code = """if True:
        import asyncio
        from streamflow.jobs.inputs import InputOptions, read_prompts
        async def main():
            print([(p.source, *p.turns) async for p in read_prompts("-", InputOptions(limit=1))])
        asyncio.run(main())"""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", code, stdin=pipe, stdout=pipe)
    process.stdin.write(b"id,prompt\n1,a\n")
    assert await process.stdout.read() == b"[('<stdin>', 'a')]\n"
    assert await process.wait() == 0
    process.stdin.close()


async def test_iterables_are_read_no_further_than_the_limit_and_closed():
    events = []

    def plain():
        try:
            yield from ["a", 7, {"prompt": "b"}]
            events.append("read too far")
        finally:
            events.append("closed")

    async def asynchronous():
        try:
            for value in ["a", 7, {"prompt": "b"}]:
                yield value
            events.append("read too far")
        finally:
            events.append("closed")

    sources = [plain(), asynchronous()]
    for source in sources:
        assert asked(await read(source, limit=3)) == ["a", None, "b"]
    assert events == ["closed", "closed"]


def test_the_total_of_a_list_is_known():
    assert read_prompts(["a"] * 5).total == 5
    assert read_prompts(["a"] * 5, InputOptions(limit=2)).total == 2


async def test_an_iterable_with_no_prompt_column_is_refused():
    with pytest.raises(InputError, match="'question'"):
        await read([{"question": "a"}])


@pytest.mark.parametrize("source", [{"prompt": "a"}, b"a.jsonl", io.StringIO("a"), 7])
def test_what_iterates_as_something_else_is_refused(source):
    with pytest.raises(ConfigError, match="a path or an iterable"):
        read_prompts(source)


async def test_images_are_read_only_a_few_rows_ahead(tmp_path):
    (image := tmp_path / "a.png").write_bytes(b"\x89PNG")
    (path := tmp_path / "a.jsonl").write_text('{"prompt": "a", "images": "a.png"}\n' * 20)
    async with aclosing(aiter(read_prompts(path))) as prompts:
        await anext(prompts)
        image.unlink()
        assert sum([prompt.error is None async for prompt in prompts]) < 5
