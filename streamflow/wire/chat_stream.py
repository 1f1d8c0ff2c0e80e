"""Puts a streamed reply in OpenAI's chat or completions format together."""

import re
from contextlib import suppress
from typing import Any

from msgspec import Struct

from streamflow.llm.messages import Logprob
from streamflow.llm.model import Listener, Reply
from streamflow.llm.usage import Usage
from streamflow.wire.chat_reply import (
    Call,
    ChatMessage,
    Choice,
    ChoiceFields,
    Counts,
    Envelope,
    Function,
    Logprobs,
    assemble,
    is_bad,
    split_parts,
)
from streamflow.wire.errors import UNREADABLE, incomplete, truncated
from streamflow.wire.replies import Decoder, Exchange, Json, arguments_text, text_in
from streamflow.wire.stream import Stream, data_lines
from streamflow.wire.text_runs import STRING, TextEvents

_OPENING_EVENTS = 4  # Azure's filter results may come before the first that names the model
_decode_envelope = Decoder(Envelope).decode

# An event with text for the first choice and nothing else.
_FLAT, _EMPTY = rb"[^][{}\n]*", rb'(?:,|"index":0|"\w+":null)*'
_TEXT_EVENT = rb'(?P<before>data: \{%b"choices":\[\{%b"delta":\{"content":)%b(?P<after>%b\}%b\}\]%b\}\n\n)'


class _ChoiceDelta(ChoiceFields, gc=False):
    delta: ChatMessage | None = None


class _Groq(Struct, gc=False):
    usage: Counts | None = None


class _Chunk(Struct, gc=False):
    """An old vLLM's errors are flat, and so have a `message` here."""

    choices: list[_ChoiceDelta] | None = None
    usage: Counts | None = None
    error: Any = None
    message: Any = None
    code: Any = None
    detail: Any = None
    x_groq: _Groq | None = None


class _OpenCall(Struct):
    id: str | None
    name: str | None = None
    arguments: list[str] = []
    extra_content: Any = None


class _OpenChoice(Struct):
    """One choice, as far as it has come."""

    text: list[str] = []
    fields: dict[str, list[str]] = {}  # the other text that comes in pieces, by the name of its field
    details: list[tuple[Json, list[str]]] = []
    extra_content: Any = None
    calls: list[_OpenCall] = []
    call_at: dict[int | str | None, _OpenCall] = {}  # by index, and by id
    finish: str | None = None
    logprobs: list[Logprob] = []
    token_ids: list[int] = []
    prompt_token_ids: tuple[int, ...] | None = None

    def whole(self) -> Choice:
        text = "".join(self.text)
        fields = {name: "".join(pieces) for name, pieces in self.fields.items()}
        said = ChatMessage(
            [text, {"thinking": [fields["parts"]]}] if "parts" in fields else text,
            fields.get("reasoning_content"),
            fields.get("reasoning"),
            [Call(None, c.id, Function(c.name, "".join(c.arguments)), c.extra_content) for c in self.calls],
            fields.get("refusal"),
            [detail | {_text_field(detail): "".join(pieces)} if pieces else detail for detail, pieces in self.details],
            extra_content=self.extra_content,
            thinking=fields.get("thinking"),
        )
        return Choice(
            message=said,
            finish_reason=self.finish,
            logprobs=Logprobs(tuple(self.logprobs)) if self.logprobs else None,
            token_ids=tuple(self.token_ids) or None,
            prompt_token_ids=self.prompt_token_ids,
        )

    def take_news(self, choice: _ChoiceDelta) -> None:
        """Take what a choice has besides its delta."""
        if not is_bad(self.finish):  # a closing "stop" undoes no earlier reason
            finish = choice.finish()
            self.finish = finish if is_bad(finish) else self.finish or finish
        self.logprobs += (choice.logprobs and choice.logprobs.listed()) or ()
        self.token_ids += choice.token_ids or ()
        self.prompt_token_ids = self.prompt_token_ids or choice.prompt_token_ids

    def take_rest(self, delta: ChatMessage) -> tuple[str, str, bool]:
        """Take all of a delta but its text. Returns the text, the reasoning, and whether any other output came."""
        text, thinking = delta.content or "", delta.thought()
        if delta.reasoning_content is not None:
            self._add("reasoning_content", text_in(delta.reasoning_content))
        if delta.reasoning:
            self._add("reasoning", text_in(delta.reasoning))
        if delta.thinking or delta.reasoning_text:
            self._add("thinking", thinking)
        if delta.refusal:
            self._add("refusal", delta.refusal)
        if not isinstance(text, str):
            text, thought, is_mistral = split_parts(text)
            self._add("parts" if is_mistral else "thinking", thought)
            thinking += thought
        for detail in delta.reasoning_details or ():
            self._take_detail(detail)
        self.extra_content = delta.extra_content or self.extra_content
        calls = delta.tool_calls or ([Call(function=delta.function_call)] if delta.function_call else [])
        grew = [self._take_call(call) for call in calls]
        return text, thinking, any(grew) or bool(delta.refusal)

    def _add(self, field: str, piece: str) -> None:
        self.fields.setdefault(field, []).append(piece)

    def _take_detail(self, detail: Json) -> None:
        """Join a fragment to the one before it, if both are parts of one text. A signature comes last, alone."""
        field = _text_field(detail)
        last = self.details[-1][0] if self.details else {}
        if not field or any(detail.get(key) != last.get(key) for key in ("type", "index")):
            self.details.append((detail, []))
        whole, pieces = self.details[-1]
        whole |= {key: value for key, value in detail.items() if value and not whole.get(key)}
        if isinstance(piece := detail.get(field), str):
            pieces.append(piece)

    def _take_call(self, delta: Call) -> bool:
        function = delta.function or Function()
        call = self.call_at.get(delta.index)
        # Some servers give parallel calls one index, or none, and then only a new id or name tells them apart.
        if delta.id and call is not None and call.id and call.id != delta.id:
            call = None if function.name else self.call_at.get(delta.id)
        elif call is not None and not delta.id and delta.index is None and function.name and call.name:
            call = None
        if call is None:
            call = _OpenCall(delta.id)
            self.calls.append(call)
        call.id = call.id or delta.id
        self.call_at[delta.index] = self.call_at[call.id or delta.index] = call
        call.name = call.name or function.name
        call.extra_content = delta.extra_content or call.extra_content
        if function.arguments:
            call.arguments.append(arguments_text(function.arguments))
        return bool(function.name or function.arguments)


