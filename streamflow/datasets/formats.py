"""Rows in each format that trainers load. No I/O."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import lru_cache
from itertools import takewhile
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from streamflow.datasets.floats import Respeller
from streamflow.datasets.options import ExportOptions
from streamflow.llm.messages import (
    AssistantMessage,
    ImagePart,
    Message,
    SystemMessage,
    TextPart,
    ToolCall,
    ToolMessage,
    UserMessage,
    text_of,
)
from streamflow.llm.repairs import without_repairs
from streamflow.llm.usage import Usage

Json = dict[str, Any]

_ID_LENGTH = 9  # Mistral's templates take a call's id only as this many letters and digits
_PLAIN_KEYS = {"trl": set(), "dpo": {"chosen", "rejected"}, "kto": {"prompt", "completion", "label"}}
_TOKEN_FIELDS = ("logprobs", "token_ids", "prompt_token_ids")
_THOUGHT = re.compile(r"<think>.*?</think>\s*", re.DOTALL)


class _OnlyTools(Struct, gc=False):
    tools: Raw = Raw(b"null")


class _Facts(_OnlyTools):
    """The part of a row's metadata that has columns of its own in Parquet."""

    index: int | None = None
    model: str | None = None
    usage: Usage = Usage()


class Row(Struct, gc=False):
    """A plain row has no `messages`."""

    messages: list[Message] | None = None
    metadata: Raw = Raw(b"{}")


class Layout(IntEnum):
    """What the rows of a TRL file are. A trainer needs all alike, so a file has the widest that any of them needs."""

    PLAIN = 0
    TEXT = 1
    VISION = 2


