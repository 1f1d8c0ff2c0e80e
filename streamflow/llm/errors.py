"""How a model call or a run can fail."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from streamflow.errors import Disposition, StreamflowError
from streamflow.llm.messages import well_formed
from streamflow.llm.usage import Usage
from streamflow.masking import mask


class ProviderError(StreamflowError):
    """An attempt failed.

    `status` is the HTTP status, or None if no reply came. `usage` is what the provider reported all the same.
    `limits` holds the reply's rate-limit headers, by lower-case name.
    """

    code = "provider_error"

    def __init__(
        self,
        message: str,
        *,
        disposition: Disposition = Disposition.FAIL_ROW,
        code: str | None = None,
        status: int | None = None,
        retry_after: float | None = None,
        usage: Usage | None = None,
        limits: Mapping[str, str] | None = None,
        details: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(message, code=code, details=details)
        self.disposition = disposition
        self.status = status
        self.retry_after = retry_after
        self.usage = usage
        self.limits = dict(limits or {})


class ContextOverflowError(ProviderError):
    """The request is longer than the model's context window."""

    code = "context_overflow"


class UnsupportedToolError(ProviderError):
    """The provider does not offer one of the request's `ProviderTool`s for this model."""

    code = "unsupported_tool"


class StalledError(StreamflowError):
    """Throttling or an outage outlasted the job's stall timeout."""

    code = "stalled"
    disposition = Disposition.STOP_JOB


class BudgetError(StreamflowError):
    """What is left of the budget cannot pay for another request."""

    code = "budget"
    disposition = Disposition.STOP_JOB


class LoopError(StreamflowError):
    """The model's replies did not make an answer. `usage` is what the run had used by then."""

    code = "loop"
    usage: Usage | None = None

    def set_usage(self, usage: Usage | None) -> None:
        self.usage = usage


class StepLimitError(LoopError):
    code = "step_limit"


class ToolCallLimitError(LoopError):
    code = "tool_call_limit"


class ToolTimeoutError(LoopError):
    """A tool gave no result within `tool_timeout`."""

    code = "tool_timeout"


class TruncatedError(LoopError):
    code = "truncated"


class FilteredError(LoopError):
    """The provider filtered the reply (code `content_filter`), or the model refused (code `refusal`)."""

    code = "content_filter"


class EmptyAnswerError(LoopError):
    code = "empty_answer"


class _InvalidError(LoopError):
    def __init__(self, subject: str, problems: Sequence[str]) -> None:
        super().__init__(f"{subject} is invalid: {'; '.join(problems)}", details={"problems": problems})


class InvalidToolCallError(_InvalidError):
    """A call has bad JSON, an unknown tool or wrong arguments. `details["problems"]` lists all that is wrong."""

    code = "invalid_tool_call"


class InvalidAnswerError(_InvalidError):
    """The answer does not meet its schema or check. `details["problems"]` lists all that is wrong."""

    code = "invalid_answer"


def describe(error: BaseException) -> tuple[str, str]:
    """An error's code and message, fit to be shown and stored."""
    if isinstance(error, asyncio.CancelledError):
        return "cancelled", "the run was stopped"
    code = error.code if isinstance(error, StreamflowError) else type(error).__name__
    return code, well_formed(mask(str(error)))
