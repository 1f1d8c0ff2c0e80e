"""The tools of MCP servers, as `Tool`s."""

import asyncio
import os
import re
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from msgspec import Struct

from streamflow.atomic import StrPath
from streamflow.errors import ConfigError, MissingExtraError
from streamflow.flow.contexts import asynccontextmanager
from streamflow.llm.redaction import map_text
from streamflow.llm.tools import Tool, ToolResult
from streamflow.masking import register_secret

if TYPE_CHECKING:
    from streamflow.chat.mcp_connection import MCPConnection

_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
_SECRET_NAME = re.compile(r"key|token|secret|passw|credential|authorization|cookie", re.IGNORECASE)

# Keys are compared without case, "_" or "-". The lists go by the names that other MCP clients give them.
_ALLOW_LISTS = {"allowedtools", "allowtools", "enabledtools", "includetools", "includedtools", "tools"}
_DENY_LISTS = {
    *("disabledtools", "disabletools", "disallowedtools", "deniedtools", "denytools"),
    *("blockedtools", "excludetools", "excludedtools"),
}
_FOR_OTHER_CLIENTS = {"autoapprove", "alwaysallow"}  # these waive an approval that is not asked for here by default
_SOUNDS_LIKE_A_GUARD = re.compile(r"tools|approv|confirm|permission|(allow|deny|block|white|black)list|^(allow|deny)$")


class Server(Struct, frozen=True):
    """One entry of `mcpServers`."""

    type: Literal["stdio", "http", "streamable-http", "streamableHttp", "sse"] | None = None
    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = {}
    approval: Literal["never", "once", "always"] = "never"
    replay: bool | None = None


class _Entry(Struct, frozen=True):
    """A server, with the lists of names or patterns that say which of its tools are offered."""

    server: Server
    allow: list[list[str]]
    deny: list[str]
    where: str

    def offered(self, names: list[str]) -> set[str]:
        """Those of the server's tools that every allow list has, and no deny list."""
        for pattern in chain(*self.allow):
            if not _matching(names, [pattern]):
                raise ConfigError(f"{self.where} has no tool {pattern!r}; its tools are {', '.join(names)}")
        left = set(names) - _matching(names, self.deny)
        for patterns in self.allow:
            left &= _matching(names, patterns)
        for pattern in self.deny:
            # A denied tool that the server no longer has does no harm. A misspelt one would leave the real one on.
            if not _matching(names, [pattern]) and (near := get_close_matches(pattern, left, n=1, cutoff=0.8)):
                raise ConfigError(f"{self.where} has no tool {pattern!r} to deny; did you mean {near[0]!r}?")
        return left


class _Document(Struct, rename={"servers": "mcpServers"}):
    servers: dict[str, dict[str, Any]]


_KEYS = (*Server.__struct_fields__, "disabled", "enabled")


@asynccontextmanager
async def open_mcp(source: StrPath | Mapping[str, Any], *, timeout: float = 600.0) -> AsyncIterator[list[Tool]]:
    """Connect to the servers of an `mcpServers` JSON file, or of such a mapping, and give all their tools.

    Every call to a server shares one connection, and may take `timeout` seconds. Leaving closes the connections and
    ends the servers' processes.
    """
    entries = await _read(source)
    if find_spec("mcp") is None:
        raise MissingExtraError("MCP", "mcp")
    from streamflow.chat.mcp_connection import MCPConnection

    connections = [MCPConnection(name, entry.server, timeout) for name, entry in entries.items()]
    async with AsyncExitStack() as stack:
        for connection in connections:
            connection.start()  # all at once, as each may take seconds
            stack.push_async_callback(connection.close)
        listed = []
        for connection in connections:
            specs = await connection.list_tools()
            offered = entries[connection.name].offered([spec.name for spec in specs])
            listed += [(connection, spec) for spec in specs if spec.name in offered]
        uses = Counter(spec.name for _, spec in listed)
        yield [_as_tool(connection, spec, shared=uses[spec.name] > 1) for connection, spec in listed]


def _as_tool(connection: "MCPConnection", spec: Any, shared: bool) -> Tool:
    async def execute(arguments: dict[str, Any]) -> ToolResult:
        return await connection.call(spec.name, arguments)

    name = _sendable(f"{connection.name}_{spec.name}" if shared else spec.name)
    try:
        about, approval, replay = spec.description or "", connection.server.approval, connection.server.replay
        return Tool(name, about, spec.input_schema, execute, approval=approval, replay=replay, checks_itself=True)
    except ConfigError as error:
        raise ConfigError(f"MCP server {connection.name!r}: {error}") from None


