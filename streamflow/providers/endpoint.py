"""One URL and one key, as a model that makes exactly one attempt at each request."""

import asyncio
from contextlib import AsyncExitStack
from functools import partial
from math import inf
from time import perf_counter
from typing import TYPE_CHECKING, Any

import msgspec

from streamflow.errors import ConfigError, Disposition
from streamflow.llm.errors import ProviderError
from streamflow.llm.model import Listener, Reply, Request
from streamflow.masking import hide_credentials
from streamflow.providers.base import Endpoint
from streamflow.providers.credentials import Credentials
from streamflow.providers.deadlines import Deadline, Deadlines
from streamflow.providers.ephemeral import EphemeralKey
from streamflow.providers.options import ModelOptions
from streamflow.wire.codec import Codec
from streamflow.wire.errors import refused
from streamflow.wire.stream import Stream

if TYPE_CHECKING:
    from aiohttp import ClientSession

    from streamflow.providers.http.route import Response, Route

# How long a finished stream may take to end its body, which is what lets the connection be used again.
_LINGER = 1.0
_SHAPING = ("provider_order", "provider_only", "provider_sort", "pin_provider")


class _OpenEndpoint(msgspec.Struct):
    """What an open endpoint holds. `route` is None until an ephemeral key has been made."""

    session: "ClientSession"
    deadlines: Deadlines
    key: str | EphemeralKey | None
    route: "Route | None" = None


class HTTPEndpoint(Endpoint):
    """One URL and one key."""

    url: str
    codec: Codec
    credentials: Credentials
    _link: _OpenEndpoint | None = None

    def __init__(self, name: str, codec: Codec, credentials: Credentials, options: ModelOptions) -> None:
        credentials.check()
        self.name = name
        self.vendor = codec.dialect.vendor
        self.url = credentials.shown()
        self.hosted = not options.base_url and credentials.base_url.startswith("https://")
        self.context_window = options.context_window
        self.routing = {key: value for key in _SHAPING if (value := getattr(options, key))}
        self.codec = codec
        self.credentials = credentials
        self._timeout = options.timeout
        self._idle_timeout = options.idle_timeout
        self._key_hours = options.ephemeral_key_hours if options.ephemeral_key else None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_link": None}

    def preview(self, request: Request) -> dict[str, Any]:
        """The URL and the body that `request` would be sent with. It needs no key, and sends nothing."""
        codec = type(self.codec)(
            self.codec.model, self.codec.dialect
        )  # a fresh one, since a codec remembers what it sent
        return {
            "url": self.credentials.shown(codec.path),
            "body": hide_credentials(msgspec.json.decode(codec.encode(request))),
        }

    async def open(self, stack: AsyncExitStack) -> None:
        from streamflow.providers.http.session import open_session

        self.credentials.check()  # this may be another process, which knows none of the secrets yet
        key: str | EphemeralKey | None = self.credentials.read_key()
        session = await stack.enter_async_context(open_session(self.credentials.url(self.codec.path)))
        deadlines = Deadlines(min(self._timeout, self._idle_timeout))
        stack.callback(deadlines.close)
        if self._key_hours is not None:
            key = EphemeralKey(session, self.credentials, self._key_hours)
            stack.push_async_callback(key.delete)
        link = self._link = _OpenEndpoint(session, deadlines, key)
        stack.callback(delattr, self, "_link")
        if not isinstance(key, EphemeralKey):
            self._route(link, key)

    async def key(self) -> str | None:
        key = self._opened_link().key
        return await key.secret() if isinstance(key, EphemeralKey) else key

    def use_credentials(self, credentials: Credentials) -> None:
        self.credentials, self.url, self._key_hours = credentials, credentials.shown(), None

    async def complete(self, request: Request, listen: Listener | None = None) -> Reply:
        """Make one attempt, raising a `ProviderError` if it fails. Cancelling it closes its connection."""
        link = self._link or self._opened_link()
        route = link.route or self._route(link, await self.key())
        codec = self.codec
        body = codec.encode(request)
        now = perf_counter()
        deadline = link.deadlines.start(now + self._timeout, now + self._idle_timeout if request.stream else inf)
        on_sent = None if listen is None else listen.sent
        response = stream = None
        try:
            response = await route.post(body, on_sent)
            headers = response.headers
            if response.status >= 300:
                raise self._refusal(response, await response.read(), request)
            # A server may answer a streamed request with plain JSON, above all to report an error.
            kind = headers.get("Content-Type", "")
            if "event-stream" in kind or (request.stream and "json" not in kind and "html" not in kind):
                stream = codec.stream(request, listen, headers)
                await response.stream(partial(self._take, stream, deadline))
                return stream.finish()
            body = await response.read()
            reply = codec.decode(body, request, headers)
            if listen is not None and request.stream:
                listen.chunk(perf_counter(), reply.text, reply.message.thinking or "")
            return reply
        except BaseException as error:
            if (failure := self._failure(error, deadline)) is None:
                raise
        finally:
            link.deadlines.stop(deadline)
            if response is not None:
                response.release()
        if stream is not None:
            if stream.done and failure.code in ("connection_lost", "timeout", "idle_timeout"):
                return stream.finish()  # only the end of the HTTP body is missing
            failure.usage = failure.usage or stream.usage
        if response is not None:
            failure.status = response.status
            failure.limits = {k.lower(): v for k, v in response.headers.items() if "ratelimit" in k.lower()}
        raise failure

    def _route(self, link: _OpenEndpoint, key: str | None) -> "Route":
        from streamflow.providers.http.route import Route

        headers = self.credentials.headers_with(key, self.codec.headers)
        link.route = link.route or Route(link.session, self.credentials.url(self.codec.path), headers)
        return link.route

    def _take(self, stream: Stream[Any], deadline: Deadline, data: bytes, at: float) -> None:
        if stream.feed(data, at):
            deadline.quiet_until = at + self._idle_timeout
        if stream.done:
            deadline.quiet_until = min(deadline.quiet_until, at + _LINGER)

    def _opened_link(self) -> _OpenEndpoint:
        if self._link is None:
            raise ConfigError(f"{self.name} is not open: call it inside `async with model:`")
        return self._link

    def _refusal(self, response: "Response", body: bytes, request: Request) -> ProviderError:
        error = refused(response.status, body, request, response.headers)
        if error.code == "auth" and self._opened_link().key is None:
            error.args = (f"{error}; none was sent to {self.url}, so name its variable with --api-key-env",)
        return error

    def _failure(self, error: BaseException, deadline: Deadline) -> ProviderError | None:
        """What `error` means, if it is a failure of the attempt. A caller's cancellation is not."""
        from streamflow.providers.http.session import BROKEN, translate

        if isinstance(error, ProviderError):
            return error
        if isinstance(error, BROKEN):
            return translate(error, self.credentials.url(self.codec.path), self.url)
        if not (isinstance(error, asyncio.CancelledError) and deadline.timed_out()):
            return None
        if deadline.until <= deadline.quiet_until:
            code, why = "timeout", f"gave no whole reply in {self._timeout:g} s; --timeout allows more"
        else:
            code, why = "idle_timeout", f"streamed no output for {self._idle_timeout:g} s; --idle-timeout allows more"
        return ProviderError(f"{self.url} {why}", disposition=Disposition.RETRY, code=code)
