"""What both servers refuse: requests from web pages, and requests that are too large.

A page can make a browser send requests to 127.0.0.1. They then carry the page's Origin or, if the page has pointed its
own domain name at 127.0.0.1, that name as the Host.
"""

from contextlib import suppress
from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit

from aiohttp import web

from streamflow.llm.errors import ProviderError

LARGEST_REQUEST = 64 * 2**20
OTHER_ORIGIN = "this server does not answer web pages of another origin; call it from a program"


@lru_cache(maxsize=64)
def is_loopback(name: str) -> bool:
    """Whether the host name or address `name` can only mean this machine."""
    try:
        return name == "localhost" or ip_address(name).is_loopback
    except ValueError:
        return False


@lru_cache(maxsize=64)
def refusal(host: str | None, origin: str | None) -> str | None:
    """Why a request with these Host and Origin headers must get a 403, or None if it may be served."""
    try:
        name = urlsplit(f"//{host or ''}").hostname or ""
    except ValueError:
        name = ""
    if not is_loopback(name):
        return "this server answers only to a loopback Host; address it as 127.0.0.1 or localhost"
    return None if origin in (None, f"http://{host}") else OTHER_ORIGIN


async def read_body(http: web.BaseRequest) -> bytes:
    """The whole body. One that is too large is refused as soon as that is known, whatever aiohttp's limit is set to."""
    content = http.content
    if content.at_eof():  # there is none, or a middleware has read it
        return await http.read()
    if content.is_eof():  # it came with its headers, as small ones do, and this way is cheaper
        return content.read_nowait()
    if (http.content_length or 0) <= LARGEST_REQUEST:
        with suppress(web.HTTPRequestEntityTooLarge):
            return await http.clone(client_max_size=LARGEST_REQUEST).read()
    message = f"the request is over the limit of {LARGEST_REQUEST >> 20} MiB"
    raise ProviderError(message, status=413, code="request_too_large")
