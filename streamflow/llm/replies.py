"""What a reply means for the run: an answer, calls to run, something to repair, or a failure."""

from collections.abc import Sequence
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from streamflow.llm.answers import call_in_text
from streamflow.llm.calls import decline_calls
from streamflow.llm.errors import (
    EmptyAnswerError,
    FilteredError,
    InvalidAnswerError,
    InvalidToolCallError,
    LoopError,
    ToolCallLimitError,
    TruncatedError,
)
from streamflow.llm.hooks import resolved
from streamflow.llm.messages import AssistantMessage, UserMessage
from streamflow.llm.model import Reply
from streamflow.llm.run import Run, feedback
from streamflow.llm.schema import MismatchError
from streamflow.llm.threads import without_blocking

_CUT_SHORT = frozenset(("length", "content_filter", "refusal"))
_LONG = 20_000  # characters; checking more, with a problem in every value, would hold up other runs


async def receive(run: Run, reply: Reply) -> str | None:
    """Take a reply into the transcript. Returns the turn's stop reason, or None if the turn goes on."""
    state, config, message = run.state, run.config, reply.message
    run.reply, state.step_usage = reply, reply.usage
    run.spend(reply.usage)
    if reply.provider_calls:
        state.provider_calls += reply.provider_calls
    text = message.content or ""
    if spoke := bool(text) and not text.isspace():
        state.answer = text
    if reply.stop_reason in _CUT_SHORT:
        return await _cut_short(run, reply, spoke)
    if not (spoke or message.tool_calls or reply.stop_reason == "pause"):
        try:
            # The reply is dropped, as providers refuse a conversation that holds an empty message.
            run.repair(EmptyAnswerError(f"the model gave {'only reasoning' if message.thinking else 'no answer'}"), 1)
        except EmptyAnswerError:
            if not config.lenient:
                await run.append(message)
            raise
        return None
    await run.append(message)
    if message.tool_calls:
        return await _admit_calls(run, message)
    if reply.stop_reason == "pause":
        return None
    if (config.tool_names or config.output or config.check) and not await _acceptable(run, state.answer):
        return None
    return "stop"


async def _admit_calls(run: Run, message: AssistantMessage) -> str | None:
    """Put the calls in the state, to be run next, unless they would pass the limit."""
    state, limit = run.state, run.config.options.max_tool_calls
    state.calls = message.tool_calls
    if state.tool_calls + len(state.calls) <= limit:
        state.tool_calls += len(state.calls)
        return None
    if not run.config.lenient:
        raise ToolCallLimitError(f"more than {limit} tool calls; raise max_tool_calls", details={"limit": limit})
    await decline_calls(run, "This call was not run: the limit on tool calls was reached.")
    return "max_tool_calls"


async def _cut_short(run: Run, reply: Reply, spoke: bool) -> str:
    """Keep what the reply said and return its stop reason, if the settings allow that. Otherwise raise."""
    config, message, reason = run.config, reply.message, reply.stop_reason
    if config.lenient or (reason == "length" and config.options.allow_truncated and spoke):
        if spoke:  # calls that will never have results would spoil the conversation
            await run.append(replace(message, tool_calls=(), opaque=None) if message.tool_calls else message)
        if config.lenient or run.state.turns or not await _problems(run, run.state.answer):
            return reason
    else:
        await run.append(message)
    if reason == "length":
        advice = "" if config.options.allow_truncated or not spoke else ", or keep such answers with allow_truncated"
        raise TruncatedError(f"the reply was cut off at the token limit; raise max_tokens{advice}")
    raise FilteredError("the model refused" if reason == "refusal" else "the provider filtered the reply", code=reason)


async def _acceptable(run: Run, text: str) -> bool:
    """Whether the answer stands. If not, the model has been told why."""
    config, state = run.config, run.state
    error: LoopError
    if config.tool_names and not config.output and (name := call_in_text(text, config.tool_names)):
        state.invalid_calls += 1
        error = InvalidToolCallError(
            f"the model's call to {name!r}", ["the call was written as text, so it did not run"]
        )
        run.repair_call(error)
        advice = "Call the tool through tool calling, or answer without it."
    elif not state.turns and (problems := await _problems(run, text)):
        error = InvalidAnswerError("the answer", problems)
        run.repair(error)
        advice = "Reply with only the corrected JSON." if config.output else "Reply with the corrected answer."
    else:
        return True
    await run.append(UserMessage(feedback(error, advice)))
    return False


async def _problems(run: Run, text: str) -> Sequence[str]:
    """All that is wrong with the final answer. If nothing is, its value becomes the run's output."""
    output, check = run.config.output, run.config.check
    value: Any = text
    try:
        if output:
            value = output.parse(text) if len(text) < _LONG else await without_blocking(output.parse, text)
    except MismatchError as mismatch:
        return mismatch.problems
    if check and (problems := await resolved(check(run.context, value))):
        return [problems] if isinstance(problems, str) else list(problems)
    run.output = value if output else UNSET
    return ()
