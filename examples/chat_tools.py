"""Tools for `streamflow chat --model mock:echo --tools examples/chat_tools.py`."""

from streamflow import ToolError, tool

ORDERS = {"12": "shipped", "13": "waiting for stock"}


@tool(approval="always")
def cancel_order(order_id: str) -> str:
    """Cancel an order that has not shipped."""
    if ORDERS.get(order_id, "shipped") == "shipped":
        raise ToolError(f"there is no open order {order_id}")
    ORDERS[order_id] = "cancelled"
    return "cancelled"


@tool
def order_status(order_id: str) -> str:
    """Look up an order's status."""
    return ORDERS.get(order_id, "unknown")
