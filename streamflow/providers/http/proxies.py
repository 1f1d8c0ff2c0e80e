"""Which proxy the environment names for a URL."""

from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from streamflow.errors import ConfigError
from streamflow.masking import register_secret


def proxy_for(url: str) -> str | None:
    """By `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY`, which may also list networks such as 10.0.0.0/8."""
    parts, proxies = urlsplit(url), getproxies()
    host, port = parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(f"{host}:{port}") or _is_in_a_network(host, proxies.get("no", "")):
        return None
    if "://" not in proxy:
        proxy = f"http://{proxy}"
    if not proxy.startswith(("http://", "https://")):
        variable = f"{parts.scheme.upper()}_PROXY"
        raise ConfigError(f"only HTTP proxies work: set {variable} to one, or add the host to NO_PROXY")
    register_secret(unquote(urlsplit(proxy).password or ""), "password")
    return proxy


def through(label: str, proxy: str | None) -> str:
    """`label` with the proxy that its requests take, if any, and without that proxy's credentials."""
    return f"{label} through the proxy {urlsplit(proxy).netloc.rpartition('@')[2]}" if proxy else label


def _is_in_a_network(host: str, no_proxy: str) -> bool:
    for entry in no_proxy.split(","):
        with suppress(ValueError):  # one of the two is a name
            if ip_address(host) in ip_network(entry.strip().replace("[", "").replace("]", ""), strict=False):
                return True
    return False
