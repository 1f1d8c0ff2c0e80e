"""How a model call or a run can fail."""

from collections.abc import Mapping
from typing import Any

from streamflow.errors import Disposition, StreamflowError
from streamflow.llm.usage import Usage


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
