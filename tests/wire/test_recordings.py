"""Replies recorded from real providers. They are not part of the project, so these tests skip without them."""

import csv
import json
import re
from pathlib import Path

import pytest
from msgspec.structs import astuple

from streamflow.errors import Disposition
from streamflow.llm.model import Request
from streamflow.wire.anthropic import MessagesCodec
from streamflow.wire.chat import ChatCodec
from streamflow.wire.errors import refused
from tests.wire.frames import ASK, Heard, calls_of, failure, sent, streamed

FOLDER = Path(__file__).parents[3] / "shared" / "wire"
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="the recordings are absent")

SF, PARIS = [("weather", {"location": "San Francisco"})], [("get_weather", {"city": "Paris"})]
FINAL = [("final_result", {"city": "Paris", "country": "France"})]
FAMILY = [("retrieve_entity_info", {"name": name}) for name in ("Alice", "Bob", "Charlie", "Daisy")]
RATE = [("get_exchange_rate", {"from_currency": "USD", "to_currency": "EUR"})]
TWO = [
    ("GetWeatherArgs", {"city": "Edinburgh", "country": "GB", "units": "c"}),
    ("get_stock_price", {"ticker": "AAPL", "exchange": "NASDAQ"}),
]

# The text and the thinking, where … stands for any middle; the calls, or else the stop reason; the start of the usage.
# fmt: off
ANSWERS = {
    "alibaba--tool-call-empty-id-deltas-stream.sse": ("", "", SF, (295, 22, 317, 0)),
    "anthropic--cache-usage.json": ("Python is…computing.", "", "stop", (1532, 33, 1565, 1111, 418)),
    "anthropic--parallel-tool-use.json": ("I'll help…their ages.", "", FAMILY, (423, 202)),
    "anthropic--redacted-thinking-stream.sse": ("I notice…question?", "", "stop", (92, 189)),
    "anthropic--server-and-client-tool-stream.sse": ("Let me…I found…for you.", "", RATE, (1591, 175)),
    "anthropic--thinking-stream.sse": ("Here are…streets.", "This is…accidents.", "stop", (43, 282)),
    "anthropic--thinking-tool-use.json": ("I'll…from.", "The user…first.", [("get_user_country", {})], (398, 155)),
    "anthropic--tool-no-args-stream.sse": ("I'll update…you.", "", [("updateIssueList", {})], (565, 48)),
    "azure--content-filter-results.json": ("The capital of France is **Paris**.", "", "stop", (14, 9)),
    "azure--empty-choices-stream.sse": ("Capital of Denmark.", "", "stop", (15, 78, 93, 0, None, 64)),
    "cerebras--tool-call.json": ("", "", FINAL, (364, 33)),
    "crusoe--vllm-style-tool-call.json": ("", "The user…city.", PARIS, (167, 37, 204, 0, None, 25)),
    "deepseek--reasoning-parallel-tool-calls.json":
        ("Let me…die!", "Great…die.", [("get_player_name", {}), ("roll_dice", {})], (875, 79)),
    "deepseek--reasoning-tool-call-stream.sse": ("", 'The user…Francisco".', SF, (339, 83, 422, 320, None, 39)),
    "gemini--tool-call-empty-id-signature.json": ("", "", [("get_current_time", {})], (35, 74, 109, None, None, 62)),
    "groq--reasoning-tool-call-stream.sse":
        ("", 'We need…"example".', [("get_something_by_name", {"name": "example"})], (304, 49)),
    "groq--think-tags.json": ("4", "Okay, let's…explanation.", "stop", (21, 173)),
    "huggingface--length-inside-think.json": ("", "Hmm…Acknowledge", "length", (4, 100)),
    "mistral--content-list-stream.sse": ("To cross…crossing.", "Okay…response.", "stop", (10, 232)),
    "mistral--content-list-thinking.json": ("4", 'The user…"4".', "stop", (28, 35)),
    "mistral--tool-call-no-index-stream.sse": ("", "", SF, (124, 22)),
    "mistral--tool-call-no-type.json": ("", "", PARIS, (77, 12, 89, 76)),
    "ollama--json-schema-reasoning.json":
        ('{ "city": "Paris", "country": "France" }', "Okay…Paris.\n", "stop", (136, 15)),
    "ollama--reasoning-tool-call.json": ("", "The conversation…that.", FINAL, (206, 194)),
    "openai--length-stream.sse": ('{"', "", "length", (79, 1)),
    "openai--parallel-tool-calls-stream.sse": ("", "", TWO, (149, 60)),
    "openai--refusal-stream.sse": ("I'm sorry…request.", "", "refusal", (79, 11)),
    "openai--tool-call-stream.sse": ("", "", [("get_capital", {"country": "UK"})], (53, 15)),
    "openai--tool-call.json": ("", "", [("get_user_country", {})], (71, 12)),
    "openrouter--reasoning-details.json": ("ok", "The user…requested.", "stop", (43, 53, 96, 0, 0, 48, 0.000924)),
    "openrouter--reasoning-signature-stream.sse":
        ("2 + 2 = 4", "This is…equals 4.", "stop", (43, 36, 79, 0, None, 13, 0.000669)),
    "openrouter--tool-call-byok-cost.json": ("", "", "tool_calls", (326, 91, 417, 0, None, 0, 0.0003253)),
    "openrouter--tool-call-no-arguments.json": ("I'll search…you.", "", [("find_education_content", {})], (568, 48)),
    "snowflake--tool-call-empty-finish-reason.json": ("", "", [("get_weather", {"city": "Mexico City"})], (568, 55)),
}
# fmt: on
FAILURES = {
    "anthropic--error-400.json": (400, "bad_request", Disposition.FAIL_ROW, "effort level"),
    "groq--error-midstream.sse": (200, "tool_use_failed", Disposition.RETRY, "validation failed"),
    "groq--error-tool-use-failed.json": (400, "tool_use_failed", Disposition.RETRY, "validation failed"),
    "openai--error-model-not-found.json": (404, "model_not_found", Disposition.STOP_JOB, "gpt-5.2-proo"),
    "openai--error-unsupported-role.json": (400, "bad_request", Disposition.FAIL_ROW, "developer"),
    "openrouter--error-429-upstream.json": (429, "rate_limited", Disposition.THROTTLE, "rate-limited upstream"),
    "openrouter--error-midstream.sse": (200, "bad_request", Disposition.FAIL_ROW, "Token limit reached"),
}


