"""Reads the ways in which providers report a failure, and decides what is to be done about each.

Vendors' spellings are in the tables below. An error's structured fields outrank its words, and both outrank its status.
"""

import re
import time
from collections.abc import Iterable, Mapping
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
# What an error's code, type or reason means, whatever its status and message say.
_MEANING_OF_NAME = {
    name: meaning
    for meaning, names in {
        ("quota", _STOP): (
            *("insufficient_quota", "credit_balance_exhausted", "billing_hard_limit_reached", "billing_not_active"),
            *("organization_spend_limit_exceeded", "project_spend_limit_exceeded", "organization_usage_limit_exceeded"),
            *("insufficient_balance", "insufficient_credits", "insufficient_funds", "insufficient_user_quota"),
            *("exceeded_current_quota_error", "budget_exceeded", "usage_limit_reached", "blocked_api_access"),
            *("arrearage", "billing_disabled", "enforced_spend_limit_reached"),
        ),
        ("rate_limited", _THROTTLE): ("in_flight_budget_exhausted", "throttlingexception", "too_many_requests"),
        ("overloaded", _THROTTLE): (
            "capacity_exceeded",
            "server_is_overloaded",
            "engine_overloaded_error",
            "slow_down",
        ),
        (ContextOverflowError.code, _FAIL): (
            *("context_length_exceeded", "exceed_context_size_error", "context_window_exceeded"),
            *("model_max_prompt_tokens_exceeded", "too_many_tokens"),
        ),
        ("auth", _STOP): ("invalid_api_key", "api_key_invalid"),
        ("model_not_found", _STOP): ("invalid_model", "model_decommissioned"),
        ("tool_use_failed", _RETRY): ("tool_use_failed",),  # the model wrote a bad call, and may not next time
    }.items()
    for name in names
}
# These say only that waiting helps. They outrank words about money, but a limit by the day has them too.
_THROTTLE_NAMES = ("rate_limit_exceeded", "rate_limit_error", "resource_exhausted", "limit_requests")
_SOON = 120.0  # an error that names a shorter wait than this is a throttle, whatever its words

_MONEY_GONE = (
    r"(you have )?reached your (specified )?(\w+ )?api usage limits",
    r"(your )?(credit|account) balance is (too low|insufficient)",
    r"(you have )?insufficient (account )?(balance|credits?|funds|quota)",
    r"(you )?exceeded your (current quota|monthly included credits)",
    r"(you have )?(run out of|used all available|no remaining) credits",
    r"(your \w+ has )?(exceeded|reached) (its|your) (monthly )?spending (limit|cap)",
    r"account \S+ is suspended",
    "billing hard limit has been reached",
    "budget has been exceeded",
    "key limit exceeded",
    "余额不足",
)
_LONG_QUOTA = (r"\bper[- _](day|week|month)\b", r"\b(daily|weekly|monthly) (\w+ ){0,2}(limit|quota)")
_ZERO_QUOTA = r"\blimit:? 0\b(?!\.\d)"
_LONG_QUOTA_ID = "per(day|week|month)"  # in Google's QuotaFailure
_THROTTLED = ("^rate limit (exceeded|reached)", "^too many (concurrent )?requests", "^throttlingexception")
_OVERLOADED = ("overloaded", "server (is )?(too )?busy", "queue is full", "(at|over) capacity", "high demand")
_OVERFLOW = (
    r"context[_ ](length|window|size)[_ ](has been )?exceed",
    r"exceed(s|ed)?[_ ](the )?(model'?s? )?(available |maximum |max )?(context|model token limit)",
    r"(longer|greater) than the (model's )?(context length|maximum model length)",
    r"maximum (context|prompt) length",
    r"(prompt|input) (is )?too long",
    r"exceeds the maximum (number of tokens|allowed input length)",
    r"prompt token count of \d+ exceeds",
    r"input tokens exceed the configured limit",
    r"reduce the length of the messages",
    r"range of input length should be",
    r"tokens \+ `max_new_tokens` must be <=",
)
_BAD_KEY = (
    *("^api key not valid", "^please pass a valid api key", "^incorrect api key provided"),
    *("^this organization has been disabled", "^user location is not supported"),
)
_NO_MODEL = (
    *("^model_not_found$", r"^\S+ is not a valid model id", "^model not exist", "^unexpected endpoint or method"),
    *(r"^model \S+ not found", r"^(\S+ )?invalid model name", "^no models loaded"),
)
_FILTERED = (
    *("content_filter", "content_policy", "moderation", "guardrail", "flagged", "^refusal$"),
    *("^data_inspection_failed$", "^content violates"),
)
_NO_TOOL = r"\btool.*(not support|unsupported|does not match|invalid value|unknown)|(not support|unsupported).*\btool"
# What a gateway puts before the error that it passes on.
_GATEWAY_PREFIX = r"^(litellm\.\w+: )+(\w+: )?\w*[Ee]xception\w* - "
_NESTED = ("metadata", "availability", "base_resp")
_UNITS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0}
_ANY = range(1000)

