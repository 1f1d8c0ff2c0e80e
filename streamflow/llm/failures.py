"""How a run can fail although the provider answered."""

from collections.abc import Sequence

from streamflow.errors import StreamflowError
from streamflow.llm.usage import Usage


class LoopError(StreamflowError):
    """The model's replies did not make an answer. `usage` is what the run had used by then."""

    code = "loop"
    usage: Usage | None = None


class StepLimitError(LoopError):
    code = "step_limit"


class ToolCallLimitError(LoopError):
    code = "tool_call_limit"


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