class WiderLayoutError(Exception):
    """A row needs this layout, so the file has to be started again."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout


class _UnfitError(Exception):
    """The format cannot hold this row. The message says what kind of row it is."""


class Converter:
    """Converts the rows of one file, in order. What the format cannot hold gives None, and counts in `left_out`."""

    def __init__(self, options: ExportOptions, layout: Layout, left_out: Counter[str]) -> None:
        self._options, self._thinking, self._layout, self._left_out = options, options.reasoning, layout, left_out
        writers = {"openai": self._openai, "sharegpt": self._sharegpt, "parquet": self._parquet}
        self._write = writers.get(options.format, self._trl)
        self._lost: list[str] = []
        self._columns_of_objects: set[str] = set()

    def conversation(self, messages: list[Message], metadata: Raw) -> Json | None:
        return self._counted(self._write, self._cleaned(messages), metadata)

    def pair(self, chosen: list[Message], rejected: list[Message], metadata: Raw) -> Json | None:
        return self._counted(self._dpo, self._cleaned(chosen), self._cleaned(rejected), metadata)

    def labelled(self, messages: list[Message], label: bool, metadata: Raw) -> Json | None:
        return self._counted(self._kto, self._cleaned(messages), label, metadata)

    def plain(self, fields: Json, metadata: Raw) -> Json | None:
        """TRL takes a plain row as it is, since its pipeline may have given it a trainer's own columns."""
        if self._options.format == "parquet":
            return self._parquet([], metadata) | {"fields": _text(fields)}
        needed = _PLAIN_KEYS.get(self._options.format)
        if needed is not None and needed <= fields.keys() and self._layout is Layout.PLAIN:
            return fields
        self._left_out["whole rows that are no conversation"] += 1
        return None

    def _counted(self, write: Callable[..., Json], *arguments: object) -> Json | None:
        lost = self._lost
        try:
            converted: Json | None = write(*arguments)
        except _UnfitError as unfit:
            converted, lost[:] = None, [f"whole rows {unfit}"]
        if lost:
            self._left_out.update(lost)
            lost.clear()
        return converted

    def _cleaned(self, messages: list[Message]) -> list[Message]:
        """The conversation that a trainer should learn."""
        options = self._options
        if len(messages) > 2:
            if not options.keep_repairs and (repaired := without_repairs(messages)) != messages:
                self._lost.append("a row's invalid answers and their repairs (--keep-repairs keeps them)")
                messages = repaired
            if options.split_calls:
                messages = list(_one_call_a_turn(messages))
        if self._thinking != "field":
            messages = [self._without_field(m) if type(m) is AssistantMessage and m.thinking else m for m in messages]
        return messages

    def _without_field(self, message: AssistantMessage) -> AssistantMessage:
        if self._thinking == "drop":
            self._lost.append("reasoning (--thinking inline keeps it)")
            return replace(message, thinking=None)
        inline = f"<think>\n{message.thinking}\n</think>\n\n{message.content or ''}"
        return replace(message, thinking=None, content=inline)

    def _trl(self, messages: list[Message], metadata: Raw) -> Json:
        self._check_answered(messages)
        return self._trl_row({"messages": messages}, metadata)

    def _dpo(self, chosen: list[Message], rejected: list[Message], metadata: Raw) -> Json:
        """The prompt is all that the two share, up to the first answer in which they differ."""
        self._check_answered(chosen)
        self._check_answered(rejected)
        shared = len(list(takewhile(bool, map(_say_the_same, chosen, rejected))))
        answers = {"chosen": chosen[shared:], "rejected": rejected[shared:]}
        if not any(answers.values()):
            raise _UnfitError("whose two answers are the same")
        if not (shared and all(rest and type(rest[0]) is AssistantMessage for rest in answers.values())):
            raise _UnfitError("whose two conversations do not part at an answer")
        return self._trl_row({"prompt": chosen[:shared], **answers}, metadata)

    def _kto(self, messages: list[Message], label: bool, metadata: Raw) -> Json:
        """The completion is all that answers the user's last message."""
        self._check_answered(messages)
        asked = max((place for place, message in enumerate(messages, 1) if type(message) is UserMessage), default=0)
        if not asked:
            raise _UnfitError("in which the user says nothing")
        return self._trl_row({"prompt": messages[:asked], "completion": messages[asked:]}, metadata) | {"label": label}

    def _trl_row(self, columns: dict[str, list[Message]], metadata: Raw) -> Json:
        if self._layout is Layout.PLAIN:
            raise WiderLayoutError(Layout.TEXT)
        images: list[str] = []
        row: Json = {}
        for name, messages in columns.items():
            earlier = len(images)
            row[name] = [self._trl_turn(message, images) for message in messages]
            if name in ("chosen", "rejected") and len(images) > earlier:
                raise _UnfitError("with an image after the two answers part")
        for name, messages in columns.items():
            if len(messages) > 2 or _has_calls(messages[-1]) or _has_calls(messages[0]):
                row[name] = self._with_exact_numbers(name, row[name])
            else:
                self._columns_of_objects.add(name)
        if self._layout is Layout.VISION:
            row["images"] = images
        if tools := self._tools(metadata):
            row["tools"] = tools.text
        return row

    def _trl_turn(self, message: Message, images: list[str]) -> Json:
        # Chat templates join content to other text, which fails on null.
        turn: Json = {"role": message.role, "content": message.content or ""}
        if self._layout is Layout.VISION:
            parts = message.content if type(message.content) is tuple else (TextPart(turn["content"]),)
            turn["content"] = [{"type": "image"} if type(part) is ImagePart else part for part in parts]
            images += [part.image_url.url for part in parts if type(part) is ImagePart]
        elif type(message.content) is tuple:
            if any(type(part) is ImagePart for part in message.content):
                raise WiderLayoutError(Layout.VISION)
            turn["content"] = text_of(message.content)
        if type(message) is AssistantMessage:
            if message.thinking:  # templates are split between the two names
                turn["reasoning_content"] = message.thinking
                # gpt-oss refuses `thinking` beside both text and a call, and `transformers` fills in an absent one.
                turn["thinking"] = "" if message.content and message.tool_calls else message.thinking
            if message.logprobs or message.token_ids or message.prompt_token_ids:
                turn |= {name: tokens for name in _TOKEN_FIELDS if (tokens := getattr(message, name))}
            if calls := message.tool_calls:
                turn["tool_calls"] = [
                    {"id": _short_id(c.id), "type": "function", "function": _parsed(c)} for c in calls
                ]
        elif type(message) is ToolMessage:
            turn |= {"name": message.name, "tool_call_id": _short_id(self._result(message).tool_call_id)}
        return turn

    def _with_exact_numbers(self, column: str, turns: list[Json]) -> list[Json | str]:
        """`turns`, with JSON text in place of each whose numbers `datasets` would alter.

        That library parses such text only in a column that has an object too.
        """
        written: list[Json | str] = []
        for turn in turns:
            respell = Respeller()
            try:
                calls = respell(turn.get("tool_calls"))
            except OverflowError:
                raise _UnfitError("with an integer of more than 64 bits in a tool call") from None
            as_text = respell.needed and (column in self._columns_of_objects or len(turns) > 1)
            if respell.inexact or respell.needed != as_text:
                self._lost.append("the last digits of a number in a tool call, once `datasets` loads it")
            written.append(msgspec.json.encode(turn | {"tool_calls": calls}).decode() if as_text else turn)
        self._columns_of_objects.add(column)
        return written

    def _check_answered(self, messages: list[Message]) -> None:
        if not messages or type(last := messages[-1]) is not AssistantMessage:
            raise _UnfitError("that do not end with the assistant")
        if (last.logprobs or last.token_ids) and self._options.format in ("openai", "sharegpt"):
            self._lost.append("logprobs and token ids (--format trl or parquet keeps them)")

    def _openai(self, messages: list[Message], metadata: Raw) -> Json:
        self._check_answered(messages)
        turns = []
        for message in messages:
            turn: Json = {"role": message.role, "content": message.content}
            if type(message) is AssistantMessage and message.tool_calls:
                turn["tool_calls"] = message.tool_calls
            elif type(message) is ToolMessage:
                turn["tool_call_id"] = self._result(message).tool_call_id
            turns.append(turn)
        tools = self._tools(metadata)
        return {"messages": turns, "tools": tools.raw} if tools else {"messages": turns}

    def _sharegpt(self, messages: list[Message], metadata: Raw) -> Json:
        self._check_answered(messages)
        system = ""
        if type(first := messages[0]) is SystemMessage:
            system, messages = first.content, messages[1:]
        turns: list[Json] = []
        for message in messages:
            if type(message) is ToolMessage and turns and turns[-1]["from"] == "observation":
                turns[-1]["value"] += "\n" + self._result(message).content
                continue
            answer_due = len(turns) % 2 == 1
            if type(message) is SystemMessage or (type(message) is AssistantMessage) != answer_due:
                raise _UnfitError("whose speakers do not take turns")
            speaker, value = self._sharegpt_turn(message)
            turns.append({"from": speaker, "value": value})
        tools = self._tools(metadata)
        return {"conversations": turns, "system": system, "tools": tools.bare if tools else ""}

    def _sharegpt_turn(self, message: Message) -> tuple[str, str]:
        if type(message) is ToolMessage:
            return "observation", self._result(message).content
        text = text_of(message.content)
        if type(message) is not AssistantMessage:
            if type(message.content) is tuple and any(type(part) is ImagePart for part in message.content):
                raise _UnfitError("with images")
            return "human", text
        if not message.tool_calls:
            return "gpt", text
        thought = match[0] if (match := _THOUGHT.match(text)) else ""
        if text != thought:
            self._lost.append("text beside a tool call")
        calls = [_parsed(call) for call in message.tool_calls]
        return "function_call", thought + _text(calls if len(calls) > 1 else calls[0])

    def _parquet(self, messages: list[Message], metadata: Raw) -> Json:
        facts = _facts(metadata)
        turns = [
            {"role": m.role, "content": text_of(m.content), "parts": _text(m.content)}
            if type(m.content) is tuple
            else m
            for m in messages
        ]
        return {
            "index": facts.index,
            "messages": turns,
            "tools": str(facts.tools, "utf-8"),
            "model": facts.model,
            "usage": facts.usage,
            "metadata": str(metadata, "utf-8"),
        }

    def _result(self, message: ToolMessage) -> ToolMessage:
        """`message`, having counted what only Parquet can hold of it."""
        if message.is_error:
            self._lost.append("the is_error mark of a tool's result")
        return message

    def _tools(self, metadata: Raw) -> "_Tools | None":
        tools = _tools_of(bytes(_only_tools(metadata).tools))
        if tools.foreign:
            self._lost.append("definitions of tools that the provider runs")
        return tools if tools.count else None


