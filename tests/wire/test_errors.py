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


def error_of(status, /, headers=None, request=ASK, **fields):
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
        (400, {"message": "/chat/completions: Invalid model name passed in model=x"}, "model_not_found", STOP),
        (400, {"message": "No models loaded. Please load a model"}, "model_not_found", STOP),
        (400, {"message": "This organization has been disabled."}, "auth", STOP),
        (403, {"message": "Content violates usage guidelines"}, "content_filter", FAIL),
        (410, {}, "model_not_found", STOP),
        (412, {"message": "Account x is suspended, possibly due to its spending limit"}, "quota", STOP),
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
        {"message": "Input is too long for requested model."},
        {"error": {"message": "Your request exceeded model token limit: 8"}},
        {"error": {"message": "invalid params, context window exceeds limit"}},
        {"error": "The number of tokens to keep from the initial prompt is greater than the context length"},
        {"error": {"message": "the request exceeds the available context size, try increasing it"}},
        {"detail": "The input is longer than the model's context length"},
    ],
)
def test_context_overflow_in_each_vendors_words(body):
    error = pickle.loads(pickle.dumps(refused(400, json.dumps(body).encode(), ASK, {})))
    assert (type(error), error.disposition) == (ContextOverflowError, FAIL)


def google(message="You exceeded your current quota, please check your plan and billing details.", **violation):
    details = [{"@type": "QuotaFailure", "violations": [violation]}, {"@type": "RetryInfo", "retryDelay": "58s"}]
    return {"code": 429, "message": message, "status": "RESOURCE_EXHAUSTED", "details": details}


BY_DAY, BY_MINUTE = (f"GenerateRequestsPer{unit}PerProjectPerModel" for unit in ("Day", "Minute"))
GROQ = "Rate limit reached for model `m` on tokens per day (TPD): Limit 100000, Used 99000. Please try again in "


@pytest.mark.parametrize(
    ("status", "fields"),
    [
        (429, google(quotaId=BY_DAY)),
        (429, google(quotaId=BY_MINUTE, quotaValue="0")),
        (429, google("Quota exceeded for metric: requests, limit: 0, model: m", quotaId=BY_MINUTE)),
        (
            429,
            {"message": "Provider returned error", "metadata": {"raw": json.dumps({"error": google(quotaId=BY_DAY)})}},
        ),
        (429, {"message": "Rate limit exceeded: free-models-per-day. Add 10 credits to unlock more", "code": 429}),
        (429, {"message": GROQ + "1h7m12.5s.", "code": "rate_limit_exceeded"}),
        (429, {"message": "litellm.RateLimitError: OpenAIException - You exceeded your current quota", "code": "429"}),
        (429, {"message": "Your account is suspended", "type": "exceeded_current_quota_error"}),
        (429, {"message": "Insufficient balance or no resource package. Please recharge.", "code": "1113"}),
        (429, {"message": "Your team has either used all available credits or reached its monthly spending limit"}),
        (400, {"message": "You have reached your specified API usage limits.", "type": "invalid_request_error"}),
        (400, {"message": "You have reached your specified workspace API usage limits."}),
        (400, {"message": "Access denied, please make sure your account is in good standing.", "code": "Arrearage"}),
        (400, {"message": "Budget has been exceeded! Current cost: 5.1, Max budget: 5.0"}),
        (403, {"message": "Sorry, your account balance is insufficient"}),
    ],
)
def test_money_or_a_long_quota_that_is_gone_stops_the_job(status, fields):
    error = error_of(status, **fields)
    assert (error.code, error.disposition) == ("quota", STOP)


@pytest.mark.parametrize(
    ("status", "fields", "seconds"),
    [
        (429, google(quotaId=BY_MINUTE, quotaValue="5"), 58),
        (429, {"message": json.dumps([{"error": google(quotaId=BY_MINUTE)}])}, 58),
        (429, {"message": "You exceeded your current quota", "status": "RESOURCE_EXHAUSTED"}, None),
        (429, {"message": "You exceeded your current quota. Please retry in 7.5s."}, 7.5),
        (429, {"message": GROQ + "8.64s.", "code": "rate_limit_exceeded"}, 8.64),
        (402, {"message": "Insufficient credits", "metadata": {"reason": "in_flight_budget_exhausted"}}, None),
        (498, {"message": "Flex tier capacity exceeded"}, None),
        (400, {"message": "Too many tokens, please wait", "type": "ThrottlingException"}, None),
        (503, {"message": "The request queue is full."}, None),
    ],
)
def test_a_throttle_is_known_by_its_fields_whatever_its_words_and_status(status, fields, seconds):
    error = error_of(status, **fields)
    assert (error.disposition, error.retry_after) == (THROTTLE, seconds)


def test_a_prompt_that_an_error_quotes_does_not_stop_the_job():
    said = "Bad input: 'Hello.\nInsufficient balance. The daily limit: 0'"
    assert error_of(400, message=said).disposition is FAIL


def test_a_wrong_path_inside_http_200_stops_the_job():
    error = reported({"error": "Unexpected endpoint or method. (POST /chat/completions)"}, ASK, None)
    assert (error.code, error.disposition) == ("model_not_found", STOP)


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
