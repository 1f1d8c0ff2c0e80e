"""The root of every error that streamflow raises, and the masking that keeps secrets out of them."""

import re
from enum import StrEnum
from typing import Any

MASK = "***"

# Shorter values, such as the "EMPTY" that local servers take as a key, would blank out ordinary words.
_SHORTEST_SECRET = 8
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s@:]*:[^/\s@]*(?=@)")
_CREDENTIAL_NAME = re.compile(
    r"((api|access|private|subscription)[-_]?key|secret|password|authorization|cookie"
    r"|(access|auth|api|bearer|session|refresh)[-_]?token)$|^(key|token)$",
    re.IGNORECASE,
)
_secrets: list[str] = []


def register_secret(value: str) -> None:
    """Have `mask` hide `value` for the rest of the process."""
    if len(value) >= _SHORTEST_SECRET and value not in _secrets:
        _secrets.append(value)
        _secrets.sort(key=len, reverse=True)  # one secret may contain another


def mask_secrets(text: str) -> str:
    """Return `text` without registered secrets. This is all that may be done to data, such as a tool's result."""
    for secret in _secrets:
        text = text.replace(secret, MASK)
    return text


def mask(text: str) -> str:
    """Return a message without registered secrets or the credentials of any URL."""
    return _URL_CREDENTIALS.sub(MASK, mask_secrets(text))


def mask_all(value: Any) -> Any:
    """Apply `mask` to every string in a JSON-like value, giving a copy."""
    if isinstance(value, str):
        return mask(value)
    if isinstance(value, dict):
        return {key: mask_all(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [mask_all(item) for item in value]
    return value


def hide_credentials(value: Any, name: str = "") -> Any:
    """Like `mask_all`, but first registers as secret every string under a key such as `api_key` or `password`."""
    if isinstance(value, str) and _CREDENTIAL_NAME.search(name):
        register_secret(value)
        return MASK
    if isinstance(value, dict):
        return {key: hide_credentials(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [hide_credentials(item, name) for item in value]
    return mask_all(value)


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
        super().__init__(f"{feature} needs the '{extra}' extra: in streamflow's folder, run pip install '.[{extra}]'")


class AbortedError(StreamflowError):
    """A `CancelToken` was cancelled."""

    code = "aborted"
    disposition = Disposition.STOP_JOB

    def __init__(self, reason: object = None) -> None:
        super().__init__("aborted" if reason is None else f"aborted: {reason}")
        self.reason = reason
