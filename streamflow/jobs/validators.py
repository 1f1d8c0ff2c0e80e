"""Verdicts, and the validators that ship.

A validator is a function, sync or async, of a `Record`. It accepts by returning None, True or `accept(...)`, and
rejects by returning False, a reason, or `reject(...)`.
"""

import hashlib
import os
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, overload

import msgspec
from msgspec import Struct

from streamflow.errors import ConfigError
from streamflow.jobs.inputs import PromptReader, PromptSource, read_prompts
from streamflow.jobs.inputs.opening import listed
from streamflow.jobs.pipelines.records import FILLED_IN
from streamflow.jobs.rows import InputError, PlainRecord, Prompt, Reason
from streamflow.llm.answers import call_in_text
from streamflow.llm.messages import AssistantMessage, Message, Record, UserMessage, last_reply, text_of
from streamflow.llm.resource import logger

if TYPE_CHECKING:
    from streamflow.jobs.minhash import Probe

_RECORDED = FILLED_IN | {"model", "served_model", "provider", "request_id", "parameters", "tools", "stop_reason"}

T = TypeVar("T")
_LEAST_NEAR = 0.3
_EXAMPLES = 3
_ROUTINE = FILLED_IN | {"metadata", "part", "served_model", "provider", "request_id"}  # not worth suggesting as keys


class Verdict(Struct, frozen=True):
    """Accepts a record if `reason` is None. Either way, `metadata` is added to it."""

    reason: str | None = None
    metadata: dict[str, Any] = {}

    def __post_init__(self) -> None:
        if taken := _RECORDED.intersection(self.metadata):
            name = min(taken)
            raise ConfigError(f"a verdict cannot replace the record's {name!r}; use another key, such as judge_{name}")


Judgement = Verdict | str | bool | None

Validator = Callable[[Record], Judgement | Awaitable[Judgement]]


def accept(**metadata: Any) -> Verdict:
    """A validator's yes, which adds `metadata` to the record."""
    return Verdict(None, metadata)


def reject(reason: str, **metadata: Any) -> Verdict:
    """A validator's no, which keeps the row out of the dataset without failing it."""
    return Verdict(str(reason or "rejected with no reason"), metadata)


def answer_length(minimum: int = 0, maximum: int | None = None) -> Validator:
    """Reject an answer with fewer or more characters than this."""
    if minimum < 0 or (maximum is not None and maximum < minimum):
        raise ConfigError(f"no answer can have between {minimum} and {maximum} characters")

    def check_length(record: Record) -> str | None:
        length = len(record.answer)
        if length < minimum:
            return f"the answer has fewer than {minimum} characters"
        return f"the answer has more than {maximum} characters" if maximum is not None and length > maximum else None

    return check_length


def no_tool_call_in_text(record: Record) -> str | None:
    """Reject a transcript in which the model wrote a tool call as text instead of making it."""
    written = (message.content or "" for message in record.messages if isinstance(message, AssistantMessage))
    return "a tool call was written as answer text" if any(map(call_in_text, written)) else None


def no_repaired_calls(record: Record) -> str | None:
    """Reject a transcript that holds an invalid tool call, even if the model then put it right."""
    return "the transcript holds an invalid tool call" if record.metadata.get("invalid_calls") else None


class Duplicate(Struct, frozen=True):
    """A `row` that `distinct` dropped. `place` and `match` read as "row 7", "row 7 part 2" or "test.jsonl:31".

    `similarity` is an estimate, or None if the two are equal.
    """

    row: Any
    place: str
    match: str
    similarity: float | None


def distinct(
    key: str | Callable[[Any], object],
    near: float | None = None,
    against: PromptSource | None = None,
    *,
    on_drop: Callable[[Duplicate], object] | None = None,
) -> "Distinct":
    """Keep the first of the rows whose `key` is equal or, with `near`, at least that similar, from 0.3 to 1.

    `key` is "prompt", "answer", the name of a column, or a function of a row. Rows that match one in `against`, such
    as a test set, are dropped too. Give the result to `Flow.pipe`, or list it among a job's `validators`. Either way
    rows are judged in input order, and the same rows give the same result.
    """
    if not (callable(key) or (isinstance(key, str) and key)):
        raise ConfigError(f"distinct takes the name of a column or a function of a row, not {key!r}")
    if near is not None and (type(near) not in (int, float) or not _LEAST_NEAR <= near <= 1):
        raise ConfigError(f"near is a similarity from {_LEAST_NEAR} to 1, such as 0.8, not {near!r}")
    return Distinct(key, near, against, on_drop)


