"""A dataset's row in each format that trainers load. No I/O."""

import re
from collections import Counter
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from streamflow.datasets.options import Format, Thinking
from streamflow.llm.messages import AssistantMessage, Message, SystemMessage, ToolCall, ToolMessage, text_of
from streamflow.llm.usage import Usage

Json = dict[str, Any]

_THOUGHT = re.compile(r"<think>.*?</think>\s*", re.DOTALL)


class _OnlyTools(Struct, gc=False):
    tools: Raw = Raw(b"null")


class _Facts(_OnlyTools):
    """The part of a row's metadata that has columns of its own in Parquet."""

    index: int | None = None
    model: str | None = None
    usage: Usage = Usage()


class Row(Struct, gc=False):
    messages: list[Message]
    metadata: Raw = Raw(b"{}")


class UnfitError(Exception):
    """The format cannot hold this row. The message says what kind of row it is."""


class Converter:
    """Converts rows, counting in `left_out` what the format has no place for."""

    def __init__(self, kind: Format, thinking: Thinking) -> None:
        self.left_out = Counter[str]()
        self._thinking = thinking
        writers = {"trl": self._trl, "openai": self._openai, "sharegpt": self._sharegpt, "parquet": self._parquet}
        self._write = writers[kind]
        self._lost: list[str] = []

    def __call__(self, row: Row) -> Json | None:
        """The converted row, or None if it is left out."""
        messages, lost = row.messages, self._lost
        if self._thinking != "field":
            messages = [self._without_field(m) if type(m) is AssistantMessage and m.thinking else m for m in messages]
        try:
            converted = self._write(messages, row.metadata)
        except UnfitError as unfit:
            converted, lost[:] = None, [f"whole rows {unfit}"]
        if lost:
            self.left_out.update(lost)
            lost.clear()
        return converted

    def _without_field(self, message: AssistantMessage) -> AssistantMessage:
        if self._thinking == "drop":
            self._lost.append("reasoning (--thinking inline keeps it)")
            return replace(message, thinking=None)
        inline = f"<think>\n{message.thinking}\n</think>\n\n{message.content or ''}"
        return replace(message, thinking=None, content=inline)

    def _trl(self, messages: list[Message], metadata: Raw) -> Json:
        _check_answered(messages)
        turns = []
        for message in messages:
            # Chat templates join content to other text, which fails on null.
            turn: Json = {"role": message.role, "content": message.content or ""}
            if type(message) is AssistantMessage:
                if message.thinking:  # templates are split between the two names
                    turn["thinking"] = turn["reasoning_content"] = message.thinking
                if message.tool_calls:
                    calls = message.tool_calls
                    turn["tool_calls"] = [{"id": c.id, "type": "function", "function": _parsed(c)} for c in calls]
            elif type(message) is ToolMessage:
                turn |= {"name": message.name, "tool_call_id": self._result(message).tool_call_id}
            turns.append(turn)
        tools = self._tools(metadata)
        return {"messages": turns, "tools": tools.text} if tools else {"messages": turns}

    def _openai(self, messages: list[Message], metadata: Raw) -> Json:
        _check_answered(messages)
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
        _check_answered(messages)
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
                raise UnfitError("whose speakers do not take turns")
            speaker, value = self._sharegpt_turn(message)
            turns.append({"from": speaker, "value": value})
        tools = self._tools(metadata)
        return {"conversations": turns, "system": system, "tools": tools.bare if tools else ""}

    def _sharegpt_turn(self, message: Message) -> tuple[str, str]:
        if type(message) is ToolMessage:
            return "observation", self._result(message).content
        text = text_of(message.content)
        if type(message) is not AssistantMessage:
            if type(message.content) is tuple and not all(hasattr(part, "text") for part in message.content):
                raise UnfitError("with images")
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
    tools = [tool for tool in given if "function" in tool]
    text = _text(tools)
    return _Tools(len(tools), len(given) - len(tools), Raw(text), text, _text([tool["function"] for tool in tools]))


def _check_answered(messages: list[Message]) -> None:
    if not messages or type(messages[-1]) is not AssistantMessage:
        raise UnfitError("that do not end with the assistant")


def _parsed(call: ToolCall) -> Json:
    try:
        return {"name": call.function.name, "arguments": _arguments(call.function.arguments.strip() or "{}")}
    except (msgspec.DecodeError, RecursionError):
        raise UnfitError("with a tool call whose arguments are no JSON object") from None


def _text(value: object) -> str:
    # With spaces, as chat templates' `tojson` writes it and as a model will be trained to.
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


_arguments = msgspec.json.Decoder(Json).decode
_facts = msgspec.json.Decoder(_Facts).decode
_only_tools = msgspec.json.Decoder(_OnlyTools).decode
