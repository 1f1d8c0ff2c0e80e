"""Which of a client's parameters reach the provider."""

from collections.abc import Mapping
from typing import Any

from streamflow.llm.model import Request, ToolSpec
from streamflow.server.failures import HTTPError
from streamflow.wire.codec import chosen_tool

# Any other, such as a gateway's list of fallback models, would let a client choose what the server's key pays for.
_ALLOWED = frozenset(
    (
        *("max_tokens", "reasoning_effort", "temperature", "top_p", "top_k", "min_p", "seed", "stop"),
        *("frequency_penalty", "presence_penalty", "logit_bias", "tool_choice", "parallel_tool_calls"),
    )
)


def allowed(request: Request, own: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters of `request` that a client may set over the server's `own`. Raises `HTTPError`."""
    given = request.parameters
    if given.get("n") not in (None, 1) or given.get("logprobs"):
        raise HTTPError(400, "this server gives one choice and no logprobs; leave out n and logprobs")
    chosen = {name: value for name, value in given.items() if name in _ALLOWED and value is not None}
    if chosen.get("tool_choice") == "auto":
        del chosen["tool_choice"]  # it is the default everywhere
    elif (choice := chosen.get("tool_choice", "none")) != "none":
        # The choice binds every step, so a tool of the server's would run again and again.
        names = [tool.name for tool in request.tools if isinstance(tool, ToolSpec)]
        if not names or chosen_tool(choice) not in (None, *names):
            raise HTTPError(400, "tool_choice may ask only for the tools that the request lists")
    if (cap := chosen.get("max_tokens")) is not None:
        if type(cap) is not int or cap < 1:
            raise HTTPError(400, "max_tokens must be a whole number, 1 or more")
        chosen["max_tokens"] = min(cap, own.get("max_tokens", cap))
    return chosen
