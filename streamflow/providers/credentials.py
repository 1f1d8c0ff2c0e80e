"""Where an endpoint is, and the secrets that go there and nowhere else."""

import os
import re
from base64 import b64encode
from collections.abc import Mapping
from urllib.parse import parse_qsl, unquote, urlsplit

from msgspec import Struct
from msgspec.structs import replace

from streamflow.errors import ConfigError
from streamflow.masking import MASK, register_secret
from streamflow.providers.expiring import ExpiringKey
from streamflow.providers.http.transport import PUBLIC_HEADERS, check_headers

_PUBLIC_QUERY = ("api-version",)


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
