"""Tools for a shop's support assistant.

streamflow generate examples/prompts.jsonl -o support.jsonl --model mock:echo --tools examples/tools.py
"""

from typing import Annotated, Literal

from msgspec import Meta

from streamflow import ToolError, tool

ORDERS = {
    "12": {"item": "kettle", "status": "shipped"},
    "13": {"item": "teapot", "status": "packing"},
}


@tool
async def lookup_order(order_id: Annotated[str, "The number on the receipt."]) -> dict[str, str]:
    """Look up an order's item and status."""
    if order_id not in ORDERS:
        raise ToolError(f"there is no order {order_id!r}; ask the customer to check the number")
    return ORDERS[order_id]


@tool
def quote_shipping(kilograms: Annotated[float, Meta(gt=0, le=30)], speed: Literal["post", "courier"] = "post") -> str:
    """Quote the price of sending a parcel."""
    base, per_kilogram = (9.0, 1.5) if speed == "courier" else (3.0, 0.8)
    return f"{base + per_kilogram * kilograms:.2f} EUR"