class Distinct(Struct, frozen=True, eq=False):
    """What `distinct` returns. It holds only the options, so each flow or job that uses it starts afresh."""

    key: str | Callable[[Any], object]
    near: float | None
    against: PromptSource | None
    on_drop: Callable[[Duplicate], object] | None

    @property
    def settings(self) -> dict[str, Any]:
        against = PurePath(self.against).name if isinstance(self.against, str | os.PathLike) else None
        return {"key": self.key if isinstance(self.key, str) else None, "near": self.near, "against": against}

    @property
    def user_code(self) -> list[object]:
        return [self.key] if callable(self.key) else []

    @overload
    def __call__(self, rows: AsyncIterable[T], /) -> AsyncIterator[T]: ...
    @overload
    def __call__(self, rows: Record, /) -> NoReturn: ...
    def __call__(self, rows: AsyncIterable[T] | Record, /) -> AsyncIterator[T]:
        if not isinstance(rows, AsyncIterable):
            raise ConfigError(
                "distinct and unique_answers compare each row with all earlier ones, so they cannot be called on one: "
                "list them among the validators themselves, as in validators=[unique_answers]"
            )
        return self._stage(rows)

    async def _stage(self, rows: AsyncIterable[T]) -> AsyncIterator[T]:
        seen = _Seen(self)
        await seen.read_against()
        count, dropped, examples = 0, 0, []
        try:
            async for row in rows:
                count += 1
                unreadable = isinstance(row, Prompt) and row.error is not None  # it goes on, to fail in its job
                if unreadable or (duplicate := seen.check(row, count - 1)) is None:
                    seen.keep()
                    yield row
                elif (dropped := dropped + 1) <= _EXAMPLES:
                    examples.append(f"{duplicate.place} has {seen.reason(duplicate)}")
        finally:
            if dropped:
                more = "; ..." * (dropped > _EXAMPLES)
                logger.warning("distinct dropped %s of %s rows: %s%s", dropped, count, "; ".join(examples), more)


unique_answers = distinct("answer")
"""Rejects an answer that an earlier accepted row has word for word."""


class DuplicateFilter:
    """Applies a job's `distinct` validators together, so that a row which one drops is no match for another."""

    def __init__(self, rules: Iterable[Distinct]) -> None:
        self._seen = [_Seen(rule) for rule in rules]

    async def prepare(self) -> None:
        for seen in self._seen:
            await seen.read_against()

    def __call__(self, record: Record) -> Reason | None:
        for seen in self._seen:
            if (duplicate := seen.check(record)) is not None:
                return Reason("duplicate", seen.reason(duplicate))
        for seen in self._seen:
            seen.keep()
        return None


