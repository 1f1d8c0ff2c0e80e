"""Recorded traffic: a Mooncake trace of lengths and shared blocks, or the conversations of a job's dataset."""

import math
import random
import sqlite3
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from streamflow.atomic import beside
from streamflow.bench.options import WorkOptions
from streamflow.bench.prompts import BLOCK_TOKENS, Session, Shape, Step, passage, with_tag
from streamflow.datasets.dataset import Dataset, with_dataset
from streamflow.jobs.inputs import InputOptions, read_prompts
from streamflow.jobs.inputs.fields import to_tools
from streamflow.jobs.rows import InputError, Prompt
from streamflow.jobs.tables.formats import table_format
from streamflow.llm.messages import AssistantMessage, Message, ToolMessage, UserMessage
from streamflow.llm.request import estimate_message
from streamflow.llm.usage import Usage

_Tokens = Annotated[int, Meta(ge=0, le=10_000_000)]
_Milliseconds = Annotated[float, Meta(ge=0, le=1e15)]
_EXAMPLE = '{"timestamp": 3000, "input_length": 915, "output_length": 355, "hash_ids": [0, 480]}'


class _Line(Struct, tag_field="stored as"):
    """A request of a Mooncake trace. Equal ids are equal text."""

    timestamp: _Milliseconds
    input_length: _Tokens
    output_length: _Tokens
    hash_ids: list[int] | None = None


class _Row(Struct, tag_field="stored as"):
    """A conversation of a dataset, with what its metadata says of it."""

    messages: tuple[Message, ...]
    created_at: datetime
    duration_ms: _Milliseconds = 0
    tool_ms: _Milliseconds | None = None
    usage: Usage = Usage()
    tools: Any = None

    @property
    def began(self) -> float:
        return self.created_at.replace(tzinfo=self.created_at.tzinfo or UTC).timestamp()


_decode = msgspec.json.Decoder(_Line | _Row).decode


class Trace:
    """Checked and sorted in `store`, a temporary database, so that a trace of any length takes little memory."""

    sets_lengths = True

    def __init__(self, store: sqlite3.Connection, options: WorkOptions, seed: int) -> None:
        self.description: dict[str, Any] = {}
        self._store, self._shape, self._tagged = store, Shape(options, seed), not options.reuse_prompts
        self._replayed = False
        self._salt = random.SystemRandom().getrandbits(48)

    async def read(self, path: str, reading: InputOptions) -> None:
        """Read it all now, so that a bad line is found before anything is sent."""
        store, kinds, chance = self._store, set[type](), random.Random(self._shape.seed)
        store.execute("CREATE TABLE trace (at REAL, entry BLOB)")
        store.execute("CREATE INDEX in_order ON trace (at)")
        async with aclosing(_lines(path, reading)) as prompts:
            async for prompt in prompts:
                entry = _entry(prompt)
                kinds.add(type(entry))
                if len(kinds) > 1:
                    raise InputError(f"{prompt.place}: a trace holds lengths or conversations, not both")
                # A dataset has whole seconds, and its rows did not all start on them.
                at = entry.timestamp / 1000 if isinstance(entry, _Line) else entry.began + chance.random()
                store.execute("INSERT INTO trace VALUES (?, ?)", (at, msgspec.json.encode(entry)))
        if not kinds:
            raise InputError(f"{path} holds no requests to replay")
        kind = "dataset" if _Row in kinds else "trace"
        self.description = {"kind": kind, "source": path, "prompts": store.total_changes} | self._shape.description

    def stream(self, warming: bool, compared: bool) -> Iterator[Session]:
        """Only a lone endpoint's first measured pass has the text as written, unless prompts are to be reused."""
        chance = random.Random(self._shape.seed)
        while True:
            tagged = self._tagged and (warming or compared or self._replayed)
            self._replayed |= not warming
            self._salt += self._tagged
            salt, skipped, busy_until = self._salt, None, math.inf
            for at, stored in self._store.execute("SELECT at, entry FROM trace ORDER BY at, rowid"):
                skipped = at if skipped is None else skipped
                if isinstance(entry := _decode(stored), _Line):
                    yield replace(self._request(entry, salt, chance), at=at - skipped)
                    continue
                skipped += max(at - busy_until, 0)  # the job stood still, as before it was resumed
                ended = at + entry.duration_ms / 1000 + 1
                busy_until = ended if busy_until == math.inf else max(busy_until, ended)
                yield replace(self._conversation(entry, tagged, chance), at=at - skipped)

    def _request(self, line: _Line, salt: int, chance: random.Random) -> Session:
        text = passage(max(line.input_length, 1), (hash((salt, block)) for block in line.hash_ids or ()))
        return self._shape.session(Prompt((text[:-1],)), chance, max(line.output_length, 1))

    def _conversation(self, row: _Row, tagged: bool, chance: random.Random) -> Session:
        """A step for each reply. The row's output tokens are shared out by size, and its tools' time evenly."""
        prompt = Prompt(messages=row.messages, tools=to_tools(row.tools))
        messages = (with_tag(prompt) if tagged else prompt).messages
        replies = {place: each for place, each in enumerate(messages) if place and isinstance(each, AssistantMessage)}
        framing = estimate_message(UserMessage(""))
        sizes = {place: max(estimate_message(reply) - framing, 1) for place, reply in replies.items()}
        scale = (row.usage.completion_tokens or 0) / sum(sizes.values()) or 1
        after_tools = [place for place in replies if isinstance(messages[place - 1], ToolMessage)]
        steps, start = [], 0
        for place, reply in replies.items():
            if place in after_tools and row.tool_ms is not None:
                pause = row.tool_ms / 1000 / len(after_tools)
            else:
                pause = self._shape.think_time.draw(chance) if start else 0.0
            cap = self._shape.cap(chance, max(round(sizes[place] * scale), 1))
            steps.append(Step(messages[start:place], cap, pause, reply))
            start = place + 1
        return Session(prompt, steps)


