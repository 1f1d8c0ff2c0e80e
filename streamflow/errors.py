"""The root of every error that streamflow raises."""

import re
import shlex
from enum import StrEnum
from typing import Any

from streamflow.masking import mask, mask_all

DISTRIBUTION = "streamflow-llm"


class Disposition(StrEnum):
    """What is to be done about an error. Whoever raises it decides, once."""

    RETRY = "retry"
    THROTTLE = "throttle"
    FAIL_ROW = "fail_row"
    STOP_JOB = "stop_job"


class StreamflowError(Exception):
    """An error with a stable `code` and JSON-like `details`. It holds no secret and can be pickled."""

    code = "error"
    disposition = Disposition.FAIL_ROW

    def __init__(self, message: str, *, code: str | None = None, details: dict[str, Any] | None = None) -> None:
        super().__init__(mask(message))
        self.code = code or self.code
        self.details: dict[str, Any] = mask_all(details or {})

    def __reduce__(self) -> tuple[Any, ...]:
        # Bypasses __init__, whose signature differs among subclasses.
        return _blank, (type(self),), {**self.__dict__, "args": self.args}


def _blank(kind: type[StreamflowError]) -> StreamflowError:
    return kind.__new__(kind)


class ConfigError(StreamflowError, ValueError):
    """A setting, argument or definition is wrong, so nothing can be done until it is changed."""

    code = "config"
    disposition = Disposition.STOP_JOB


class ConflictError(ConfigError):
    """Going on would harm a file or mix answers that do not belong together."""

    code = "conflict"


class MissingExtraError(ConfigError):
    """A feature needs an optional dependency that is not installed."""

    code = "missing_extra"

    def __init__(self, feature: str, extra: str) -> None:
        from importlib.metadata import requires

        # Naming the extra's own packages works however streamflow was installed: from a folder, a wheel or git.
        lines = [line for line in requires(DISTRIBUTION) or () if re.search(rf"extra == .{extra}.$", line)]
        packages = shlex.join(line.partition(";")[0].strip() for line in lines)
        super().__init__(f"{feature} needs the '{extra}' extra; get it with: pip install {packages}")


class AbortedError(StreamflowError):
    """A `CancelToken` was cancelled."""

    code = "aborted"
    disposition = Disposition.STOP_JOB

    def __init__(self, reason: object = None) -> None:
        super().__init__("aborted" if reason is None else f"aborted: {reason}")
        self.reason = reason


class JobStoppedError(StreamflowError):
    """The job stopped for a reason that is about no single row. The same command continues it."""

    code = "stopped"
    disposition = Disposition.STOP_JOB
