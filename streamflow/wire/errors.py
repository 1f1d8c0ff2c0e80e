"""Reads the ways in which providers report a failure, and decides what is to be done about each."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from math import isfinite
from typing import Any

import msgspec

from streamflow.errors import Disposition
from streamflow.llm.errors import ContextOverflowError, ProviderError, UnsupportedToolError
from streamflow.llm.model import ProviderTool, Request
from streamflow.llm.usage import Usage
from streamflow.masking import mask

MAX_REPLY_BYTES = 64 << 20
UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
"""What decoding a reply can raise."""

_LONGEST_MESSAGE, _LONGEST_NAME = 1000, 100
_LONGEST_SECRET = 1 << 16
_RETRY, _THROTTLE, _FAIL, _STOP = Disposition.RETRY, Disposition.THROTTLE, Disposition.FAIL_ROW, Disposition.STOP_JOB

# The status that an error inside HTTP 200 stands for, where it gives only a name.
_STATUS_OF_NAME = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "payment_required": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "overloaded_error": 529,
}
_OVERFLOW = (
    "context_length_exceeded|exceed_context_size|maximum context length|longer than the model's context length"
    "|prompt is too long|exceed context limit|exceeds the maximum number of tokens|reduce the length of the messages"
    "|maximum prompt length|exceeds the context window"
)
# What stops a job is matched whole or at the start, since a message may go on to quote the prompt.
_QUOTA = r"^(insufficient_quota|credit_balance_exhausted|\w+_(spend|usage)_limit_exceeded)$|^your credit balance is too"
_BAD_KEY = "^invalid_api_key$|^api key not valid|^please pass a valid api key"
_NO_MODEL = r"^(model_not_found|invalid_model|model_decommissioned)$|^\S+ is not a valid model id|^model not exist"
_FILTERED = "content_filter|content_policy|moderation|guardrail|flagged|^refusal$"
_NO_TOOL = r"\btool.*(not support|unsupported|does not match|invalid value|unknown)|(not support|unsupported).*\btool"
_ANY = range(1000)

# The first row wins whose statuses hold the error's, and whose pattern is found in its names or its message.
_RULES: tuple[tuple[range | tuple[int, ...], str, str, Disposition], ...] = (
    (range(300, 400), "", "redirect", _STOP),
    (_ANY, _QUOTA, "quota", _STOP),
    ((402,), "", "quota", _STOP),
    ((429,), "^request too large", "request_too_large", _FAIL),  # more than a whole minute's tokens
    ((429,), "", "rate_limited", _THROTTLE),
    (_ANY, _OVERFLOW, ContextOverflowError.code, _FAIL),
    (_ANY, "^tool_use_failed$", "tool_use_failed", _RETRY),  # the model wrote a bad call, and may not next time
    ((200, 400, 403), _FILTERED, "content_filter", _FAIL),
    ((403,), "key limit exceeded", "quota", _STOP),
    ((401, 403), "", "auth", _STOP),
    ((407,), "", "proxy_auth", _STOP),
    ((400,), _BAD_KEY, "auth", _STOP),
    ((200, 400), _NO_MODEL, "model_not_found", _STOP),
    ((404,), "image input", "bad_request", _FAIL),
    ((404,), "^no endpoints found.*max.price", "max_price", _STOP),
    ((404, 405), "", "model_not_found", _STOP),
    ((400,), "^unsupported_parameter$", "unsupported_parameter", _STOP),
    ((413,), "", "request_too_large", _FAIL),
    ((529,), "", "overloaded", _THROTTLE),
    ((200, 502, 503), "overloaded|server busy", "overloaded", _THROTTLE),
    ((408, 409), "", "server_error", _RETRY),
    ((*range(400, 500), 501), "", "bad_request", _FAIL),
    (_ANY, "", "server_error", _RETRY),
)
_KINDS = {kind.code: kind for kind in (ContextOverflowError, UnsupportedToolError)}
_ADVICE = {
    "redirect": "redirects are not followed, so give the final URL as the base URL",
    "auth": "check the key",
    "proxy_auth": "check the proxy's user and password, in HTTPS_PROXY or HTTP_PROXY",
    "quota": "add credit or raise the limit",
    "max_price": "under a budget, a higher --price IN,OUT allows dearer providers",
    "model_not_found": "check the model's name and the base URL",
}


def refused(status: int, body: bytes, request: Request | None, headers: Mapping[str, str]) -> ProviderError:
    """The error for an HTTP reply that is no success. `headers` are looked up by lower-case name."""
    try:
        error = _classify(status, msgspec.json.decode(body), request)
    except UNREADABLE:
        error = _classify(status, body.decode(errors="replace"), request)
    verdict = headers.get("x-should-retry")
    if verdict == "false" and error.disposition in (_RETRY, _THROTTLE):
        error.disposition = _FAIL
    elif verdict == "true" and error.disposition is _FAIL:
        error.disposition = _RETRY
    if (delay := _retry_after(headers)) is not None:
        error.retry_after = delay
    return error


def reported(payload: Any, request: Request, usage: Usage | None) -> ProviderError:
    """The error for one that came inside HTTP 200."""
    error = _classify(200, payload, request)
    error.usage = usage
    return error


def incomplete(why: str, usage: Usage | None, code: str = "bad_reply") -> ProviderError:
    """The error for a reply that names no failure and still holds no whole answer."""
    return ProviderError(why, disposition=_RETRY, code=code, status=200, usage=usage)


def truncated(usage: Usage | None) -> ProviderError:
    return incomplete("the stream ended before the answer did", usage, "truncated_stream")


def unreadable(error: Exception, data: bytes, usage: Usage | None = None) -> ProviderError:
    """The error for `data`, which could not be decoded."""
    unpaired = re.sub(rb"(?i)\\\\|\\ud[89ab]..\\ud[c-f]..", b"", data)
    whole_strings = unpaired.rpartition(b'"')[0]  # one that was cut off may end between the halves of a pair
    if re.search(rb"(?i)\\ud[89a-f]", whole_strings):
        why = "the reply holds a lone surrogate, which is not text"
        return ProviderError(why, code="bad_reply", status=200, usage=usage)
    return incomplete(f"the reply could not be read ({error}): {_brief(data.decode(errors='replace'), 200)!r}", usage)


def too_large() -> ProviderError:
    return ProviderError(f"the reply is over the limit of {MAX_REPLY_BYTES >> 20} MiB", code="reply_too_large")


def _classify(status: int, payload: Any, request: Request | None) -> ProviderError:
    fields = _fields(payload)
    given = (fields.get(key) for key in ("code", "type", "error_type"))
    names = [_brief(name, _LONGEST_NAME) for name in given if isinstance(name, str)]
    said = (fields.get("message") or fields.get("detail"), fields.get("raw"))
    message = _brief(": ".join(_text(part) for part in said if part) or _text(payload), _LONGEST_MESSAGE)
    meant = _inner_status(fields, names) if status == 200 else status
    text = "\n".join((*names, message)).lower()
    code, disposition = next(
        (code, disposition)
        for statuses, pattern, code, disposition in _RULES
        if meant in statuses and re.search(pattern, text, re.MULTILINE)
    )
    vendor_tools = request is not None and any(isinstance(tool, ProviderTool) for tool in request.tools)
    if vendor_tools and meant in (400, 404, 422) and re.search(_NO_TOOL, text):
        code, disposition = UnsupportedToolError.code, _FAIL
    if fields.get("retryable") is True and code != "rate_limited":
        code, disposition = "server_error", _RETRY
    heading = "the provider reported an error" if status == 200 else f"HTTP {status}"
    advice = f" ({_ADVICE[code]})" if code in _ADVICE else ""
    return _KINDS.get(code, ProviderError)(
        f"{heading}: {message or 'no reason given'}{advice}",
        disposition=disposition,
        code=code,
        status=status,
        retry_after=_seconds(fields.get("retry_after")),
        details={"provider_code": names[0]} if names else None,
    )


def _fields(payload: Any) -> dict[str, Any]:
    """The fields of an error, whether it is flat, nested or in an array."""
    if isinstance(payload, list) and payload:
        payload = payload[0]
    if isinstance(payload, dict):
        payload = payload.get("error") or payload
    if not isinstance(payload, dict):
        return {"message": payload}
    fields: dict[str, Any] = {}
    for part in (payload.get("metadata"), payload.get("availability"), payload):
        if isinstance(part, dict):
            fields |= part
    return fields


def _inner_status(fields: dict[str, Any], names: list[str]) -> int:
    numbers = (str(fields.get(key)) for key in ("status_code", "http_status", "code"))
    given = [int(number) for number in numbers if re.fullmatch("[45][0-9][0-9]", number)]
    return (*given, *(_STATUS_OF_NAME[name] for name in names if name in _STATUS_OF_NAME), 200)[0]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _brief(text: str, length: int) -> str:
    # Masked first, since the start of a secret that was cut would no longer be recognised.
    return " ".join(mask(text[:_LONGEST_SECRET])[:length].split())


def _retry_after(headers: Mapping[str, str]) -> float | None:
    if (milliseconds := _seconds(headers.get("retry-after-ms"))) is not None:
        return milliseconds / 1000
    if (value := headers.get("retry-after")) is None:
        return None
    if (seconds := _seconds(value)) is not None:
        return seconds
    from email.utils import mktime_tz, parsedate_tz  # slow to import, and seldom needed

    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(value):
            return max(mktime_tz(date) - time.time(), 0.0)
    return None


def _seconds(value: Any) -> float | None:
    try:
        seconds = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return seconds if isfinite(seconds) and seconds >= 0 else None
