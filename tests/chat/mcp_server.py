"""A real MCP server. With no argument it speaks stdio; with "http" or "sse" it prints its port and listens."""

import asyncio
import os
import socket
import sys

import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("test", log_level="CRITICAL")
pair = asyncio.Barrier(2)


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool(name="process.id")
def process_id() -> int:
    return os.getpid()


@server.tool()
async def meet() -> str:
    """Answers only once a second call is under way."""
    await pair.wait()
    return "met"


@server.tool()
def variable(name: str) -> str:
    return os.environ.get(name, "unset")


@server.tool()
def authorized(context: Context) -> bool:
    return context.request_context.request.headers.get("authorization") == "Bearer mcp-test-token"


@server.tool()
def picture() -> Image:
    return Image(data=b"png", format="png")


@server.tool()
def refuse() -> str:
    raise ToolError("not today")


@server.tool()
def crash() -> str:
    os._exit(1)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        server.run()
    else:
        listener = socket.create_server(("127.0.0.1", 0))
        print(listener.getsockname()[1], flush=True)
        app = server.sse_app() if sys.argv[1] == "sse" else server.streamable_http_app()
        uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