async def _read(source: StrPath | Mapping[str, Any]) -> dict[str, _Entry]:
    where = "the MCP settings" if isinstance(source, Mapping) else os.fspath(source)
    try:
        if isinstance(source, Mapping):
            whole = dict(source)
        else:
            whole = msgspec.json.decode(await asyncio.to_thread(Path(source).read_text, "utf-8-sig"))
        document = msgspec.convert(whole, _Document)
    except OSError as error:
        raise ConfigError(f"{where}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ConfigError(f'{where} must be JSON like {{"mcpServers": {{"NAME": {{...}}}}}}: {error}') from None
    for key, value in whole.items():
        if key == "approval" or (value and isinstance(value, list) and _plain(key) in _ALLOW_LISTS | _DENY_LISTS):
            raise ConfigError(f"{where}: {key!r} is not read there; move it into each server's entry")
    entries = {name: _entry(fields, f"{where}: server {name!r}") for name, fields in document.servers.items()}
    return {name: entry for name, entry in entries.items() if entry}


def _entry(fields: dict[str, Any], where: str) -> _Entry | None:
    """None if the server is turned off. A key that only other clients know is ignored, unless that could do harm."""
    if _field(fields, "disabled", bool | None, where) or _field(fields, "enabled", bool | None, where) is False:
        return None
    allow: list[list[str]] = []
    deny: list[str] = []
    for key in (key for key, value in fields.items() if key not in _KEYS and value is not None):
        plain = _plain(key)
        if plain in _ALLOW_LISTS:
            allow.append(_field(fields, key, list[str], where))
        elif plain in _DENY_LISTS:
            deny += _field(fields, key, list[str], where)
        elif plain not in _FOR_OTHER_CLIENTS:
            _refuse_if_meant(key, where)
    return _Entry(_server(fields, where), allow, deny, where)


def _field(fields: dict[str, Any], key: str, kind: Any, where: str) -> Any:
    try:
        return msgspec.convert(fields.get(key), kind)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{where}: {key}: {error}") from None


def _refuse_if_meant(key: str, where: str) -> None:
    """Raise for an unknown key that was likely meant to have an effect here."""
    spellings = {_plain(each): each for each in _KEYS}
    spellings |= dict.fromkeys(_ALLOW_LISTS, "allowedTools") | dict.fromkeys(_DENY_LISTS, "disabledTools")
    if near := get_close_matches(_plain(key), spellings, n=1, cutoff=0.8):
        raise ConfigError(f"{where}: unknown key {key!r}; did you mean {spellings[near[0]]!r}?")
    if _SOUNDS_LIKE_A_GUARD.search(_plain(key)):
        raise ConfigError(f'{where}: {key!r} would have no effect; use "approval", "allowedTools" or "disabledTools"')


def _plain(key: str) -> str:
    return re.sub(r"[_-]", "", key).lower()


def _matching(names: list[str], patterns: list[str]) -> set[str]:
    """A pattern may give the server's own name for a tool, or the one that the model sees."""
    return {name for name in names if any(fnmatchcase(each, p) for p in patterns for each in (name, _sendable(name)))}


def _sendable(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[-64:]


def _server(entry: dict[str, Any], where: str) -> Server:
    known = {key: entry[key] for key in entry.keys() & Server.__struct_fields__}
    try:
        server = msgspec.convert(map_text(known, partial(_VARIABLE.sub, _variable)), Server)
    except (msgspec.ValidationError, ConfigError) as error:
        raise ConfigError(f"{where}: {error}") from None
    if bool(server.command) == bool(server.url):
        raise ConfigError(f'{where} needs either a "command" or a "url"')
    for name, value in server.headers.items():
        _, _, credential = value.rpartition(" ")  # without any scheme, such as Bearer
        register_secret(credential, name)
    for name, value in server.env.items():
        if _SECRET_NAME.search(name):
            register_secret(value, name)
    return server


def _variable(match: re.Match[str]) -> str:
    if (value := os.environ.get(match[1], match[2])) is None:
        raise ConfigError(f"the variable {match[1]} is not set")
    if _SECRET_NAME.search(match[1]):
        register_secret(value, match[1])
    return value
