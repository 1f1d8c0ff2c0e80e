"""The server's side of OpenAI's chat completions, completions and embeddings, and what all the mock's formats share.

Chat is the real endpoint's, with the stream rendered ahead, and with token data where vLLM puts it. No format shares
code with the clients' codecs, so that a mistake on one side shows up against the other.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from msgspec.json import encode

from streamflow.llm.messages import AssistantMessage, Logprob, UserMessage
from streamflow.llm.model import Reply, Request
from streamflow.providers.scripted import words_of
from streamflow.server import completions
from streamflow.server.completions import Chunks, Json, text_field


class Events:
    """A stream of server-sent events, each rendered as an HTTP chunk of its own, after the reply's `head`."""

    def __init__(self, head: bytes, chunks: int | None) -> None:
        self._frames = [head]
        self._chunks = chunks

    def pieces(self, text: str | None) -> list[str]:
        if not text or self._chunks is None:
            return words_of(text)
        return split_evenly(text, self._chunks)

    def add(self, event: Json | bytes) -> None:
        """Append an event that goes out together with the one before it."""
        self._frames[-1] += _frame(event)

    def output(self, events: Iterable[Json]) -> None:
        self._frames += map(_frame, events)

    def repeat(self, event: Callable[[str], Json], pieces: list[str]) -> None:
        """As `output`, with an event for each piece; equal pieces, such as padding, are rendered once."""
        rendered = {piece: _frame(event(piece)) for piece in set(pieces)}
        self._frames += map(rendered.__getitem__, pieces)

    def repeat_numbered(self, event: Json, pieces: list[str], numbers: Iterator[int]) -> None:
        """As `repeat`: `event` with each piece as its `delta`, and the next of `numbers` as its `sequence_number`."""
        opened = {piece: _event(event | {"delta": piece}).removesuffix(b"}\n\n") for piece in set(pieces)}
        self._frames += [
            _chunk(b'%b,"sequence_number":%d}\n\n' % (opened[piece], number))
            for piece, number in zip(pieces, numbers, strict=False)
        ]

    def finish(self) -> list[bytes]:
        """The whole reply in frames. The first holds all before any output, and each later one starts with a piece."""
        self._frames[-1] += b"0\r\n\r\n"
        return self._frames


class Api(Protocol):
    """One format. `serial` numbers the reply."""

    def parse(self, body: Json) -> Request:
        """Take `body` apart; what is left of it becomes the parameters."""

    def render(self, reply: Reply, serial: int, request: Request) -> Json: ...

    def stream(self, reply: Reply, serial: int, request: Request, events: Events) -> None: ...

    def error(self, status: int, message: str, code: str | None) -> Json: ...


def split_evenly(text: str, count: int) -> list[str]:
    size = len(text)
    count = min(count, size)
    return [text[i * size // count : (i + 1) * size // count] for i in range(count)]


def listed_logprobs(logprobs: Sequence[Logprob]) -> list[Json]:
    """As both the chat format and Responses list them."""

    def entry(each: Logprob) -> Json:
        return {"token": each.token, "logprob": each.logprob, "bytes": each.bytes or list(each.token.encode())}

    return [entry(each) | {"top_logprobs": [*map(entry, each.top_logprobs)]} for each in logprobs]


def text_in(content: str | list[Json] | None) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content or () if "text" in part)


def _frame(event: Json | bytes) -> bytes:
    return _chunk(_event(event))


def _event(event: Json | bytes) -> bytes:
    if isinstance(event, bytes):
        return b"data: %b\n\n" % event
    if "type" in event:
        return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))
    return b"data: %b\n\n" % encode(event)


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


