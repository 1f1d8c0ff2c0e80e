"""`--log-requests`: a transport around another, which writes each request and its reply to a file."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from time import perf_counter
from typing import IO, Any

import msgspec

from streamflow.errors import ConfigError
from streamflow.llm.errors import describe
from streamflow.llm.resource import logger
from streamflow.masking import MASK, hide_credentials, mask, mask_all, mask_secrets
from streamflow.providers.http.transport import PUBLIC_HEADERS, HTTPTarget, Receiver, Transport
from streamflow.wire.errors import MAX_REPLY_BYTES, UNREADABLE

# A name such as "key" in these is a tool's argument or a schema's property, and no credential.
_CONTENT_FIELDS = ("messages", "input", "response_format", "text", "output_config")
_STRING_FIELD = re.compile(r'"(\w{1,64})":\s*"((?:[^"\\]++|\\.)*+)"')
_TOKEN_DATA = re.compile(r'"(logprobs|token_ids)":\s*[\[{]')


class LoggingTransport:
    """Appends a line of JSON to `file` as each request ends, in whatever way. Secrets are masked."""

    def __init__(self, inner: Transport, file: IO[bytes]) -> None:
        self._inner, self._file = inner, file
        self._has_warned = False

    async def send(self, target: HTTPTarget, body: bytes, receiver: Receiver) -> None:
        recorder = _Recorder(receiver)
        began, entry = perf_counter(), _request_entry(target, body)
        try:
            await self._inner.send(target, body, recorder)
        except BaseException as error:
            entry["error"] = ": ".join(describe(error))
            raise
        finally:
            self._write(entry | {"response": recorder.entry(), "seconds": round(perf_counter() - began, 6)})

    def add(self, target: HTTPTarget, body: bytes, status: int, reply: bytes) -> None:
        """Log a request that travelled in a batch."""
        response = {"status": status, "headers": {}, "body": mask(reply.decode(errors="replace"))}
        self._write(_request_entry(target, body) | {"response": response, "batch": True})

    def _write(self, entry: dict[str, Any]) -> None:
        try:
            self._file.write(msgspec.json.encode(entry) + b"\n")  # one write, so that processes can share the file
        except OSError as error:  # the reply has been paid for, and matters more than its record
            if not self._has_warned:
                logger.warning("could not write to the request log: %s", error)
            self._has_warned = True


@contextmanager
def logging_to(path: str, inner: Transport) -> Iterator[Transport]:
    """`inner`, logged to the end of the file at `path`. A new file can be read by its owner alone."""
    try:
        descriptor = os.open(Path(path).expanduser(), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    except OSError as error:
        raise ConfigError(f"cannot write the request log {path}: {error.strerror}") from None
    with os.fdopen(descriptor, "ab", buffering=0) as file:
        yield LoggingTransport(inner, file)


class _Recorder:
    """Keeps a copy of what it passes on to `receiver`."""

    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._head: dict[str, Any] | None = None
        self._body = bytearray()

    def on_sent(self, at: float) -> None:
        self._receiver.on_sent(at)

    def on_head(self, status: int, headers: Mapping[str, str]) -> None:
        shown = {name: MASK if name == "set-cookie" else mask(value) for name, value in headers.items()}
        self._head = {"status": status, "headers": shown}
        self._receiver.on_head(status, headers)

    def on_body(self, data: bytes, at: float) -> None:
        if len(self._body) < MAX_REPLY_BYTES:
            self._body += data
        self._receiver.on_body(data, at)

    def entry(self) -> dict[str, Any] | None:
        return self._head and self._head | {"body": _masked_reply(self._body.decode(errors="replace"))}


def _masked_reply(body: str) -> str:
    """`body` without secrets. It is withheld whole if it spells one out in pieces, as a stream or its tokens may."""
    masked, pieces = mask(body), defaultdict(list)
    for name, piece in _STRING_FIELD.findall(masked):
        pieces[name].append(piece)
    is_spelt = any(mask_secrets(text) != text for text in map("".join, pieces.values()))
    return MASK if is_spelt or (_TOKEN_DATA.search(body) and mask_secrets(body) != body) else masked


def _request_entry(target: HTTPTarget, body: bytes) -> dict[str, Any]:
    headers = {name: value if name in PUBLIC_HEADERS else MASK for name, value in target.headers.items()}
    request = {"method": target.method, "url": target.label, "headers": headers, "body": _masked_body(body)}
    return {"time": datetime.now(UTC), "request": request}


def _masked_body(body: bytes) -> Any:
    try:
        fields = msgspec.json.decode(body, type=dict[str, Any])
    except UNREADABLE:
        return mask(body.decode(errors="replace"))
    settings = hide_credentials({name: value for name, value in fields.items() if name not in _CONTENT_FIELDS})
    return {name: settings[name] if name in settings else mask_all(value) for name, value in fields.items()}
