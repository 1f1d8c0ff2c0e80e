"""Keeps web pages away from a server on loopback.

A page can make a browser send requests to 127.0.0.1. They then carry the page's Origin or, if the page has pointed its
own domain name at 127.0.0.1, that name as the Host.
"""

from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit

LARGEST_REQUEST = 64 * 2**20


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
    if origin is not None and origin != f"http://{host}":
        return "this server does not answer web pages of another origin; call it from a program"
    return None
