"""An OpenRouter key that lives only as long as the model is open."""

import asyncio
from copy import copy
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import msgspec
from msgspec import Struct

from streamflow.errors import Disposition
from streamflow.flow.tasks import finish
from streamflow.llm.errors import ProviderError
from streamflow.llm.usage import current_meter
from streamflow.masking import register_secret
from streamflow.providers.credentials import Credentials
from streamflow.providers.http.transport import HTTPTarget, Response, Transport
from streamflow.wire.errors import UNREADABLE, refused

_SECONDS = 15
_DELETE_DELAYS = (0.0, 0.2, 1.0)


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
        creation = self._creation = self._creation or asyncio.create_task(self._create(), name="create key")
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
            async with asyncio.timeout(_SECONDS):
                await self._transport.send(target, body, response)
        except TimeoutError:
            raise ProviderError(f"no reply in {_SECONDS} s", disposition=Disposition.RETRY, code="timeout") from None
        if response.status is not None and response.status >= 300:
            raise refused(response.status, response.body(), None, response.headers)
        return response.body()
