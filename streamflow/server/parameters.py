"""Which of a client's parameters reach the provider, and how its API spells them."""

from collections.abc import Callable, Mapping
from typing import Any

from streamflow.llm.model import ManagedModel, Request, ToolSpec
from streamflow.providers.factory import first_endpoint
from streamflow.providers.text_tools import TextTools
from streamflow.server.failures import HTTPError
from streamflow.wire.anthropic import MessagesCodec
from streamflow.wire.responses import ResponsesCodec

Spelling = Callable[[dict[str, Any]], None]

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
        if not names or _named(choice) not in (None, *names):
            raise HTTPError(400, "tool_choice may ask only for the tools that the request lists")
    if (cap := chosen.get("max_tokens")) is not None:
        if type(cap) is not int or cap < 1:
            raise HTTPError(400, "max_tokens must be a whole number, 1 or more")
        chosen["max_tokens"] = min(cap, own.get("max_tokens", cap))
    return chosen


def spelling_for(model: ManagedModel) -> Spelling | None:
    """What rewrites OpenAI's chat parameters in place for `model`, if its API has other names for them."""
    endpoint = first_endpoint(model)
    codec = None if isinstance(endpoint, TextTools) else endpoint.codec  # it reads tool_choice itself
    return _for_messages if type(codec) is MessagesCodec else _for_responses if type(codec) is ResponsesCodec else None


def _for_messages(chosen: dict[str, Any]) -> None:
    _drop_unknown(chosen)
    if stop := chosen.pop("stop", None):
        chosen["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    choice, one_call = chosen.get("tool_choice"), chosen.pop("parallel_tool_calls", True) is False
    if choice == "none":
        chosen["tool_choice"] = {"type": "none"}
    elif choice or one_call:
        name = _named(choice)
        kind = {"type": "tool", "name": name} if name else {"type": "any" if choice == "required" else "auto"}
        chosen["tool_choice"] = kind | {"disable_parallel_tool_use": one_call}


def _for_responses(chosen: dict[str, Any]) -> None:
    _drop_unknown(chosen)
    if name := _named(chosen.get("tool_choice")):
        chosen["tool_choice"] = {"type": "function", "name": name}


def _drop_unknown(chosen: dict[str, Any]) -> None:
    """Leave out what these APIs lack, where that breaks no promise. The rest is theirs to refuse."""
    chosen.pop("seed", None)
    for name in ("frequency_penalty", "presence_penalty", "logit_bias", "stop"):
        if not chosen.get(name, True):
            del chosen[name]


def _named(choice: Any) -> Any:
    match choice:
        case {"function": {"name": name}} | {"name": name}:
            return name
    return None
