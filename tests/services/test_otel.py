import asyncio
import json
import os
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from streamflow import ChatPipeline, ProviderError, get_model, otel, run_job, tool
from streamflow.testing import MockProvider, ScriptedModel, call

KEY = "sk-0tel9f8a7b6c5d4e3f2a"


@pytest.fixture
def traced():
    spans, metrics, provider = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))

    def start(**options):
        otel.instrument(tracer_provider=provider, meter_provider=MeterProvider([metrics]), **options)
        return spans, metrics

    yield start
    otel.uninstrument()


@tool
def lookup(order: str) -> str:
    """Look an order up."""
    return "confidential status"


async def run_a_row(tmp_path):
    model = ScriptedModel([call("lookup", order="confidential order"), "confidential answer"])
    await run_job(["confidential prompt"], tmp_path / "out.jsonl", ChatPipeline(model, tools=[lookup], temperature=0.5))


async def test_a_row_is_the_parent_of_its_model_and_tool_calls_and_no_text_is_kept(traced, tmp_path):
    spans, _ = traced()
    await run_a_row(tmp_path)
    *calls, row = spans.get_finished_spans()
    assert [span.attributes["gen_ai.operation.name"] for span in calls] == ["chat", "execute_tool", "chat"]
    assert (row.name, row.attributes["streamflow.row"]) == ("invoke_workflow chat", 0)
    assert {span.parent.span_id for span in calls} == {row.context.span_id}
    assert (calls[0].kind, calls[0].attributes["gen_ai.request.temperature"]) == (SpanKind.CLIENT, 0.5)
    assert calls[1].name == "execute_tool lookup"
    assert not any("confidential" in span.to_json() for span in (*calls, row))


async def test_text_is_kept_when_asked_for(traced, tmp_path):
    spans, _ = traced(capture_content=True)
    await run_a_row(tmp_path)
    _, tool_call, last, _ = (span.attributes for span in spans.get_finished_spans())
    assert json.loads(tool_call["gen_ai.tool.call.arguments"]) == {"order": "confidential order"}
    assert "confidential status" in tool_call["gen_ai.tool.call.result"]
    kinds = [part["type"] for message in json.loads(last["gen_ai.input.messages"]) for part in message["parts"]]
    assert kinds == ["text", "tool_call", "tool_call_response"]
    assert json.loads(last["gen_ai.output.messages"])[0]["parts"] == [
        {"type": "text", "content": "confidential answer"}
    ]


async def test_tokens_and_time_are_measured_and_the_server_gets_the_span(traced):
    spans, metrics = traced()
    headers = {}

    async def answer(request):
        headers.update(request.headers)
        choice = {"message": {"role": "assistant", "content": "Hi"}, "finish_reason": "stop"}
        return web.json_response({"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3}})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    async with TestServer(app) as server:
        await get_model("vllm:small", base_url=str(server.make_url("/v1"))).generate("Hello there")
    (span,) = spans.get_finished_spans()
    assert (span.name, span.attributes["gen_ai.provider.name"]) == ("chat small", "vllm")
    assert span.attributes["server.address"] == "127.0.0.1"
    assert span.attributes["gen_ai.usage.output_tokens"] == 3
    assert f"00-{span.context.trace_id:032x}-{span.context.span_id:016x}-" in headers["traceparent"]
    recorded = metrics.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    points = {metric.name: metric.data.data_points for metric in recorded}
    tokens = {point.attributes["gen_ai.token.type"]: point.sum for point in points["gen_ai.client.token.usage"]}
    assert tokens == {"input": 7, "output": 3}
    assert [point.count for point in points["gen_ai.client.operation.duration"]] == [1]


async def test_a_failure_marks_its_span_and_no_span_holds_a_key(traced):
    spans, _ = traced(capture_content=True)
    async with MockProvider(fail_prompts=("doomed",), fail_status=400) as mock:
        with pytest.raises(ProviderError) as raised:
            await get_model("small", base_url=mock.url, api_key=KEY).generate(f"doomed {KEY}")
    (span,) = spans.get_finished_spans()
    assert (span.status.status_code, span.attributes["error.type"]) == (StatusCode.ERROR, raised.value.code)
    assert KEY not in span.to_json()


@pytest.mark.full
async def test_the_flag_exports_to_the_collector_that_the_variables_name(tmp_path):
    received = {}

    async def collect(request):
        received[request.path] = await request.read()
        return web.Response()

    app = web.Application()
    app.router.add_post("/v1/{signal}", collect)
    (tmp_path / "in.txt").write_text("Hello\n")
    async with TestServer(app) as collector:
        variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": str(collector.make_url("")), "OTEL_SERVICE_NAME": "nightly"}
        words = ["-m", "streamflow", "generate", "in.txt", "-o", "out.jsonl", "--model", "mock:demo", "--otel"]
        process = await asyncio.create_subprocess_exec(sys.executable, *words, cwd=tmp_path, env=os.environ | variables)
        assert await process.wait() == 0
    (sent,) = ExportTraceServiceRequest.FromString(received["/v1/traces"]).resource_spans
    assert [span.name for span in sent.scope_spans[0].spans] == ["chat demo", "invoke_workflow chat"]
    assert "nightly" in str(sent.resource)
    assert b"gen_ai.client.token.usage" in received["/v1/metrics"]