def codec_of(name):
    return (MessagesCodec if name.startswith("anthropic") else ChatCodec)("m")


def read(name, size=None, listen=None):
    body = (FOLDER / name).read_bytes()
    if name.endswith(".sse"):
        return streamed(codec_of(name), body, size, listen=listen)
    return codec_of(name).decode(body, ASK)


def replayed(name):
    return sent(codec_of(name), Request([read(name).message]))["messages"][0]


def matches(pattern, text):
    return re.fullmatch(re.escape(pattern).replace("…", ".*"), text or "", re.DOTALL)


def test_every_recording_is_covered():
    with (FOLDER / "index.tsv").open() as index:
        assert {row["file"] for row in csv.DictReader(index, delimiter="\t")} == {*ANSWERS, *FAILURES}


@pytest.mark.parametrize("name", ANSWERS)
def test_answer(name):
    text, thinking, ending, usage = ANSWERS[name]
    reply = read(name)
    assert matches(text, reply.text)
    assert matches(thinking, reply.message.thinking)
    if isinstance(ending, list):
        assert (calls_of(reply), reply.stop_reason) == (ending, "tool_calls")
    else:
        assert reply.stop_reason == ending
    assert all(call.id for call in reply.message.tool_calls)
    assert astuple(reply.usage)[: len(usage)] == usage
    assert reply.model


@pytest.mark.parametrize("name", [name for name in ANSWERS if name.endswith(".sse")])
@pytest.mark.parametrize("size", [1, 7, 1000])
def test_a_stream_reads_alike_however_it_is_split(name, size):
    heard = Heard()
    reply = read(name, size, heard)
    assert reply == read(name)
    assert (heard.text, heard.thinking) == (reply.text, reply.message.thinking or "")


@pytest.mark.parametrize("name", FAILURES)
def test_failure(name):
    status, code, disposition, words = FAILURES[name]
    error = failure(read, name, 1) if status == 200 else refused(status, (FOLDER / name).read_bytes(), ASK, {})
    assert (error.code, error.disposition) == (code, disposition)
    assert words in str(error)


def test_a_failed_stream_keeps_its_usage():
    assert failure(read, "openrouter--error-midstream.sse").usage.total_tokens == 53


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("deepseek--reasoning-parallel-tool-calls.json", "reasoning_content"),
        ("crusoe--vllm-style-tool-call.json", "reasoning"),
        ("gemini--tool-call-empty-id-signature.json", "extra_content"),
        ("openrouter--reasoning-details.json", "reasoning_details"),
    ],
)
def test_opaque_fields_go_back_unchanged(name, field):
    assert replayed(name)[field] == json.loads((FOLDER / name).read_bytes())["choices"][0]["message"][field]


def test_a_late_signature_joins_its_reasoning():
    name = "openrouter--reasoning-signature-stream.sse"
    [detail] = replayed(name)["reasoning_details"]
    assert detail["text"] == read(name).message.thinking
    assert [detail["signature"]] == re.findall(r'"signature":"([^"]+)"', (FOLDER / name).read_text())


def test_anthropic_blocks_go_back_unchanged_and_in_order():
    name = "anthropic--thinking-tool-use.json"
    assert replayed(name)["content"] == json.loads((FOLDER / name).read_bytes())["content"]
    kinds = [block["type"] for block in replayed("anthropic--redacted-thinking-stream.sse")["content"]]
    assert kinds == ["redacted_thinking", "redacted_thinking", "text"]
    assert replayed("anthropic--thinking-stream.sse")["content"][0]["signature"].startswith("EvMCCkYI")


def test_a_vendors_own_call_is_recorded_and_replayed_but_not_run():
    name = "anthropic--server-and-client-tool-stream.sse"
    assert [call.function.name for call in read(name).provider_calls] == ["tool_search_tool_bm25"]
    blocks = replayed(name)["content"]
    assert [b["type"] for b in blocks] == ["text", "server_tool_use", "tool_search_tool_result", "text", "tool_use"]
    assert blocks[1]["input"] == {"query": "USD EUR exchange rate currency conversion"}
