"""Keys that expire: fetched by a function or a command of the user's, and replaced in time or once refused."""

import asyncio
import subprocess
from base64 import urlsafe_b64decode
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from math import inf
from time import perf_counter, time
from typing import Any

import msgspec
from msgspec import Struct

from streamflow.errors import ConfigError, Disposition
from streamflow.flow.tasks import cancel_all, start_task
from streamflow.flow.threads import without_blocking
from streamflow.llm.errors import ProviderError
from streamflow.llm.resource import Resource, logger
from streamflow.masking import forget_secret, mask, register_secret
from streamflow.providers.http.transport import HTTPTarget, Receiver, Response, Transport

KeyFunction = Callable[[], str | Awaitable[str]]

REFUSALS = (401, 403)  # Bedrock's answer to an expired key is 403
_FAILED = "could not get a key: "
_FETCH_SECONDS = 60.0
_ASSUMED_LIFE = 600.0  # seconds, of a key that does not state its own
_SECONDS_AFTER_FAILURE = 10.0
_MASKED_KEYS = 16  # each slows the masking of every answer, and no request in flight carries an older one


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
