"""`prepare_step`, whose changes to a request are kept as data so that a paused run can make that request again."""

from typing import Any

import msgspec
from msgspec.structs import replace

from streamflow.llm.model import ProviderTool, Request, ToolSpec
from streamflow.llm.run import Run
from streamflow.llm.state import Amendments


async def amended(run: Run, draft: Request) -> Request:
    """The request as `prepare_step` wants it. The hook is asked once for a draft, whatever pauses or retries follow."""
    state, prepare_step = run.state, run.config.hooks.prepare_step
    if state.amendments is None and prepare_step:
        request: Request = await prepare_step(run.context, replace(draft, parameters=dict(draft.parameters)))
        state.amendments = _difference(draft, request)
    else:
        request = _patched(draft, state.amendments or Amendments())
    offered = frozenset(spec.name for spec in request.tools if isinstance(spec, ToolSpec))
    state.offered = None if offered == run.config.tool_names else offered
    return request


def _difference(draft: Request, request: Request) -> Amendments:
    fields = ("tools", "output_schema", "stream", "will_continue")
    before = draft.parameters
    return Amendments(
        None if request.messages is draft.messages else tuple(request.messages),
        {name: getattr(request, name) for name in fields if getattr(request, name) != getattr(draft, name)},
        {name: value for name, value in request.parameters.items() if name not in before or before[name] != value},
        tuple(name for name in before if name not in request.parameters),
    )


def _patched(draft: Request, changes: Amendments) -> Request:
    fields: dict[str, Any] = msgspec.to_builtins(changes.fields)
    if "tools" in fields:
        fields["tools"] = tuple(ProviderTool(**t) if "spec" in t else ToolSpec(**t) for t in fields["tools"])
    kept = {name: value for name, value in draft.parameters.items() if name not in changes.removed_parameters}
    messages = draft.messages if changes.messages is None else changes.messages
    return replace(draft, messages=messages, parameters=kept | changes.parameters, **fields)
