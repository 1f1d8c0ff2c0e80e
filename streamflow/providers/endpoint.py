"""One URL and one key, as a model that makes exactly one attempt at each request, within its deadlines."""

import asyncio
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from math import inf
from time import perf_counter
from typing import Any

import msgspec
from msgspec import Struct

from streamflow.errors import ConfigError, Disposition
from streamflow.llm import tracing
from streamflow.llm.errors import ProviderError
from streamflow.llm.model import Listener, Reply, Request
from streamflow.masking import hide_credentials
from streamflow.providers.base import Endpoint
from streamflow.providers.credentials import AuthorizingTransport, Credentials, EphemeralKey
from streamflow.providers.http.direct import DirectTransport
from streamflow.providers.http.request_log import LoggingTransport, logging_to
from streamflow.providers.http.transport import HTTPTarget, Response, Transport, proxy_for, through
from streamflow.providers.options import ModelOptions
from streamflow.wire.codec import Codec
from streamflow.wire.errors import refused
from streamflow.wire.formats import codec_for
from streamflow.wire.stream import Stream

# How long a finished stream may take to end its body, which is what lets the connection be used again.
_LINGER = 1.0
_SHAPING = ("provider_order", "provider_only", "provider_sort", "pin_provider")


class Deadline(Struct, eq=False):
    """One request's deadlines, as `perf_counter` readings. Move `quiet_until` on at each sign of progress."""

    task: asyncio.Task[Any]
    cancelling: int
    until: float
    quiet_until: float
    expired: bool = False

    def timed_out(self) -> bool:
        """On a `CancelledError`: whether it is ours alone. If anyone else asked for it too, theirs wins."""
        return self.expired and self.task.uncancel() <= self.cancelling


class Deadlines:
    """Cancels the task of each deadline that is overdue, late by at most a tenth of `shortest` or half a second."""

    def __init__(self, shortest: float) -> None:
        self._interval = min(shortest / 10, 0.5)
        self._loop = asyncio.get_running_loop()
        self._pending: set[Deadline] = set()
        self._timer: asyncio.TimerHandle | None = None
        self.stop = self._pending.discard

    def start(self, until: float, quiet_until: float) -> Deadline:
        """Set deadlines for the current task, which must pass the result to `stop` on every way out."""
        task = asyncio.current_task(self._loop)
        assert task is not None
        deadline = Deadline(task, task.cancelling(), until, quiet_until)
        self._pending.add(deadline)
        if self._timer is None:
            self._timer = self._loop.call_later(self._interval, self._sweep)
        return deadline

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _sweep(self) -> None:
        now = perf_counter()
        for deadline in [deadline for deadline in self._pending if now > deadline.until or now > deadline.quiet_until]:
            self._pending.remove(deadline)
            deadline.expired = True
            deadline.task.cancel()
        self._timer = self._loop.call_later(self._interval, self._sweep) if self._pending else None


class _OpenEndpoint(msgspec.Struct):
    """What an open endpoint holds. `targets` are by path, each made at its first request."""

    transport: Transport
    proxy: str | None
    deadlines: Deadlines
    key: str | EphemeralKey | None
    targets: dict[str, HTTPTarget] = {}


class _Attempt(Response):
    """Receives one reply. An event stream is decoded as it arrives, and anything else is kept whole."""

    codec: Codec
    request: Request
    listen: Listener | None
    deadline: Deadline
    idle_timeout: float
    stream: Stream[Any] | None = None

    def on_sent(self, at: float) -> None:
        if self.listen is not None:
            self.listen.sent(at)

    def on_head(self, status: int, headers: Mapping[str, str]) -> None:
        # A server may answer a streamed request with plain JSON, above all to report an error.
        kind = headers.get("content-type", "")
        is_events = "event-stream" in kind or (self.request.stream and "json" not in kind and "html" not in kind)
        if is_events and status < 300:
            self.status, self.headers = status, headers
            self.stream = self.codec.stream(self.request, self.listen, headers)
        else:
            Response.on_head(self, status, headers)

    def on_body(self, data: bytes, at: float) -> None:
        if (stream := self.stream) is None:
            Response.on_body(self, data, at)
            return
        if stream.feed(data, at):
            self.deadline.quiet_until = at + self.idle_timeout
        if stream.done:
            self.deadline.quiet_until = min(self.deadline.quiet_until, at + _LINGER)

    def reply(self) -> Reply:
        """What the whole reply says. Raises a `ProviderError` if that is no answer."""
        if self.stream is not None:
            return self.stream.finish()
        assert self.status is not None
        if self.status >= 300:
            raise refused(self.status, self.body(), self.request, self.headers)
        reply = self.codec.decode(self.body(), self.request, self.headers)
        if self.request.stream and self.listen is not None:
            self.listen.chunk(perf_counter(), reply.text, reply.message.thinking or "")
        return reply


