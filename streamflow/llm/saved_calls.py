"""What a saved call is on disk: a key made of digests, and one of four values. Requests are never stored.

Each value is a JSON array that starts with its tag. It is part of the journal's format: add fields only at the end.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from types import CellType, FunctionType, MethodType
from typing import Any
from zlib import crc32

import msgspec
from msgspec import Struct

from streamflow.llm.fingerprint import fingerprint
from streamflow.llm.messages import AssistantMessage, Message, ToolCall, ToolMessage, well_formed
from streamflow.llm.model import Reply, Request, StopReason
from streamflow.llm.usage import Usage
from streamflow.masking import mask_json

UNENCODABLE = (TypeError, ValueError, RecursionError, msgspec.MsgspecError)
KEY_BYTES = 16
_MOST_CONVERSATIONS = 4
_MOST_VERSIONS = 1024
_versions: dict[int, tuple[object, str]] = {}  # by id, with the code itself to keep that id its own

Paid = tuple[str, Usage | None]
"""A model's name, and what one call to it used."""


class _Value(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    pass


class SavedReply(_Value, frozen=True, tag="reply"):
    """A `Reply` without its HTTP headers.

    `tool_results` are the checksums of the results that it answers. `body` is the provider's JSON, split where it
    repeats the text.
    """

    message: AssistantMessage
    stop_reason: StopReason
    usage: Usage | None
    model: str | None = None
    request_id: str | None = None
    tool_results: tuple[tuple[int, int], ...] = ()
    body: tuple[str, ...] = ()
    provider: str | None = None
    provider_calls: tuple[ToolCall, ...] = ()
    finish_reason: str | None = None
    embeddings: tuple[bytes, ...] = ()
    masked: bool = False

    @classmethod
    def of(cls, request: Request, reply: Reply, *, with_body: bool) -> "SavedReply":
        body: Sequence[str] = ()
        if with_body and reply.body and not (reply.embeddings or reply.masked):  # its tokens may spell the secret
            body = reply.body.decode(errors="replace").split(encode(reply.text).decode())
        return cls(
            reply.message,
            reply.stop_reason,
            reply.usage,
            reply.model,
            reply.request_id,
            tuple(checksums for _, checksums in last_tool_results(request.messages)),
            tuple(body),
            reply.provider,
            reply.provider_calls,
            reply.finish_reason,
            reply.embeddings,
            reply.masked,
        )

    def reply(self) -> Reply:
        body = encode(self.message.content or "").decode().join(self.body).encode() if self.body else None
        return Reply(
            self.message,
            self.stop_reason,
            self.usage,
            self.model,
            self.provider,
            self.request_id,
            self.provider_calls,
            body,
            finish_reason=self.finish_reason,
            embeddings=self.embeddings,
            masked=self.masked,
            replayed=True,
        )


class SavedValue(_Value, frozen=True, tag="value"):
    """What a tool or the function of a `context.once` gave, and the model calls that it made on the way."""

    value: Any
    inner: tuple[Paid, ...] = ()


class Awaited(_Value, frozen=True, tag="awaited"):
    """A request that was put in the batch with this tag."""

    batch: str


class BatchResult(_Value, frozen=True, tag="result"):
    """What a batch service answered. Only a codec that has the request can read it, which makes it a `SavedReply`.

    An error stays in this form, and is marked once its row has `seen` it. `usage` is at the batch's price, and
    `path` is that of the API whose format it is in. One that is `masked` has lost a secret, and its tokens.
    """

    status: int
    body: str
    request_id: str | None
    usage: Usage | None
    path: str
    seen: bool = False
    masked: bool = False


Value = SavedReply | SavedValue | Awaited | BatchResult

encode = msgspec.json.Encoder().encode
_encode_lines = msgspec.json.Encoder().encode_lines
_decode = msgspec.json.Decoder(Value).decode


def stored(value: Value) -> bytes:
    """`value` as it is saved, with secrets masked."""
    return mask_json(encode(value))


def loaded(data: bytes | None) -> Value | None:
    """The value in `data`. One that cannot be read counts as missing, and so is bought again."""
    if data is None:
        return None
    try:
        value: Value = _decode(data)
    except msgspec.MsgspecError:
        return None
    return value


def digest(data: bytes) -> bytes:
    return sha256(data).digest()[:KEY_BYTES]


def model_version(identity: Mapping[str, Any]) -> bytes:
    """The part of a key that stands for a model with this `identity`."""
    return msgspec.json.encode(identity, order="sorted")


def version_of(code: Any, within: tuple[object, ...] = ()) -> list[str]:
    """The fingerprint of a tool or a function. It is quick for code that it has seen before.

    A function that each row makes anew counts by its code, and by the text and the functions that it has been given.
    """
    if type(code) is partial:
        parts, given = [], [code.func, *code.args, *code.keywords.values()]
    elif type(code) is FunctionType:
        parts, given = [_fingerprint(code.__code__, code)], [*(code.__defaults__ or ())]
        for cell in code.__closure__ or ():
            with suppress(ValueError):  # a variable that is not assigned yet
                given.append(cell.cell_contents)
    else:
        parts, given = [_fingerprint(code.__func__ if type(code) is MethodType else code, code)], []
    within = (*within, code)
    for each in given:
        if type(each) is str:
            parts.append(well_formed(each))
        elif callable(each) and not any(each is outer for outer in within):
            parts += version_of(each, within)
    return parts


def _fingerprint(key: object, code: Any) -> str:
    if id(key) not in _versions:
        if len(_versions) >= _MOST_VERSIONS:
            forget_versions()
        if type(code) is FunctionType:
            cells = tuple(CellType(None) for _ in code.__closure__ or ())
            code = FunctionType(code.__code__, code.__globals__, closure=cells)
        _versions[id(key)] = key, "".join(sorted(fingerprint([code]).values()))
    return _versions[id(key)][1]


def forget_versions() -> None:
    """Have `version_of` look at the code again, as each job must: a notebook may have changed what it names."""
    _versions.clear()


class RequestDigests:
    """Digests one row's requests. A request that continues a recent one costs only its new messages."""

    __slots__ = ("_recent",)

    def __init__(self) -> None:
        self._recent: list[tuple[tuple[Message, ...], Any]] = []

    def of(self, model: str, request: Request) -> bytes:
        """Whether the reply is streamed or the prompt cached is no part of it, nor is the order of the parameters."""
        messages, known = tuple(request.messages), 0
        for place, (earlier, _) in enumerate(self._recent):
            if messages[: len(earlier)] == earlier:  # quick, since they are mostly the same objects
                known, (_, hashed) = len(earlier), self._recent.pop(place)
                break
        else:
            hashed = sha256()
            del self._recent[_MOST_CONVERSATIONS:]
        hashed.update(_encode_lines(messages[known:]))
        self._recent.insert(0, (messages, hashed))
        whole, parameters = hashed.copy(), sorted(request.parameters.items())
        whole.update(encode((model, request.embed, request.tools, request.output_schema, parameters)))
        return bytes(whole.digest())


def last_tool_results(messages: Sequence[Message]) -> list[tuple[str, tuple[int, int]]]:
    """For each tool message at the end of a conversation: its tool, and checksums of its place and of its content."""
    found, place = [], len(messages)
    while (place := place - 1) >= 0 and type(message := messages[place]) is ToolMessage:
        found.append((message.name, (crc32(message.tool_call_id.encode(), place), crc32(message.content.encode()))))
    return found