async def _lines(path: str, reading: InputOptions) -> AsyncGenerator[Prompt, None]:
    """The lines of a trace. A job that wrote a table has its conversations in its journal."""
    with TemporaryDirectory() as folder:
        if table_format(Path(path)) and beside(Path(path), ".journal").is_file():
            records = Path(folder, f"{Path(path).name}.jsonl")
            await with_dataset(path, None, lambda dataset: _write_records(dataset, records))
            path = str(records)
        async with aclosing(aiter(read_prompts(path, reading, needs_prompt=False))) as prompts:
            async for prompt in prompts:
                yield prompt


def _write_records(dataset: Dataset, path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(line for _, line in dataset.rows(msgspec.Raw))


def _entry(prompt: Prompt) -> _Line | _Row:
    prompt.check()
    fields = {"_".join(key.lower().split()): value for key, value in prompt.metadata.items() if value not in (None, "")}
    try:
        if any(isinstance(message, AssistantMessage) for message in prompt.opening[1:]):
            row = msgspec.convert(fields | {"messages": ()}, _Row, strict=False)
            to_tools(row.tools)
            return replace(row, messages=tuple(prompt.opening))
        if "schema_version" in fields:
            problem = "this row of a job has no conversation to replay; measure the job's code with --pipeline"
            raise InputError(f"{prompt.place}: {problem}")
        if isinstance(ids := fields.get("hash_ids"), str):  # as a table has them
            fields["hash_ids"] = msgspec.json.decode(ids)
        line = msgspec.convert(fields, _Line, strict=False)
    except (ValueError, msgspec.MsgspecError) as error:
        problem = f"{error}; a trace has the rows of a job's dataset, or lines such as {_EXAMPLE}"
        raise InputError(f"{prompt.place}: {problem}") from None
    if (blocks := len(line.hash_ids or ())) > line.input_length // BLOCK_TOKENS + 1:
        problem = f"{blocks} hash_ids are too many for {line.input_length} tokens, as each stands for {BLOCK_TOKENS}"
        raise InputError(f"{prompt.place}: {problem}")
    return line
