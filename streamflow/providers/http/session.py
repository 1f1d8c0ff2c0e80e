"""HTTP, through aiohttp, whose errors are translated here. It is slow to load, so endpoints import this on opening."""

from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from streamflow.errors import ConfigError, Disposition
from streamflow.llm.errors import ProviderError
from streamflow.masking import register_secret
from streamflow.wire.errors import MAX_REPLY_BYTES, refused, too_large

BROKEN = (aiohttp.ClientError, HttpProcessingError)
"""What a request raises when its connection fails."""

LONGEST_HEADER = 1 << 16
CONNECT_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30)
_NOT_CONNECTED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError)


class StaleConnectionError(aiohttp.ClientConnectionError):
    """The server had dropped a kept-alive connection before the request was sent on it."""


def open_session(url: str) -> aiohttp.ClientSession:
    """A session for one origin, with as many connections as its callers need.

    Give each request its own headers, since a session's would also reach a proxy, and `allow_redirects=False`.
    """
    proxy = proxy_for(URL(url))
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=CONNECT_TIMEOUT,
        cookie_jar=aiohttp.DummyCookieJar(),
        proxy=proxy,
        max_field_size=LONGEST_HEADER,
    )


async def read_body(content: aiohttp.StreamReader, declared: int | None) -> bytes:
    """The whole body, refused as soon as it is known to be too large."""
    pieces: list[bytes] = []
    size = 0
    while max(size, declared or 0) <= MAX_REPLY_BYTES:
        if not (piece := await content.readany()):
            return b"".join(pieces)
        pieces.append(piece)
        size += len(piece)
    raise too_large()


def translate(error: Exception, url: str, label: str) -> ProviderError:
    """The `ProviderError` for one of `BROKEN`. `label` is `url` without its secrets."""
    if isinstance(error, aiohttp.ClientHttpProxyError) and error.status == 407:
        return refused(error.status, error.message.encode(errors="replace"), None, {})
    disposition = Disposition.RETRY
    # The text of a ClientResponseError includes the URL with its query.
    cause = error.message if isinstance(error, aiohttp.ClientResponseError | HttpProcessingError) else str(error)
    cause = " ".join(cause.replace(str(URL(url)), label).split())
    if isinstance(error, StaleConnectionError):
        code, why = "stale_connection", f"{label} had closed a kept-alive connection"
    elif isinstance(error, _NOT_CONNECTED):
        code, why = "connect", f"could not connect to {label}: {cause}"
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            disposition = Disposition.STOP_JOB
    else:
        code, why = "connection_lost", f"the connection to {label} broke: {cause}"
    return ProviderError(why, disposition=disposition, code=code)


def proxy_for(url: URL) -> URL | None:
    # aiohttp's trust_env would look this up in a thread for every request, and read .netrc as well.
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(f"{url.host}:{url.port}"):
        return None
    if "://" not in proxy:
        proxy = f"http://{proxy}"
    if not proxy.startswith(("http://", "https://")):
        raise ConfigError(f"only HTTP proxies work: set {url.scheme.upper()}_PROXY to one, or add the host to NO_PROXY")
    found = URL(proxy)
    register_secret(found.password or "", "password")
    return found
