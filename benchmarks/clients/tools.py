"""The tool of the benchmark's tool round."""

from streamflow import tool


@tool
async def lookup(order_id: str) -> dict[str, str]:
    """Look up an order's status."""
    return {"order_id": order_id, "status": "shipped"}
