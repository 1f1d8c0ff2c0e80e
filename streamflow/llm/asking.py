"""One step's model call: the request is compacted, amended by hooks and redacted, and mended if it is refused."""

from msgspec.structs import replace

from streamflow.llm import compaction
from streamflow.llm.amendments import amended
from streamflow.llm.errors import ContextOverflowError, UnsupportedToolError, describe
from streamflow.llm.events import StepRetried
from streamflow.llm.messages import SystemMessage, ToolCall, text_of
from streamflow.llm.model import OUTPUT_CAPS, ProviderTool, Reply, Request, ToolSpec
from streamflow.llm.run import Run
from streamflow.llm.state import Amendments, Deferred


async def ask(run: Run) -> Reply | None:
    """The step's reply, or None if the model deferred it."""
    context, config, state = run.context, run.config, run.state
    while True:
        request = _draft(run)
        if config.options.compact and state.amendments is None and (state.compact_to or compaction.plan(run, request)):
            try:
                await compaction.compact(run)
            except Deferred:
                return None
            request = _draft(run)
        if config.hooks.prepare_step:
            request = await amended(run, request)
        if state.memory.unsupported:
            request = _without_unsupported(request, state.memory.unsupported)
        if run.redactor:
            request = run.redactor.request(request)
        model = run.model or context.model
        try:
            reply = await (run.events.complete(model, request) if run.events else model.complete(request, run.listen))
        except Deferred:
            state.amendments = state.amendments or Amendments()  # marks the request as settled
            return None
        except (ContextOverflowError, UnsupportedToolError) as error:
            if not _recover(run, request, error):
                raise
            if run.events:
                await run.events.emit(StepRetried, *describe(error), 0.0)
            continue
        state.amendments = None
        if config.options.compact:
            compaction.calibrate(run, request, reply)
        return _vetted(reply, request) if reply.message.tool_calls else reply


def _draft(run: Run) -> Request:
    state = run.state
    messages = run.context.messages if state.memory.summary is None else compaction.compacted(run)
    return run.config.request(messages, bool(state.turns), state.parameters)


def _recover(run: Run, request: Request, error: ContextOverflowError | UnsupportedToolError) -> bool:
    """Arrange for the next request to avoid `error`, and say whether it can."""
    state = run.state
    if isinstance(error, ContextOverflowError):
        state.amendments = None
        return run.config.options.compact and compaction.plan(run, _draft(run), overflowed=True)
    sent = [spec for spec in request.tools if isinstance(spec, ProviderTool)]
    named = [spec for spec in sent if any(label in str(error) for label in _labels(spec))]
    state.memory.unsupported += tuple(_labels(spec)[0] for spec in named or sent)
    return bool(sent)


def _labels(tool: ProviderTool) -> list[str]:
    """What a vendor may call its tool. Some have neither a name nor a type, but one key."""
    return [str(tool.spec[key]) for key in ("name", "type") if key in tool.spec] or [", ".join(tool.spec)]


def _without_unsupported(request: Request, unsupported: tuple[str, ...]) -> Request:
    tools = tuple(t for t in request.tools if isinstance(t, ToolSpec) or _labels(t)[0] not in unsupported)
    note = f"These tools are not available: {', '.join(unsupported)}. Answer without them, and say so if it matters."
    messages = list(request.messages)
    if messages and isinstance(messages[0], SystemMessage):
        note = f"{text_of(messages.pop(0).content)}\n\n{note}"
    return replace(request, messages=(SystemMessage(note), *messages), tools=tools)


def _vetted(reply: Reply, request: Request) -> Reply:
    """Mend what some servers get wrong in a reply with calls."""
    used = reply.usage and reply.usage.completion_tokens
    # A reply cut at the cap may claim to end in calls, and its cut arguments may even parse.
    if used and request.parameters and used in map(request.parameters.get, OUTPUT_CAPS):
        return replace(reply, stop_reason="length")
    calls = reply.message.tool_calls
    if len(calls) > 1 and len({call.id for call in calls}) < len(calls):
        # Results and decisions find their call by its id.
        calls = tuple(ToolCall(f"{call.id}_{i}", call.function) for i, call in enumerate(calls))
        return replace(reply, message=replace(reply.message, tool_calls=calls))
    return reply