# The first row wins whose statuses hold the error's, and which has no patterns or one that is found in the error's
# names or message. What stops a job is matched at the start of a line, since a message may go on to quote the prompt.
_RULES: tuple[tuple[range | tuple[int, ...], tuple[str, ...], str, Disposition], ...] = (
    (range(300, 400), (), "redirect", _STOP),
    ((402,), (), "quota", _STOP),
    ((429,), ("^request too large",), "request_too_large", _FAIL),  # more than a whole minute's tokens
    ((429,), (), "rate_limited", _THROTTLE),
    (_ANY, _OVERFLOW, ContextOverflowError.code, _FAIL),
    ((200, 400, 403), _FILTERED, "content_filter", _FAIL),
    ((200, 400, 403, 500, 503), _THROTTLED, "rate_limited", _THROTTLE),
    ((401, 403), (), "auth", _STOP),
    ((407,), (), "proxy_auth", _STOP),
    ((400,), _BAD_KEY, "auth", _STOP),
    ((200, 400), _NO_MODEL, "model_not_found", _STOP),
    ((404,), ("image input",), "bad_request", _FAIL),
    ((404,), ("^no endpoints found.*max.price",), "max_price", _STOP),
    ((404, 405, 410), (), "model_not_found", _STOP),
    ((400,), ("^unsupported_parameter$",), "unsupported_parameter", _STOP),
    ((413,), (), "request_too_large", _FAIL),
    ((498, 529), (), "overloaded", _THROTTLE),
    ((200, 500, 502, 503), _OVERLOADED, "overloaded", _THROTTLE),
    ((408, 409, 425, 499), (), "server_error", _RETRY),
    ((*range(400, 500), 501), (), "bad_request", _FAIL),
    (_ANY, (), "server_error", _RETRY),
)
# A gateway that gives up waiting cannot say what the model behind it went on to do.
_GATEWAY_TIMEOUTS = (504, 524)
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
    delay = _retry_after(headers)
    try:
        error = _classify(status, msgspec.json.decode(body), request, delay)
    except UNREADABLE:
        error = _classify(status, body.decode(errors="replace"), request, delay)
    if body.lstrip().startswith(b"<"):
        error.details["web_page"] = True
    verdict = headers.get("x-should-retry")
    if verdict == "false" and error.disposition in (_RETRY, _THROTTLE):
        error.disposition = _FAIL
    elif verdict == "true" and error.disposition is _FAIL:
        error.disposition = _RETRY
    return error


def reported(payload: Any, request: Request, usage: Usage | None) -> ProviderError:
    """The error for one that came inside HTTP 200."""
    error = _classify(200, payload, request, None)
    error.usage = usage
    return error


def incomplete(why: str, usage: Usage | None, code: str = "bad_reply") -> ProviderError:
    """The error for a reply that names no failure and still holds no whole answer."""
    return ProviderError(why, disposition=_RETRY, code=code, status=200, usage=usage)


def no_choices(body: bytes, request: Request, usage: Usage | None) -> ProviderError:
    """The error for a reply that has neither an answer nor an `error`, but may say why in fields of its own."""
    error = reported(msgspec.json.decode(body), request, usage)
    said = _brief(body.decode(errors="replace"), 200)
    return incomplete(f"the reply has no choices: {said}", usage) if error.code == "server_error" else error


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


def timed_out(error: ProviderError) -> bool:
    """Whether we, or a gateway, gave up waiting."""
    return error.code in ("timeout", "idle_timeout") or error.status in _GATEWAY_TIMEOUTS


def is_refusal(error: ProviderError) -> bool:
    """Whether the request was turned away for now, before any work was done on it."""
    return error.disposition is _THROTTLE or error.status == 503 or error.code == "connect"


def may_be_billed(error: ProviderError) -> bool:
    """Whether the model may have worked on the request, which was not plainly refused."""
    if error.status is None:
        return error.code != "connect"
    return error.status < 300 or error.status in _GATEWAY_TIMEOUTS


def may_be_blocked(error: ProviderError) -> bool:
    """Whether an error that would stop a job may come from a firewall that dislikes this one request."""
    from_firewall = error.status == 403 or "web_page" in error.details or error.code == "redirect"
    return from_firewall and error.code in ("auth", "model_not_found", "redirect")


def blocked(error: ProviderError) -> ProviderError:
    """The error for a request that keeps meeting `error` where others do not."""
    said = str(error).removesuffix(f" ({_ADVICE.get(error.code)})")
    why = f"this request is refused, although the endpoint answers others: {said}"
    return ProviderError(why, code="blocked", status=error.status, details=error.details)


