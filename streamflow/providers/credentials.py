"""Where an endpoint is, and the secrets that go there and nowhere else: fixed, expiring and ephemeral keys."""

import asyncio
import os
import re
import subprocess
from base64 import b64encode, urlsafe_b64decode
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from copy import copy
from datetime import UTC, datetime, timedelta
from math import inf
from time import perf_counter, time
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from streamflow.errors import ConfigError, Disposition
from streamflow.flow.tasks import cancel_all, finish, start_task
from streamflow.flow.threads import without_blocking
from streamflow.llm.errors import ProviderError
from streamflow.llm.resource import Resource, logger
from streamflow.llm.usage import current_meter
from streamflow.masking import MASK, forget_secret, mask, register_secret
from streamflow.providers.http.transport import PUBLIC_HEADERS, HTTPTarget, Receiver, Response, Transport, check_headers
from streamflow.wire.errors import UNREADABLE, refused

KeyFunction = Callable[[], str | Awaitable[str]]

REFUSALS = (401, 403)  # Bedrock's answer to an expired key is 403
_FAILED = "could not get a key: "
_FETCH_SECONDS = 60.0
_ASSUMED_LIFE = 600.0  # seconds, of a key that does not state its own
_SECONDS_AFTER_FAILURE = 10.0
_MASKED_KEYS = 16  # each slows the masking of every answer, and no request in flight carries an older one

_PUBLIC_QUERY = ("api-version",)

_MANAGEMENT_SECONDS = 15
_DELETE_DELAYS = (0.0, 0.2, 1.0)


class _Claims(Struct):
    exp: float


class ExpiringKey(Resource):
    """One call of `function` serves all requests. Halfway through a key's life the next is fetched in the background.

    Opening it fetches the first key, unless it has one. A pickled copy has none.
    """

    _key: str | None = None
    _fetching: asyncio.Task[str | ProviderError] | None = None
    _fetched_at = _renew_at = _expires_at = -inf

    def __init__(self, function: KeyFunction) -> None:
        self._function = function
        self._masked: deque[str] = deque()

    def __getstate__(self) -> dict[str, Any]:
        return {"_function": self._function, "_masked": deque()}

    async def open(self, stack: AsyncExitStack) -> None:
        stack.push_async_callback(self._stop_fetching)
        try:
            await self.current()
        except ProviderError as error:
            raise ConfigError(str(error), code="missing_key") from None

    async def current(self) -> str:
        """The key to send. Raises a `ProviderError`, as for an outage, if there is none and none can be fetched."""
        now = time()  # not a monotonic clock, which stands still while a laptop sleeps
        if self._fetching is None and now >= self._renew_at:
            self._fetching = start_task(self._fetch(), "streamflow key")
        if self._key is not None and now < self._expires_at:
            return self._key
        assert self._fetching is not None
        if isinstance(outcome := await asyncio.shield(self._fetching), str):
            return outcome
        raise ProviderError(str(outcome), disposition=Disposition.RETRY, code="connect")

    async def after_refusal(self, sent_at: float) -> str:
        """The key to send once the one that was current at `sent_at`, by `perf_counter`, has been refused."""
        if sent_at >= self._fetched_at:
            self._key, self._renew_at = None, -inf
        return await self.current()

    def use(self, key: str) -> None:
        """Take `key` as just fetched."""
        register_secret(key)
        if key not in self._masked:
            self._masked.append(key)
            if len(self._masked) > _MASKED_KEYS:
                forget_secret(self._masked.popleft())
        now, life = time(), _seconds_left(key)
        self._key, self._fetched_at = key, perf_counter()
        self._renew_at, self._expires_at = now + life / 2, now + life

    async def _fetch(self) -> str | ProviderError:
        try:
            async with asyncio.timeout(_FETCH_SECONDS):
                key = _checked(await without_blocking(self._function))
        except Exception as error:
            why = mask(_FAILED + (str(error).removeprefix(_FAILED) or type(error).__name__))
            if self._key is None:
                return ProviderError(why)
            logger.warning("%s; the one before is used meanwhile", why)
            self._renew_at, self._expires_at = time() + _SECONDS_AFTER_FAILURE, inf
            return self._key
        finally:
            self._fetching = None
        logger.debug("a key was fetched")
        self.use(key)
        return key

    async def _stop_fetching(self) -> None:
        if self._fetching is not None:
            await cancel_all(self._fetching)
            self._fetching = None  # a task that is cancelled before its start has run no `finally`


def _checked(key: object) -> str:
    if not isinstance(key, str):
        raise TypeError(f"the api_key function must return a str, not {type(key).__name__}")
    if not (key := key.strip()) or not (key.isascii() and key.isprintable()):
        raise ValueError("it must be one line of ASCII text, and " + ("is not" if key else "is empty"))
    return key