class HTTPEndpoint(Endpoint):
    """One URL and one key."""

    url: str
    codec: Codec
    credentials: Credentials
    _while_open: _OpenEndpoint | None = None

    def __init__(
        self,
        name: str,
        codec: Codec,
        credentials: Credentials,
        options: ModelOptions,
        transport: Transport | None = None,
    ) -> None:
        credentials.check()
        self.name = name
        self.vendor = codec.dialect.vendor
        self.url = credentials.shown()
        self.hosted = not options.base_url and credentials.base_url.startswith("https://")
        self.context_window = options.context_window
        self.routing = {key: value for key in _SHAPING if (value := getattr(options, key))}
        self.codec = codec
        self.credentials = credentials
        self._transport = transport
        self._log_path = options.log_requests
        self._timeout = options.timeout
        self._idle_timeout = options.idle_timeout
        self._key_hours = options.ephemeral_key_hours if options.ephemeral_key else None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_while_open": None}

    def preview(self, request: Request) -> dict[str, Any]:
        """The URL and the body that `request` would be sent with. It needs no key, and sends nothing."""
        fresh = type(self.codec)(self.codec.model, self.codec.dialect)  # since a codec remembers what it sent
        codec = codec_for(fresh, request)
        return {
            "url": self.credentials.shown(codec.path),
            "body": hide_credentials(msgspec.json.decode(codec.encode(request))),
        }

    async def open(self, stack: AsyncExitStack) -> None:
        self.credentials.check()  # this may be another process, which knows none of the secrets yet
        given = self.credentials.read_key()
        self._target(self.codec, given)  # what cannot be sent is refused now, and not at the first request
        transport, proxy = self._transport, None
        if transport is None:
            proxy = proxy_for(self.credentials.url(self.codec.path))
            transport = _default_transport(proxy, self.credentials.headers)
        if isinstance(transport, AbstractAsyncContextManager):
            await stack.enter_async_context(transport)
        deadlines = Deadlines(min(self._timeout, self._idle_timeout))
        stack.callback(deadlines.close)
        key: str | EphemeralKey | None = given
        if self._key_hours is not None:
            key = EphemeralKey(transport, self.credentials, self._key_hours)
            stack.push_async_callback(key.delete)
        if self._log_path:  # an ephemeral key's own requests stay out of the log, since a reply holds the key
            transport = stack.enter_context(logging_to(self._log_path, transport))
        if (expiring := self.credentials.expiring) is not None:
            await stack.enter_async_context(expiring)
            transport = AuthorizingTransport(transport, expiring, self.credentials.headers_for)
        self._while_open = _OpenEndpoint(transport, proxy, deadlines, key)
        stack.callback(delattr, self, "_while_open")

    async def key(self) -> str | None:
        key = self._require_open().key
        return await key.secret() if isinstance(key, EphemeralKey) else key

    def use_credentials(self, credentials: Credentials) -> None:
        self.credentials, self.url, self._key_hours = credentials, credentials.shown(), None

    async def complete(self, request: Request, listen: Listener | None = None) -> Reply:
        """Make one attempt, raising a `ProviderError` if it fails. Cancelling it closes its connection."""
        opened = self._while_open or self._require_open()
        codec = codec_for(self.codec, request)
        if (target := opened.targets.get(codec.path)) is None:
            target = opened.targets[codec.path] = self._target(codec, await self.key())
        if tracing.tracer is not None:
            target = target.with_headers(tracing.tracer.headers())
        body = codec.encode(request)
        now = perf_counter()
        deadline = opened.deadlines.start(now + self._timeout, now + self._idle_timeout if request.stream else inf)
        attempt = _Attempt(codec, request, listen, deadline, self._idle_timeout)
        try:
            await opened.transport.send(target, body, attempt)
            return attempt.reply()
        except ProviderError as error:
            failure = error
        except asyncio.CancelledError:
            if not deadline.timed_out():
                raise
            failure = self._timeout_error(deadline)
        finally:
            opened.deadlines.stop(deadline)
        if (stream := attempt.stream) is not None:
            if stream.done and failure.code in ("connection_lost", "timeout", "idle_timeout"):
                return stream.finish()  # only the end of the HTTP body is missing
            failure.usage = failure.usage or stream.usage
        if attempt.status is not None:
            failure.status = attempt.status
            failure.limits = {name: value for name, value in attempt.headers.items() if "ratelimit" in name}
            if failure.code == "auth" and opened.key is None and self.credentials.expiring is None:
                failure.args = (f"{failure}; none was sent to {self.url}, so name its variable with --api-key-env",)
            if attempt.status in (200, 404, 405) and failure.code == "model_not_found" and "/v1" not in self.url:
                failure.args = (f"{failure}; most base URLs end in /v1, and {self.url} does not",)
            if opened.proxy and attempt.status >= 300 and self.url.startswith("http:"):  # the proxy may have said it
                failure.args = (f"{failure} (from {through(self.url, opened.proxy)})",)
        raise failure

    def log_batched(self, codec: Codec, request: Request, status: int, reply: bytes) -> None:
        """Add a request that a batch service has answered to the log of `log_requests`, if there is one."""
        if self._while_open is not None and isinstance(log := self._while_open.transport, LoggingTransport):
            log.add(self._target(codec, None), codec.encode(request), status, reply)

    def _target(self, codec: Codec, key: str | None) -> HTTPTarget:
        headers = self.credentials.headers_with(key, codec.headers)
        return HTTPTarget("POST", self.credentials.url(codec.path), headers, self.credentials.shown(codec.path))

    def _require_open(self) -> _OpenEndpoint:
        if self._while_open is None:
            raise ConfigError(f"{self.name} is not open: call it inside `async with model:`")
        return self._while_open

    def _timeout_error(self, deadline: Deadline) -> ProviderError:
        if deadline.until <= deadline.quiet_until:
            code, why = "timeout", f"gave no whole reply in {self._timeout:g} s; --timeout allows more"
        else:
            code, why = "idle_timeout", f"streamed no output for {self._idle_timeout:g} s; --idle-timeout allows more"
        where = through(self.url, self._while_open.proxy if self._while_open else None)
        return ProviderError(f"{where} {why}", disposition=Disposition.RETRY, code=code)


def _default_transport(proxy: str | None, headers: Mapping[str, str]) -> Transport:
    """Direct connections, unless a proxy applies or the user's headers ask for compression."""
    if proxy is None and "accept-encoding" not in map(str.lower, headers):
        return DirectTransport()
    from streamflow.providers.http.session import SessionTransport

    return SessionTransport()
