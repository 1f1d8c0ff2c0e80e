"""What a gateway is told about the providers behind it. The user's own parameters always win."""

from typing import Any

from msgspec import Struct

from streamflow.llm.model import ProviderTool, Request
from streamflow.wire.cache import Reuse


class OpenRouterRouting(Struct, frozen=True):
    """`provider` holds `order`, `only` and `sort`, as far as they were set."""

    provider: dict[str, Any]

    def apply(self, body: dict[str, Any], request: Request, reuse: Reuse | None) -> None:
        body["provider"] = self.provider | (body.get("provider") or {})


class VercelRouting(Struct, frozen=True):
    """`gateway` holds `order`, `only` and `sort`. `creator` is the vendor whose own tools the model can run."""

    gateway: dict[str, Any]
    pinned: str | None
    creator: str | None

    def apply(self, body: dict[str, Any], request: Request, reuse: Reuse | None) -> None:
        options = body.get("providerOptions") or {}
        gateway = self.gateway | (options.get("gateway") or {})
        if "only" not in gateway and "order" not in gateway:
            # Another host of the same model would not know the vendor's tool.
            has_vendor_tool = any(isinstance(tool, ProviderTool) for tool in request.tools)
            if pinned := self.pinned or (self.creator if has_vendor_tool else None):
                gateway["only"] = [pinned]
        if reuse is not None and any(reuse.of(request)):
            gateway.setdefault("caching", "auto")
        if gateway:
            body["providerOptions"] = {**options, "gateway": gateway}


Routing = OpenRouterRouting | VercelRouting