def _seconds_left(key: str) -> float:
    """A JWT, such as Entra's token, says when it expires. If that is past, our clock may be wrong."""
    try:
        _, claims, _ = key.split(".")
        left = msgspec.json.decode(urlsafe_b64decode(claims + "=="), type=_Claims).exp - time()
    except (ValueError, msgspec.DecodeError):
        return _ASSUMED_LIFE
    return left if left > 0 else _ASSUMED_LIFE


def run_key_command(command: str) -> str:
    """What a shell command prints. An error does not quote the command, which may hold a secret."""
    try:
        done = subprocess.run(
            command, shell=True, stdin=subprocess.DEVNULL, capture_output=True, timeout=_FETCH_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError from None
    if done.returncode:
        said = " ".join(mask(done.stderr.decode(errors="replace")).split())[-500:]
        raise ChildProcessError(f"--api-key-command exited with {done.returncode}" + (said and f": {said}"))
    return done.stdout.decode(errors="replace")


class AuthorizingTransport:
    """Adds the current key to each request, and sends a refused request once more if there is then another key."""

    def __init__(self, inner: Transport, key: ExpiringKey, headers_for: Callable[[str], Mapping[str, str]]) -> None:
        self._inner, self._key, self._headers_for = inner, key, headers_for

    async def send(self, target: HTTPTarget, body: bytes, receiver: Receiver) -> None:
        key = await self._key.current()
        first, sent_at = _HeldIfRefused(receiver), perf_counter()
        await self._inner.send(target.with_headers(self._headers_for(key)), body, first)
        if (refusal := first.refusal) is None:
            return
        if (fresh := await self._key.after_refusal(sent_at)) != key:
            await self._inner.send(target.with_headers(self._headers_for(fresh)), body, receiver)
        else:
            assert refusal.status is not None
            receiver.on_head(refusal.status, refusal.headers)
            receiver.on_body(refusal.body(), perf_counter())


class _HeldIfRefused:
    """Passes a reply on to `receiver`, unless it refuses the key."""

    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self.refusal: Response | None = None

    def on_sent(self, at: float) -> None:
        self._receiver.on_sent(at)

    def on_head(self, status: int, headers: Mapping[str, str]) -> None:
        if status in REFUSALS:
            self._receiver = self.refusal = Response()
        self._receiver.on_head(status, headers)

    def on_body(self, data: bytes, at: float) -> None:
        self._receiver.on_body(data, at)


class Credentials(Struct, frozen=True, kw_only=True):
    """The key is `key` or `expiring`, or else is read from `key_env` when it is needed. With none, none is sent."""

    base_url: str
    key: str | None = None
    expiring: ExpiringKey | None = None
    key_env: str | None = None
    key_optional: bool = False
    key_headers: tuple[str, ...] = ("Authorization",)
    headers: dict[str, str] = {}

    def __repr__(self) -> str:
        return f"Credentials({self.shown()!r})"

    def without_key(self) -> "Credentials":
        """A copy that may be pickled for another process."""
        return replace(self, key=None, expiring=None)

    def check(self) -> None:
        """Register the secrets, and refuse a URL or a header that cannot be sent."""
        for name, value in (("key", self.key or ""), *self.headers.items()):
            if name.lower() not in PUBLIC_HEADERS:
                register_secret(value, name)
                register_secret(value.strip().removeprefix("Bearer ").removeprefix("Basic "), name)
        try:
            parts = urlsplit(self.base_url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or re.search(r"\s", self.base_url):
            shown = re.sub(r"(?s)^(\w+://)?.*@|\?.*", r"\1", self.base_url)
            raise ConfigError(f"the base URL {shown!r} should look like http://localhost:8000/v1")
        for name, value in parse_qsl(parts.query):
            if name not in _PUBLIC_QUERY:
                register_secret(value, name)
        register_secret(unquote(parts.password or parts.username or ""), "password")
        check_headers(self.headers)

    def url(self, path: str) -> str:
        """The URL of `path`, with the base URL's query and without its credentials."""
        parts = urlsplit(self.base_url)
        path = f"{parts.path.rstrip('/')}/{path}".rstrip("/")
        return parts._replace(netloc=parts.netloc.rpartition("@")[2], path=path, fragment="").geturl()

    def shown(self, path: str = "") -> str:
        """`url`, fit for a log."""
        url, _, query = self.url(path).partition("?")
        pairs = [f"{name}={value if name in _PUBLIC_QUERY else MASK}" for name, value in parse_qsl(query)]
        return f"{url}?{'&'.join(pairs)}" if pairs else url

    def read_key(self) -> str | None:
        key = (self.key or os.environ.get(self.key_env or "", "")).strip()
        if not key and self.key_env and not self.key_optional:
            raise ConfigError(f"{self.key_env} is not set: put the key for {self.shown()} in it", code="missing_key")
        register_secret(key)
        if not key.isprintable():
            raise ConfigError("the key holds a line break or another control character; remove it")
        return key or None

    def headers_for(self, key: str) -> dict[str, str]:
        """The headers that carry `key`."""
        return {name.lower(): f"Bearer {key}" if name == "Authorization" else key for name in self.key_headers}

    def headers_with(self, key: str | None, fixed: Mapping[str, str]) -> dict[str, str]:
        """The headers of every request, by lower-case name. The user's own win."""
        headers = {"content-type": "application/json", "user-agent": "streamflow", **fixed}
        if key is not None:
            headers |= self.headers_for(key)
        if (parts := urlsplit(self.base_url)).username is not None:
            if "authorization" in headers or self.expiring:
                raise ConfigError("give either a key or credentials in the base URL, not both")
            basic = b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
            register_secret(basic)
            headers["authorization"] = f"Basic {basic}"
        return headers | {name.lower(): value for name, value in self.headers.items()}


class _Entry(Struct):
    hash: str


class _Created(Struct):
    key: str
    data: _Entry


class EphemeralKey:
    """Made by the first call that needs it, however many race. `credentials` holds the management key."""

    def __init__(self, transport: Transport, credentials: Credentials, hours: float) -> None:
        self._transport = transport
        self._credentials = credentials
        self._headers = credentials.headers_with(credentials.read_key(), {})
        self._lifetime = timedelta(hours=hours)
        self._creation: asyncio.Task[_Created | ProviderError] | None = None

    async def secret(self) -> str:
        """The key. Cancelling a caller does not stop its creation, so that `delete` learns what to delete."""
        creation = self._creation = self._creation or start_task(self._create(), "create key")
        created = await asyncio.shield(creation)
        if isinstance(created, _Created):
            return created.key
        if self._creation is creation:
            self._creation = None
        raise copy(created)

    async def delete(self) -> None:
        """Delete the key, if there is one. A cancellation waits for that, and is then raised."""
        await finish(self._delete())

    async def _create(self) -> _Created | ProviderError:
        expiry = datetime.now(UTC) + self._lifetime
        fields: dict[str, object] = {"name": "streamflow", "expires_at": f"{expiry:%Y-%m-%dT%H:%M:%SZ}"}
        meter = current_meter.get()
        if meter is not None and meter.account is not None and meter.account.remaining is not None:
            fields |= {"limit": meter.account.remaining, "include_byok_in_limit": True}
        try:
            reply = await self._call("POST", "keys", msgspec.json.encode(fields))
            created = msgspec.json.decode(reply, type=_Created)
        except ProviderError as error:
            # No prompt was sent, so nothing was billed; and no row is to blame.
            passing = error.disposition in (Disposition.RETRY, Disposition.THROTTLE)
            return ProviderError(
                f"could not make an ephemeral key: {error}",
                disposition=error.disposition if passing else Disposition.STOP_JOB,
                code="connect" if passing else error.code,
                status=error.status,
                retry_after=error.retry_after,
            )
        except UNREADABLE:  # the body is not shown, since it may hold the key
            why = "could not make an ephemeral key: the reply names none"
            return ProviderError(why, disposition=Disposition.STOP_JOB, code="auth")
        register_secret(created.key)
        return created

    async def _delete(self) -> None:
        created = await self._creation if self._creation else None
        if not isinstance(created, _Created):
            return
        for delay in _DELETE_DELAYS:
            await asyncio.sleep(delay)
            try:
                await self._call("DELETE", f"keys/{quote(created.data.hash, safe='')}", b"")
            except ProviderError as error:
                if error.status == 404:  # an earlier attempt got through
                    return
                failure = error
            else:
                return
        raise ProviderError(f"the ephemeral key {created.data.hash} stays until it expires: {failure}")

    async def _call(self, method: str, path: str, body: bytes) -> bytes:
        target = HTTPTarget(method, self._credentials.url(path), self._headers, self._credentials.shown(path))
        response = Response()
        try:
            async with asyncio.timeout(_MANAGEMENT_SECONDS):
                await self._transport.send(target, body, response)
        except TimeoutError:
            why = f"no reply in {_MANAGEMENT_SECONDS} s"
            raise ProviderError(why, disposition=Disposition.RETRY, code="timeout") from None
        if response.status is not None and response.status >= 300:
            raise refused(response.status, response.body(), None, response.headers)
        return response.body()