def _classify(status: int, payload: Any, request: Request | None, retry_after: float | None) -> ProviderError:
    fields = _fields(payload)
    given = (fields.get(key) for key in ("code", "type", "error_type", "error_code", "reason"))
    names = [_brief(name, _LONGEST_NAME) for name in given if isinstance(name, str)]
    said = (next(filter(None, map(fields.get, ("message", "detail", "msg", "status_msg"))), None), fields.get("raw"))
    message = _brief(": ".join(_text(part) for part in said if part) or _text(payload), _LONGEST_MESSAGE)
    meant = _inner_status(fields, names) if status == 200 else status
    fields = _passed_on(said) | {name: value for name, value in fields.items() if name not in ("message", "detail")}
    words = (_brief(_text(part), _LONGEST_MESSAGE) for part in (fields.get("message"), *said) if part)
    text = "\n".join((*names, *(re.sub(_GATEWAY_PREFIX, "", each) for each in words), message)).lower()
    if retry_after is None:
        retry_after = _stated_delay(fields, text)
    code, disposition = _meaning(meant, fields, text, retry_after)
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
        retry_after=retry_after,
        details={"provider_code": names[0]} if names else None,
    )


def _meaning(status: int, fields: dict[str, Any], text: str, retry_after: float | None) -> tuple[str, Disposition]:
    given = (fields.get(key) for key in ("reason", "error_code", "code", "error_type", "type", "status"))
    names = [name.lower() for name in given if isinstance(name, str)]
    if meaning := next(filter(None, map(_MEANING_OF_NAME.get, names)), None):
        return meaning
    if _is_used_up(status, fields, text, retry_after, any(name in _THROTTLE_NAMES for name in names)):
        return "quota", _STOP
    return next(
        (code, disposition)
        for statuses, patterns, code, disposition in _RULES
        if status in statuses and (not patterns or _found(patterns, text))
    )


def _is_used_up(status: int, fields: dict[str, Any], text: str, retry_after: float | None, is_throttle: bool) -> bool:
    """Whether the money or a long quota is gone. Such errors and throttles share their statuses and many words."""
    violations = fields.get("violations")
    if quotas := [each for each in violations if isinstance(each, dict)] if isinstance(violations, list) else []:
        is_long = any(re.search(_LONG_QUOTA_ID, str(each.get("quotaId")).lower()) for each in quotas)
        return is_long or any(str(each.get("quotaValue")) == "0" for each in quotas) or _found((_ZERO_QUOTA,), text)
    if status == 429 and _found((_ZERO_QUOTA,), text):
        return True
    if retry_after is not None and retry_after < _SOON and status == 429:
        return False
    if status == 429 and _found(_LONG_QUOTA, text):
        return True
    anywhere = status in (403, 429)  # these quote no prompt
    return not is_throttle and _found(_MONEY_GONE if anywhere else [f"^{each}" for each in _MONEY_GONE], text)


def _found(patterns: Iterable[str], text: str) -> bool:
    return any(re.search(pattern, text, re.MULTILINE) for pattern in patterns)


def _passed_on(parts: Iterable[Any]) -> dict[str, Any]:
    """The fields of the error that a gateway quotes as JSON in its own, if it does."""
    for part in parts:
        if isinstance(part, str):
            with suppress(*UNREADABLE):
                return _fields(msgspec.json.decode(re.sub(_GATEWAY_PREFIX, "", part)))
    return {}


def _stated_delay(fields: dict[str, Any], text: str) -> float | None:
    if (seconds := _seconds(fields.get("retry_after", str(fields.get("retryDelay")).removesuffix("s")))) is not None:
        return seconds
    found = re.search(r"(?:retry|try again) in ((?:[\d.]{1,20}(?:ms|s|m|h))+)\b", text)
    return None if found is None else duration(found[1])


def duration(text: str) -> float | None:
    """The seconds in a duration such as "6m0s", or None if `text` holds none."""
    parts = re.findall(r"(\d+(?:\.\d+)?)(ms|s|m|h)", text)
    return sum(float(number) * _UNITS[unit] for number, unit in parts) if parts else None


def _fields(payload: Any) -> dict[str, Any]:
    """The fields of an error, whether it is flat, nested or in an array."""
    if isinstance(payload, list) and payload:
        payload = payload[0]
    if isinstance(payload, dict):
        payload = payload.get("error") or payload
    if not isinstance(payload, dict):
        return {"message": payload}
    fields: dict[str, Any] = {}
    details = payload.get("details")  # a list at Google
    for part in (*(details if isinstance(details, list) else [details]), *map(payload.get, _NESTED), payload):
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