def _text_field(detail: Json) -> str:
    kind = detail.get("type")
    return "text" if kind == "reasoning.text" else "summary" if kind == "reasoning.summary" else ""


class ChatStream(Stream[_Chunk]):
    """A listener hears the first choice only."""

    decoder = Decoder(_Chunk)
    text_events = TextEvents(_TEXT_EVENT % (_FLAT, _EMPTY, STRING, _EMPTY, _EMPTY, _FLAT))

    def __init__(self, exchange: Exchange, listen: Listener | None) -> None:
        super().__init__(exchange, listen)
        self._envelope = Envelope()
        self._counts: Counts | None = None
        self._opening_events = 0
        self._answered = False
        self._choices = {0: _OpenChoice()}

    @property
    def usage(self) -> Usage | None:
        return self._counts.usage() if self._counts else None

    def identify(self, events: bytes) -> None:
        while events and not self.identified:
            event, _, events = events.partition(b"\n\n")
            if lines := data_lines(b"\n" + event):
                self._opening_events += 1
                with suppress(*UNREADABLE):  # which `take` will report
                    envelope = _decode_envelope(b"\n".join(lines))
                    self._envelope = envelope if envelope.model or not self._envelope.id else self._envelope
                self.identified = bool(self._envelope.model) or self._opening_events == _OPENING_EVENTS

    def take(self, events: list[_Chunk], at: float) -> bool:
        progress = False
        first, listen = self._choices[0], self.listen
        for chunk in events:
            if chunk.usage or chunk.x_groq or chunk.error or not chunk.choices:
                self._take_news(chunk)
            for choice in chunk.choices or ():
                into = self._choices.setdefault(choice.index, _OpenChoice()) if choice.index else first
                if (
                    choice.finish_reason
                    or choice.error
                    or choice.logprobs
                    or choice.token_ids
                    or choice.prompt_token_ids
                ):
                    if choice.error:
                        raise self.failure(choice.error)
                    into.take_news(choice)
                if (delta := choice.delta) is None:
                    if choice.text is None:
                        continue
                    delta = ChatMessage(choice.text)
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
                    or delta.thinking
                    or delta.reasoning_text
                ):
                    text, thinking, other = into.take_rest(delta)
                if text:
                    into.text.append(text)
                elif not (thinking or other):
                    continue
                progress = True
                if listen is not None and into is first:
                    self.tell(at, text or delta.refusal or "", thinking)
        return progress

    def pieces(self, template: re.Match[bytes]) -> list[str] | None:
        return self._choices[0].text if self._answered else None

    def held(self) -> list[Choice]:
        return [choice.whole() for choice in self._choices.values()]

    def reply(self) -> Reply:
        finished = all(choice.finish for choice in self._choices.values())
        if not finished and (self.disturbed or not self.done):
            raise truncated(self.usage)
        if not (finished or self._answered):
            raise incomplete("the reply has no choices", self.usage)
        return assemble(self.held(), self._envelope, self.usage, self.exchange)

    def _take_news(self, chunk: _Chunk) -> None:
        # Some servers repeat the usage as it grows, so the last counts.
        self._counts = chunk.usage or (chunk.x_groq.usage if chunk.x_groq else None) or self._counts
        if chunk.error or ((chunk.message or chunk.detail) and not chunk.choices):
            raise self.failure(chunk.error or {"message": chunk.message or chunk.detail, "code": chunk.code})
        self.disturbed |= self._answered and chunk.choices is None and not (chunk.usage or chunk.x_groq)
