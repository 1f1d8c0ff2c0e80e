"""One MCP server's connection, made with the official SDK. Importing this needs the `mcp` extra."""

import asyncio
import sys
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any

import httpx2
import msgspec
from mcp import Client, StdioServerParameters, stdio_client, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError, SessionNotFoundError

from streamflow.errors import ConfigError, StreamflowError
from streamflow.flow.tasks import start_task
from streamflow.llm.resource import logger
from streamflow.llm.tools import ToolError, ToolResult
from streamflow.masking import mask_secrets

if TYPE_CHECKING:
    from streamflow.chat.mcp import Server

_START_SECONDS = 120.0  # npx and uvx download a server when they first run it


class MCPConnection:
    """Any number of calls share it. If it is lost, the calls under way fail, and the next one connects again.

    A task of its own holds the SDK's client, whose task groups would otherwise cancel our caller when they fail.
    """

    def __init__(self, name: str, server: "Server", timeout: float) -> None:
        self.name, self.server, self._timeout = name, server, timeout
        self._holders: set[asyncio.Task[None]] = set()
        self._closed = self._used = False

    def start(self) -> None:
        self._ready: asyncio.Future[Client | str] = asyncio.get_running_loop().create_future()
        self._leave = asyncio.Event()
        holder = start_task(self._hold(self._ready, self._leave), f"mcp {self.name}")
        self._holders.add(holder)
        holder.add_done_callback(self._holders.discard)

    async def close(self) -> None:
        self._closed = True
        self._leave.set()
        if not self._ready.done():
            for holder in self._holders:
                holder.cancel()
        await asyncio.gather(*self._holders, return_exceptions=True)

    async def list_tools(self) -> list[types.Tool]:
        client = await self._client()
        if client.server_capabilities.tools is None:
            return []
        try:
            async with asyncio.timeout(_START_SECONDS):
                page = await client.list_tools()
                tools = list(page.tools)
                while page.next_cursor:
                    page = await client.list_tools(cursor=page.next_cursor)
                    tools += page.tools
        except (MCPError, TimeoutError) as error:
            raise ConfigError(f"MCP server {self.name!r} did not list its tools: {_reason(error)}") from None
        return tools

    async def call(self, tool: str, arguments: dict[str, Any]) -> ToolResult:
        """A call is never repeated, as it may have taken effect."""
        client = await self._client()
        leave = self._leave
        try:
            result = await client.call_tool(tool, arguments, self._timeout)
        except RequestTimeoutError:
            why = f"MCP server {self.name!r} did not answer {tool} in {self._timeout:g} s"
            raise StreamflowError(why, code="mcp_timeout") from None
        except (ConnectionClosedError, SessionNotFoundError) as error:
            leave.set()
            raise StreamflowError(f"MCP server {self.name!r} was lost: {error}", code="mcp_lost") from None
        except MCPError as error:
            raise ToolError(str(error)) from None
        return ToolResult(mask_secrets(_text(result)), result.is_error)

    async def _client(self) -> Client:
        if self._closed:
            raise ConfigError(f"MCP server {self.name!r} is closed: use its tools inside `async with open_mcp(...)`")
        if self._leave.is_set() and self._used:
            logger.warning("connecting again to MCP server %r", self.name)
            self.start()
        ready = await asyncio.shield(self._ready)
        self._used = True
        if isinstance(ready, str):
            raise ConfigError(f"cannot connect to MCP server {self.name!r}: {ready}", code="mcp_unreachable")
        return ready

    async def _hold(self, ready: "asyncio.Future[Client | str]", leave: asyncio.Event) -> None:
        failure = "it was closed"
        try:
            async with AsyncExitStack() as stack:
                async with asyncio.timeout(_START_SECONDS):
                    client = await stack.enter_async_context(Client(await self._transport(stack)))
                ready.set_result(client)
                await leave.wait()
        except Exception as error:
            failure = _reason(error)
        finally:
            leave.set()
            if not ready.done():
                ready.set_result(failure)

    async def _transport(self, stack: AsyncExitStack) -> Any:
        server = self.server
        if server.command:
            command = StdioServerParameters(command=server.command, args=server.args, env=server.env, cwd=server.cwd)
            return stdio_client(command, sys.__stderr__ or sys.stderr)  # a notebook's sys.stderr is no file
        assert server.url
        if server.type == "sse":
            return sse_client(server.url, server.headers, sse_read_timeout=self._timeout)
        http = httpx2.AsyncClient(headers=server.headers, timeout=httpx2.Timeout(None, connect=30.0))
        await stack.enter_async_context(http)
        return streamable_http_client(server.url, http_client=http)


def _reason(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"no answer in {_START_SECONDS:g} s" if isinstance(error, TimeoutError) else str(error) or repr(error)


def _text(result: types.CallToolResult) -> str:
    if not result.content and result.structured_content is not None:
        return msgspec.json.encode(result.structured_content).decode()
    return "\n".join(map(_block, result.content))


def _block(block: Any) -> str:
    """A tool's result is text, so anything else is named."""
    inner = getattr(block, "resource", block)
    if isinstance(text := getattr(inner, "text", None), str):
        return text
    return f"[{block.type}: {getattr(inner, 'uri', None) or inner.mime_type}]"
