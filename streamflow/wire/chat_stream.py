"""Puts a streamed reply in the OpenAI chat format together."""

from typing import Any

import msgspec
from msgspec import Struct

from streamflow.llm.model import Listener, Reply
from streamflow.llm.usage import Usage
from streamflow.wire.chat_reply import Call, Counts, Envelope, Function, Part, Said, assemble, details_text, split_parts
from streamflow.wire.errors import incomplete, truncated
from streamflow.wire.replies import Exchange, Json, arguments_text
from streamflow.wire.stream import Stream


class _Choice(Struct, gc=False):
    index: int | None = None
    delta: Said | None = None
    finish_reason: str | None = None
    error: Any = None


class _Groq(Struct, gc=False):
    usage: Counts | None = None


class _Chunk(Envelope, gc=False):
    choices: list[_Choice] | None = None
    x_groq: _Groq | None = None


class _OpenCall(Struct):
    id: str | None
    name: str | None = None
    arguments: list[str] = []
    extra_content: Any = None


class ChatStream(Stream[_Chunk]):
    decoder = msgspec.json.Decoder(_Chunk, strict=False)

    def __init__(self, exchange: Exchange, listen: Listener | None) -> None:
        super().__init__(exchange, listen)
        self._envelope = Envelope()
        self._counts: Counts | None = None
        self._finish: str | None = None
        self._answered = False
        self._text: list[str] = []
        self._fields: dict[str, list[str]] = {}  # the other text that comes in pieces, by the name of its field
        self._details: list[tuple[Json, list[str]]] = []
        self._extra_content: Any = None
        self._calls: list[_OpenCall] = []
        self._call_at: dict[int | str | None, _OpenCall] = {}  # by index, and by id

    @property
    def usage(self) -> Usage | None:
        return self._counts.usage() if self._counts else None

    def take(self, events: list[_Chunk], at: float) -> bool:
        progress = False
        add_text, listen = self._text.append, self.listen
        for chunk in events:
            if chunk.usage or chunk.x_groq or chunk.error or not chunk.choices:
                self._take_news(chunk)
            for choice in chunk.choices or ():
                if choice.index:  # only the first of several choices is read
                    continue
                if choice.finish_reason or choice.error:
                    self._take_end(choice)
                if (delta := choice.delta) is None:
                    continue
                self._answered = True
                text, thinking, other = delta.content or "", "", False
                if (
                    not isinstance(text, str)
                    or delta.reasoning_content is not None
                    or delta.reasoning
                    or delta.tool_calls
                    or delta.refusal
                    or delta.reasoning_details
                    or delta.function_call
                    or delta.extra_content
                ):
                    text, thinking, other = self._take_rest(delta)
                if text:
                    add_text(text)
                elif not (thinking or other):
                    continue
                progress = True
                if listen is not None:
                    self.tell(at, text or delta.refusal or "", thinking)
        if events and not self._envelope.model:
            self._envelope = next((chunk for chunk in events if chunk.model), events[-1])
        return progress

    def held(self) -> object:
        fields = ["".join(pieces) for pieces in (self._text, *self._fields.values())]
        return fields, self._details, self._calls

    def reply(self) -> Reply:
        if not (self._finish or self.done):
            raise truncated(self.usage)
        if not (self._finish or self._answered):
            raise incomplete("the reply has no choices", self.usage)
        text = "".join(self._text)
        fields = {name: "".join(pieces) for name, pieces in self._fields.items()}
        said = Said(
            [Part(text, fields["parts"])] if "parts" in fields else text,
            fields.get("reasoning_content"),
            fields.get("reasoning"),
            [Call(None, c.id, Function(c.name, "".join(c.arguments)), c.extra_content) for c in self._calls],
            fields.get("refusal"),
            [detail | {_text_field(detail): "".join(pieces)} if pieces else detail for detail, pieces in self._details],
            extra_content=self._extra_content,
        )
        return assemble(said, self._finish, self._envelope, self.usage, self.exchange)

    def _take_news(self, chunk: _Chunk) -> None:
        # Some servers repeat the usage as it grows, so the last counts.
        self._counts = chunk.usage or (chunk.x_groq.usage if chunk.x_groq else None) or self._counts
        if failure := chunk.error if chunk.choices else chunk.failure():
            raise self.failure(failure)

    def _take_end(self, choice: _Choice) -> None:
        if choice.error:
            raise self.failure(choice.error)
        if self._finish is None or choice.finish_reason != "stop":  # a closing "stop" undoes no earlier reason
            self._finish = choice.finish_reason

    def _take_rest(self, delta: Said) -> tuple[str, str, bool]:
        """Take all but the text. Returns the text, the reasoning, and whether any other output came."""
        text, thinking = delta.content or "", delta.reasoning_content or delta.reasoning or ""
        if delta.reasoning_content is not None:
            self._fields.setdefault("reasoning_content", []).append(delta.reasoning_content)
        if delta.reasoning:
            self._fields.setdefault("reasoning", []).append(delta.reasoning)
        if delta.refusal:
            self._fields.setdefault("refusal", []).append(delta.refusal)
        if not isinstance(text, str):
            text, thought = split_parts(text)
            self._fields.setdefault("parts", []).append(thought)
            thinking += thought
        if delta.reasoning_details:
            thinking = thinking or details_text(delta.reasoning_details)
            for detail in delta.reasoning_details:
                self._take_detail(detail)
        self._extra_content = delta.extra_content or self._extra_content
        calls = delta.tool_calls or ([Call(function=delta.function_call)] if delta.function_call else [])
        grew = [self._take_call(call) for call in calls]
        return text, thinking, any(grew) or bool(delta.refusal)

    def _take_detail(self, detail: Json) -> None:
        """Join a fragment to the one before it, if both are parts of one text. A signature comes last, alone."""
        field = _text_field(detail)
        last = self._details[-1][0] if self._details else {}
        if not field or any(detail.get(key) != last.get(key) for key in ("type", "index")):
            self._details.append((detail, []))
        whole, pieces = self._details[-1]
        whole |= {key: value for key, value in detail.items() if value and not whole.get(key)}
        if isinstance(piece := detail.get(field), str):
            pieces.append(piece)

    def _take_call(self, delta: Call) -> bool:
        function = delta.function or Function()
        call = self._call_at.get(delta.index)
        # Some servers give parallel calls one index, or none, and then only a new id or name tells them apart.
        if delta.id and call is not None and call.id and call.id != delta.id:
            call = None if function.name else self._call_at.get(delta.id)
        elif call is not None and not delta.id and delta.index is None and function.name and call.name:
            call = None
        if call is None:
            call = _OpenCall(delta.id)
            self._calls.append(call)
        call.id = call.id or delta.id
        self._call_at[delta.index] = self._call_at[call.id or delta.index] = call
        call.name = call.name or function.name
        call.extra_content = delta.extra_content or call.extra_content
        if function.arguments:
            call.arguments.append(arguments_text(function.arguments))
        return bool(function.name or function.arguments)


def _text_field(detail: Json) -> str:
    kind = detail.get("type")
    return "text" if kind == "reasoning.text" else "summary" if kind == "reasoning.summary" else ""