class _Tools(Struct, frozen=True):
    """A row's function tools, as each format writes them."""

    count: int
    foreign: int  # how many others there were, which the provider runs
    raw: Raw
    text: str
    bare: str  # without the {"type": "function"} around each


@lru_cache(maxsize=64)
def _tools_of(data: bytes) -> _Tools:
    given = msgspec.json.decode(data, type=list[Json] | None) or []
    tools = [tool for tool in given if type(tool.get("function")) is dict]
    bare = [tool["function"] for tool in tools]
    # The template of gpt-oss fails on a tool with no description.
    described = [tool | {"function": tool["function"] | {"description": ""} | tool["function"]} for tool in tools]
    return _Tools(len(tools), len(given) - len(tools), Raw(_text(tools)), _text(described), _text(bare))


def _has_calls(message: Message) -> bool:
    return type(message) is AssistantMessage and bool(message.tool_calls)


def _say_the_same(first: Message, second: Message) -> bool:
    """Whether two messages differ in nothing that is learnt, such as the ids of calls."""
    if type(first) is AssistantMessage and type(second) is AssistantMessage:
        calls = [call.function for call in first.tool_calls] == [call.function for call in second.tool_calls]
        return calls and (first.content, first.thinking) == (second.content, second.thinking)
    return (first.role, first.content) == (second.role, second.content)


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """The conversation with each of a reply's parallel calls in a reply of its own, just before its result."""
    waiting: dict[str, AssistantMessage] = {}
    for place, message in enumerate(messages, 1):
        if type(message) is AssistantMessage and len(message.tool_calls) > 1 and place < len(messages):
            yield replace(message, tool_calls=message.tool_calls[:1])
            waiting = {call.id: AssistantMessage(None, tool_calls=(call,)) for call in message.tool_calls[1:]}
            continue
        if type(message) is ToolMessage and message.tool_call_id in waiting:
            yield waiting.pop(message.tool_call_id)
        yield message


def _short_id(given: str) -> str:
    if len(given) == _ID_LENGTH and given.isascii() and given.isalnum():
        return given
    return hashlib.blake2s(given.encode()).hexdigest()[:_ID_LENGTH]


def _parsed(call: ToolCall) -> Json:
    try:
        return {"name": call.function.name, "arguments": _arguments(call.function.arguments.strip() or "{}")}
    except (msgspec.DecodeError, RecursionError):
        raise _UnfitError("with a tool call whose arguments are no JSON object") from None


def _text(value: object) -> str:
    # With spaces, as chat templates' `tojson` writes it and as a model will be trained to.
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


_arguments = msgspec.json.Decoder(Json).decode
_facts = msgspec.json.Decoder(_Facts).decode
_only_tools = msgspec.json.Decoder(_OnlyTools).decode
