"""The tools of MCP servers, as `Tool`s."""

import asyncio
import os
import re
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from msgspec import Struct

from streamflow.atomic import StrPath
from streamflow.errors import ConfigError, MissingExtraError
from streamflow.llm.redaction import map_text
from streamflow.llm.tools import Tool, ToolResult
from streamflow.masking import register_secret

if TYPE_CHECKING:
    from streamflow.chat.mcp_connection import Connection

_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
_SECRET_NAME = re.compile(r"key|token|secret|passw|credential|authorization|cookie", re.IGNORECASE)


class Server(Struct, frozen=True):
    """One entry of `mcpServers`. Keys that only other programs know are ignored."""

    type: Literal["stdio", "http", "streamable-http", "streamableHttp", "sse"] | None = None
    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = {}
    approval: Literal["never", "once", "always"] = "never"
    replay: bool | None = None


class _Document(Struct, rename={"servers": "mcpServers"}):
    servers: dict[str, dict[str, Any]]


@asynccontextmanager
async def open_mcp(source: StrPath | Mapping[str, Any], *, timeout: float = 600.0) -> AsyncIterator[list[Tool]]:
    """Connect to the servers of an `mcpServers` JSON file, or of such a mapping, and give all their tools.

    Every call to a server shares one connection, and may take `timeout` seconds. Leaving closes the connections and
    ends the servers' processes.
    """
    servers = await _read(source)
    if find_spec("mcp") is None:
        raise MissingExtraError("MCP", "mcp")
    from streamflow.chat.mcp_connection import Connection

    connections = [Connection(name, server, timeout) for name, server in servers.items()]
    async with AsyncExitStack() as stack:
        for connection in connections:
            connection.start()  # all at once, as each may take seconds
            stack.push_async_callback(connection.close)
        listed = [(connection, spec) for connection in connections for spec in await connection.list_tools()]
        uses = Counter(spec.name for _, spec in listed)
        yield [_as_tool(connection, spec, shared=uses[spec.name] > 1) for connection, spec in listed]


def _as_tool(connection: "Connection", spec: Any, shared: bool) -> Tool:
    async def execute(arguments: dict[str, Any]) -> ToolResult:
        return await connection.call(spec.name, arguments)

    name = re.sub(r"[^A-Za-z0-9_-]", "_", f"{connection.name}_{spec.name}" if shared else spec.name)[-64:]
    try:
        about, approval, replay = spec.description or "", connection.server.approval, connection.server.replay
        return Tool(name, about, spec.input_schema, execute, approval=approval, replay=replay, checks_itself=True)
    except ConfigError as error:
        raise ConfigError(f"MCP server {connection.name!r}: {error}") from None


async def _read(source: StrPath | Mapping[str, Any]) -> dict[str, Server]:
    where = "the MCP settings" if isinstance(source, Mapping) else os.fspath(source)
    try:
        if isinstance(source, Mapping):
            document = msgspec.convert(dict(source), _Document)
        else:
            text = await asyncio.to_thread(Path(source).read_text, "utf-8-sig")
            document = msgspec.json.decode(text, type=_Document)
    except OSError as error:
        raise ConfigError(f"{where}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ConfigError(f'{where} must be JSON like {{"mcpServers": {{"NAME": {{...}}}}}}: {error}') from None
    enabled = {name: entry for name, entry in document.servers.items() if not entry.get("disabled")}
    return {name: _server(entry, f"{where}: server {name!r}") for name, entry in enabled.items()}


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
