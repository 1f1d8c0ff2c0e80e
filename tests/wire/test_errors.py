import json
import pickle
import time
from email.utils import formatdate

import pytest

from streamflow.errors import Disposition
from streamflow.llm.errors import ContextOverflowError, UnsupportedToolError
from streamflow.llm.model import ProviderTool, Request
from streamflow.masking import register_secret
from streamflow.wire.errors import refused, reported
from tests.wire.frames import ASK

RETRY, THROTTLE, FAIL, STOP = Disposition


def error_of(status, headers=None, request=ASK, **fields):
    return refused(status, json.dumps({"error": fields}).encode(), request, headers or {})


@pytest.mark.parametrize(
    ("status", "fields", "code", "disposition"),
    [
        (307, {}, "redirect", STOP),
        (400, {"message": "bad image"}, "bad_request", FAIL),
        (400, {"message": "Bad input: 'why insufficient_quota, model_not_found?'"}, "bad_request", FAIL),
        (400, {"code": "content_filter"}, "content_filter", FAIL),
        (400, {"message": "Your credit balance is too low"}, "quota", STOP),
        (400, {"code": 400, "message": "API key not valid."}, "auth", STOP),
        (400, {"code": 400, "message": "x/y is not a valid model ID"}, "model_not_found", STOP),
        (400, {"code": "unsupported_parameter", "param": "max_tokens"}, "unsupported_parameter", STOP),
        (401, {}, "auth", STOP),
        (402, {}, "quota", STOP),
        (403, {"type": "permission_error"}, "auth", STOP),
        (403, {"message": "This model requires moderation. Your input was flagged"}, "content_filter", FAIL),
        (403, {"message": "Key limit exceeded"}, "quota", STOP),
        (404, {}, "model_not_found", STOP),
        (404, {"availability": {"retryable": True}}, "server_error", RETRY),
        (408, {}, "server_error", RETRY),
        (413, {}, "request_too_large", FAIL),
        (422, {"message": {"detail": [{"type": "extra_forbidden"}]}}, "bad_request", FAIL),
        (429, {"code": "rate_limit_exceeded"}, "rate_limited", THROTTLE),
        (429, {"type": "insufficient_quota"}, "quota", STOP),
        (429, {"code": "project_spend_limit_exceeded"}, "quota", STOP),
        (429, {"message": "Request too large for gpt-4o on tokens per min"}, "request_too_large", FAIL),
        (500, {}, "server_error", RETRY),
        (501, {"type": "not_supported_error"}, "bad_request", FAIL),
        (503, {"type": "unavailable_error"}, "server_error", RETRY),
        (503, {"message": "server busy, please try again"}, "overloaded", THROTTLE),
        (529, {}, "overloaded", THROTTLE),
    ],
)
def test_classification(status, fields, code, disposition):
    error = error_of(status, **fields)
    assert (error.code, error.disposition, error.status) == (code, disposition, status)
    if status >= 400:
        inside = reported({"status_code": status, **fields}, ASK, None)
        assert (inside.code, inside.disposition, inside.status) == (code, disposition, 200)


@pytest.mark.parametrize(
    "body",
    [
        {"error": {"code": "context_length_exceeded"}},
        {"object": "error", "message": "This model's maximum context length is 8 tokens", "code": 400},
        {"error": {"type": "exceed_context_size_error"}},
        {"type": "error", "error": {"message": "prompt is too long: 9 tokens > 8 maximum"}},
        [{"error": {"message": "The input token count exceeds the maximum number of tokens allowed"}}],
        {"error": {"message": "Provider returned error", "metadata": {"error_type": "context_length_exceeded"}}},
        {"error": "This model's maximum prompt length is 8"},
        {"detail": "The input is longer than the model's context length"},
    ],
)
def test_context_overflow_in_each_vendors_words(body):
    error = pickle.loads(pickle.dumps(refused(400, json.dumps(body).encode(), ASK, {})))
    assert (type(error), error.disposition) == (ContextOverflowError, FAIL)


def test_an_unsupported_vendor_tool_has_its_own_type():
    message = "Tool 'web_search' is not supported with this model"
    request = Request([], (ProviderTool({"type": "web_search"}),))
    assert type(error_of(400, request=request, message=message)) is UnsupportedToolError
    assert type(error_of(400, message=message)) is not UnsupportedToolError


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after-ms": "250", "retry-after": "9"}, 0.25),
        ({"retry-after": "1.5"}, 1.5),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        *(({"retry-after": junk}, None) for junk in ("soon", "nan", "inf", "-1")),
        ({}, None),
    ],
)
def test_retry_after(headers, seconds):
    assert error_of(429, headers).retry_after == seconds


def test_retry_after_as_a_date():
    assert 800 < error_of(429, {"retry-after": formatdate(time.time() + 1000, usegmt=True)}).retry_after <= 1000


def test_the_server_may_overrule_the_status():
    assert error_of(500, {"x-should-retry": "false"}).disposition is FAIL
    assert error_of(400, {"x-should-retry": "true"}).disposition is RETRY


def test_a_long_page_is_cut_without_showing_part_of_a_secret():
    register_secret("sk-cut-in-half-0123456789")
    text = str(refused(502, b"x" * 985 + b"sk-cut-in-half-0123456789" + b"\xff" * 9000, ASK, {}))
    assert len(text) < 1100
    assert "sk-cut" not in text
