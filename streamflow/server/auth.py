"""Who may use a server: programs on this machine, or whoever has a key, and never a web page of another origin.

A page can make a browser send requests to 127.0.0.1. They then carry the page's Origin or, if the page has pointed its
own domain name at 127.0.0.1, that name as the Host.
"""

import hmac
from collections.abc import Callable
from functools import lru_cache
from ipaddress import ip_address
from typing import TypeVar
from urllib.parse import urlsplit

from streamflow.errors import ConfigError
from streamflow.masking import register_secret
from streamflow.server.exchange import Exchange, HTTPError

T = TypeVar("T")

_OTHER_ORIGIN = "this server does not answer web pages of another origin; call it from a program"


@lru_cache(maxsize=64)
def is_loopback(name: str) -> bool:
    """Whether the host name or address `name` can only mean this machine."""
    try:
        return name == "localhost" or ip_address(name).is_loopback
    except ValueError:
        return False


@lru_cache(maxsize=64)
def refusal(host: str | None, origin: str | None) -> str | None:
    """Why a server with no key must give a 403 to these Host and Origin headers, or None if it need not."""
    try:
        name = urlsplit(f"//{host or ''}").hostname or ""
    except ValueError:
        name = ""
    if not is_loopback(name):
        return "this server answers only to a loopback Host; address it as 127.0.0.1 or localhost"
    return None if origin in (None, f"http://{host}") else _OTHER_ORIGIN


def require_local(exchange: Exchange) -> None:
    """Raise `HTTPError` unless the request comes from a program on this machine."""
    if reason := refusal(exchange.header("host"), exchange.header("origin")):
        raise HTTPError(403, reason)
    # The application that this is mounted in may listen anywhere, and a program can send any Host.
    if exchange.remote and not is_loopback(exchange.remote):
        raise HTTPError(403, "this server requires no key, so it answers only programs on its own machine")


def bearer_key(exchange: Exchange) -> str | None:
    """The request's API key, if it has one. Raises `HTTPError` for a web page of another origin."""
    if (origin := exchange.header("origin")) is not None and origin.partition("://")[2] != exchange.header("host"):
        raise HTTPError(403, _OTHER_ORIGIN)
    scheme, _, key = (exchange.header("authorization") or "").partition(" ")
    return key if key and scheme.lower() == "bearer" else None


def only_for(required: str, granted: T) -> Callable[[str], T | None]:
    """A function of a key that gives `granted` for the `required` one, and None for any other."""
    if not (isinstance(required, str) and required.strip()):
        raise ConfigError("require_key must be text that is not empty")
    register_secret(required)
    expected = required.strip().encode()
    return lambda key: granted if hmac.compare_digest(key.encode(errors="replace"), expected) else None
