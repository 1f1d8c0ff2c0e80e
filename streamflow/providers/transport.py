"""HTTP, through aiohttp, whose errors are translated here. It is slow to load, so endpoints import this on opening."""

from collections.abc import Awaitable, Callable, Mapping
from io import BytesIO
from time import perf_counter
from typing import Any
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError
from yarl import URL

from streamflow.errors import ConfigError, Disposition
from streamflow.llm.errors import ProviderError
from streamflow.providers.tap import Tap, TimedBody
from streamflow.wire.errors import MAX_REPLY_BYTES, too_large

_CONNECT_SECONDS = 30
_STALE_SECONDS = 5  # a server that hangs up later than this had taken the request
_LARGE_BODY = 1 << 20  # aiohttp wants anything larger as a file, to write it in pieces
_LONGEST_HEADER = 1 << 16
_NOT_CONNECTED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError)


class _StaleConnectionError(aiohttp.ClientConnectionError):
    pass


class _Response(aiohttp.ClientResponse):
    """Taps its socket, and tells a kept-alive one that the server had dropped from a new one.

    Tracing would do both, at far more cost.
    """

    tap: Tap

    async def start(self, connection: Connection) -> aiohttp.ClientResponse:
        socket, began = connection.transport, perf_counter()
        protocol: Any = socket.get_protocol() if socket else None
        reused = isinstance(protocol, Tap)
        self.tap = protocol if reused else Tap(protocol)
        if socket and not reused:
            socket.set_protocol(self.tap)
        try:
            return await super().start(connection)
        except aiohttp.ClientConnectionError as error:
            # A disconnect carries the part of the head that had arrived, if any had.
            silent = isinstance(getattr(error, "message", ""), str)
            if reused and silent and perf_counter() - began < _STALE_SECONDS:
                raise _StaleConnectionError from error
            raise


class Transport:
    """A pool of connections to one origin, as large as its callers make it. It follows no redirect."""

    BROKEN = (aiohttp.ClientError, HttpProcessingError)
    """What a request raises when its connection fails."""

    def __init__(self, url: str, label: str) -> None:
        self.url = URL(url)
        self.label = label
        proxy = _proxy_for(self.url)
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            response_class=_Response,
            proxy=proxy,
            max_field_size=_LONGEST_HEADER,
        )

    def send(
        self,
        method: str,
        url: URL | str,
        headers: Mapping[str, str],
        body: bytes,
        on_sent: Callable[[float], None] | None = None,
    ) -> Awaitable[aiohttp.ClientResponse]:
        """Resolves when the reply's head has arrived. Read its body to the end, or close it."""
        data: object = body
        if len(body) > _LARGE_BODY:
            data = BytesIO(body)
            if on_sent is not None:
                on_sent(perf_counter())
        elif on_sent is not None:
            data = TimedBody(body, on_sent)
        return self.session.request(method, url, data=data, headers=headers, allow_redirects=False)

    @staticmethod
    async def read(response: aiohttp.ClientResponse) -> bytes:
        """The whole body, refused as soon as it is known to be too large."""
        content = response.content
        body = await content.readany()
        if content.at_eof():
            return body
        pieces, size = [body], len(body)
        declared = response.content_length or 0
        while max(size, declared) <= MAX_REPLY_BYTES:
            if not (piece := await content.readany()):
                return b"".join(pieces)
            pieces.append(piece)
            size += len(piece)
        raise too_large()

    @staticmethod
    async def stream(response: aiohttp.ClientResponse, take: Callable[[bytes, float], None]) -> None:
        """Give `take` each piece of the body, with the time at which it came, from the socket's own callback.

        What `take` raises is raised here.
        """
        assert isinstance(response, _Response)
        content, tap = response.content, response.tap

        def hand_over(at: float) -> None:
            try:
                while data := content.read_nowait():
                    take(data, at)
            except Exception as error:
                content.set_exception(error)

        hand_over(tap.at)
        if not (content.is_eof() or content.exception()):
            tap.on_data = hand_over
            try:
                await content.wait_eof()
            finally:
                tap.on_data = None
            hand_over(perf_counter())  # the end of a connection may release the last of a compressed body
        if error := content.exception():
            raise error

    def translate(self, error: Exception, status: int | None) -> ProviderError:
        """The `ProviderError` for one of `BROKEN`."""
        disposition = Disposition.RETRY
        # The text of a ClientResponseError includes the URL with its query.
        cause = error.message if isinstance(error, aiohttp.ClientResponseError) else str(error)
        cause = " ".join(cause.replace(str(self.url), self.label).split())
        if isinstance(error, _StaleConnectionError):
            code, why = "stale_connection", f"{self.label} had closed a kept-alive connection"
        elif isinstance(error, _NOT_CONNECTED):
            code, why = "connect", f"could not connect to {self.label}: {cause}"
            if isinstance(error, aiohttp.ClientConnectorCertificateError):
                disposition = Disposition.STOP_JOB
        else:
            code, why = "connection_lost", f"the connection to {self.label} broke: {cause}"
        return ProviderError(why, disposition=disposition, code=code, status=status)


def _proxy_for(url: URL) -> URL | None:
    # aiohttp's trust_env would look this up in a thread for every request, and read .netrc as well.
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(f"{url.host}:{url.port}"):
        return None
    if "://" not in proxy:
        proxy = f"http://{proxy}"
    if not proxy.startswith(("http://", "https://")):
        raise ConfigError(f"only HTTP proxies work: set {url.scheme.upper()}_PROXY to one, or add the host to NO_PROXY")
    return URL(proxy)