class _Seen:
    """The rows that one use of a `Distinct` has kept: a digest and a place for each, and with `near` a signature."""

    def __init__(self, rule: Distinct) -> None:
        self._rule = rule
        self._equal: dict[bytes, str] = {}
        self._places: list[str] = []  # by their numbers in `_near`
        self._near = None
        if rule.near is not None:
            from streamflow.jobs.minhash import NearIndex

            self._near = NearIndex(rule.near)
        self._checked: tuple[bytes, str, Probe | None] | None = None

    async def read_against(self) -> None:
        """Add each row of `against`: its column of the key's name, or else its prompt."""
        source, key = self._rule.against, self._rule.key
        if source is None:
            return
        reader = source if isinstance(source, PromptReader) else read_prompts(source, needs_prompt=False)
        async with aclosing(aiter(reader)) as prompts:
            async for prompt in prompts:
                prompt.check()
                columns = _columns(prompt)
                name = key if isinstance(key, str) and key in columns else "prompt"
                if columns.get(name) is None:
                    raise InputError(
                        f"{prompt.place}: distinct finds no {name!r} to compare rows against, only {listed(columns)}; "
                        "name the column with against=read_prompts(FILE, InputOptions(prompt_field=NAME))"
                    )
                self._match(_as_text(columns[name]), prompt.place)
                self.keep()

    def check(self, row: object, number: int = 0) -> Duplicate | None:
        """What `row` repeats, if anything. A row with no place of its own goes by its `number`."""
        key, place = self._rule.key, _place(row, number)
        if callable(key):
            if (value := key(row)) is None:
                raise ConfigError(f"distinct's key function returned None for {place}")
        elif (value := (columns := _columns(row)).get(key)) is None:
            others = listed(name for name, each in columns.items() if each is not None and name not in _ROUTINE)
            raise ConfigError(f"distinct finds no {key!r} in {place}, which has {others or 'no columns'}")
        if (match := self._match(_as_text(value), place)) is None:
            return None
        self._checked = None
        duplicate = Duplicate(row, place, *match)
        if self._rule.on_drop is not None:
            self._rule.on_drop(duplicate)
        return duplicate

    def keep(self) -> None:
        """Remember the row that has just passed `check`."""
        if self._checked is None:
            return
        (digest, place, probe), self._checked = self._checked, None
        self._equal[digest] = place
        if self._near is not None and probe is not None:
            self._near.add(probe)
            self._places.append(place)

    def reason(self, duplicate: Duplicate) -> str:
        what = self._rule.key if isinstance(self._rule.key, str) else "key"
        if duplicate.similarity is None:
            return f"the same {what} as {duplicate.match}"
        return f"nearly the same {what} as {duplicate.match} (similarity {duplicate.similarity:.2f})"

    def _match(self, text: str, place: str) -> tuple[str, float | None] | None:
        digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=15).digest()
        if (earlier := self._equal.get(digest)) is not None:
            self._checked = None
            return earlier, None
        probe = self._near.search(text) if self._near else None
        self._checked = digest, place, probe
        return None if probe is None or probe.nearest is None else (self._places[probe.nearest], probe.similarity)


def _columns(row: object) -> Mapping[str, Any]:
    """All that a key can name in a row. What the row says itself hides what it was given."""
    if isinstance(row, str):
        return {"prompt": row}
    if isinstance(row, Prompt):
        return {**row.metadata, **_exchange([*row.messages, *map(UserMessage, row.turns)])}
    if isinstance(row, Record):
        return _recorded(row.metadata) | (row.fields if isinstance(row, PlainRecord) else _exchange(row.messages))
    if not isinstance(row, Mapping):
        raise ConfigError(f"distinct cannot look into a {type(row).__name__}; give it a function of the row as its key")
    if "messages" not in row and "metadata" not in row:
        return row
    try:
        said = _exchange(msgspec.convert(row.get("messages", []), list[Message]))
    except msgspec.ValidationError:  # a column of another meaning
        said = {}
    return {**_recorded(row.get("metadata")), **said, **row}


def _recorded(metadata: object) -> dict[str, Any]:
    """A record's metadata, with the input's columns and the fields of a structured answer."""
    if not isinstance(metadata, dict):
        return {}
    nested = (metadata.get("input"), metadata, metadata.get("output"))
    return {name: value for each in nested if isinstance(each, dict) for name, value in each.items()}


def _exchange(messages: Iterable[Message]) -> dict[str, Any]:
    """The "prompt", which is all that the user said, and the "answer", with any tool calls that end it."""
    messages, found = list(messages), {}
    if asked := [_with_images(message) for message in messages if isinstance(message, UserMessage)]:
        found["prompt"] = "\n".join(asked)
    if (reply := last_reply(messages)) is not None:
        calls = (f"\n{call.function.name}({call.function.arguments})" for call in reply.tool_calls)
        found["answer"] = "".join([text_of(reply.content), *calls])
    return found


def _with_images(message: UserMessage) -> str:
    """One question about two images is two prompts."""
    if isinstance(message.content, str):
        return message.content
    return f"{text_of(message.content)}\n{hashlib.sha256(msgspec.json.encode(message.content)).hexdigest()}"


def _as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    try:
        return msgspec.json.encode(value, order="sorted").decode()
    except TypeError:
        raise ConfigError(f"distinct compares text and JSON values, not a {type(value).__name__}") from None


def _place(row: object, number: int) -> str:
    if isinstance(row, Prompt):
        return row.place
    metadata = row.metadata if isinstance(row, Record) else row.get("metadata") if isinstance(row, dict) else None
    if not isinstance(metadata, dict) or "index" not in metadata:
        return f"row {number}"
    return f"row {metadata['index']}" + (f" part {metadata['part']}" if "part" in metadata else "")