class Chat:
    def parse(self, body: Json) -> Request:
        return completions.parse(body)

    def render(self, reply: Reply, serial: int, request: Request) -> Json:
        body = completions.render(reply, serial)
        if (message := reply.message).logprobs or message.token_ids:
            body["choices"][0] |= self._token_data(message, slice(None))
            body["prompt_token_ids"] = message.prompt_token_ids
        return body

    def stream(self, reply: Reply, serial: int, request: Request, events: Events) -> None:
        chunks, field, message = Chunks(reply.model, serial), text_field(reply), reply.message
        opening = chunks.opening()
        events.add(opening | {"prompt_token_ids": message.prompt_token_ids} if message.token_ids else opening)
        events.repeat(lambda piece: chunks.delta({"reasoning_content": piece}), events.pieces(message.thinking))
        if message.logprobs or message.token_ids:
            for piece, tokens in _with_tokens(events.pieces(reply.text)):
                chunk = chunks.delta({field: piece})
                chunk["choices"][0] |= self._token_data(message, tokens)
                events.output([chunk])
        else:
            events.repeat(lambda piece: chunks.delta({field: piece}), events.pieces(reply.text))
        for index, call in enumerate(message.tool_calls):
            events.output([chunks.call(index, call, "")])
            events.output(
                chunks.delta({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
                for piece in split_evenly(call.function.arguments, 2)
            )
        for chunk in chunks.closing(reply, request):
            events.add(chunk)
        events.add(b"[DONE]")

    def error(self, status: int, message: str, code: str | None) -> Json:
        return completions.error(status, message, code)

    def _token_data(self, message: AssistantMessage, tokens: slice) -> Json:
        return {
            "logprobs": message.logprobs and self._logprobs(message.logprobs[tokens]),
            "token_ids": message.token_ids and message.token_ids[tokens],
        }

    def _logprobs(self, logprobs: Sequence[Logprob]) -> Json:
        return {"content": listed_logprobs(logprobs)}


class Completions(Chat):
    def parse(self, body: Json) -> Request:
        if not isinstance(prompt := body.pop("prompt"), str):
            raise ValueError("the prompt must be one string")
        if (top := body.get("logprobs")) is not None:
            body |= {"logprobs": True, "top_logprobs": top}
        body["messages"] = [{"role": "user", "content": prompt}]
        return completions.parse(body)

    def render(self, reply: Reply, serial: int, request: Request) -> Json:
        body: Json = completions.render(reply, serial) | {"object": "text_completion"}
        [choice], message = body["choices"], reply.message
        del choice["message"]
        choice |= {"text": reply.text, "prompt_token_ids": message.prompt_token_ids}
        choice |= self._token_data(message, slice(None))
        return body

    def stream(self, reply: Reply, serial: int, request: Request, events: Events) -> None:
        whole = self.render(reply, serial, request)
        [last], usage = whole.pop("choices"), whole.pop("usage", None)
        for piece, tokens in _with_tokens(events.pieces(reply.text)):
            choice = {"index": 0, "text": piece, "finish_reason": None, **self._token_data(reply.message, tokens)}
            events.output([whole | {"choices": [choice]}])
        events.add(whole | {"choices": [last | {"text": "", "logprobs": None, "token_ids": None}], "usage": usage})
        events.add(b"[DONE]")

    def _logprobs(self, logprobs: Sequence[Logprob]) -> Json:
        return {
            "tokens": [each.token for each in logprobs],
            "token_logprobs": [each.logprob for each in logprobs],
            "top_logprobs": [{top.token: top.logprob for top in each.top_logprobs} for each in logprobs],
        }


class Embeddings(Chat):
    def parse(self, body: Json) -> Request:
        texts = [given] if isinstance(given := body.pop("input"), str) else given
        if not (texts and all(text and isinstance(text, str) for text in texts)):
            raise ValueError("the input must be text that is not empty, or a list of such texts")
        return Request([*map(UserMessage, texts)], parameters=body, embed=True)

    def render(self, reply: Reply, serial: int, request: Request) -> Json:
        packs = request.parameters.get("encoding_format") == "base64"
        data = [
            {"object": "embedding", "index": index, "embedding": packed if packs else array("f", packed).tolist()}
            for index, packed in enumerate(reply.embeddings)
        ]
        read = (reply.usage and reply.usage.prompt_tokens) or 0
        usage = {"prompt_tokens": read, "total_tokens": read}
        return {"object": "list", "model": reply.model, "data": data, "usage": usage}


CHAT = Chat()


def _with_tokens(pieces: list[str]) -> list[tuple[str, slice]]:
    """Each piece of text with the place of its token. The last has all that are left."""
    return [(piece, slice(at, at + 1 if at + 1 < len(pieces) else None)) for at, piece in enumerate(pieces)]
