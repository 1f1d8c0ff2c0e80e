"""The stdio MCP server that examples/mcp.json starts. It needs the `mcp` extra."""

from mcp.server.mcpserver import MCPServer

server = MCPServer("orders", log_level="WARNING")


@server.tool()
def order_status(order_id: str) -> str:
    """Look up an order's status."""
    return "shipped" if order_id == "12" else "unknown"


if __name__ == "__main__":
    server.run()
