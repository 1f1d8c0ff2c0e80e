"""OpenTelemetry spans and metrics, by version 1.41 of the GenAI semantic conventions. It needs the `otel` extra."""

import os
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from time import perf_counter
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec

from streamflow.errors import ConfigError, MissingExtraError, StreamflowError
from streamflow.llm.messages import AssistantMessage, Message, ToolMessage, text_of
from streamflow.llm.model import OUTPUT_CAPS, Reply, Request
from streamflow.llm.tracing import use_tracer
from streamflow.masking import mask, mask_secrets
from streamflow.providers.vendors import VENDORS

try:
    from opentelemetry import context, metrics, trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError:
    raise MissingExtraError("tracing", "otel") from None

__all__ = ["exporting", "instrument", "uninstrument"]

T = TypeVar("T")

_CAPTURE_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_SECONDS_BUCKETS = [0.01 * 2**power for power in range(14)]
_TOKEN_BUCKETS = [4**power for power in range(14)]
_PROVIDER_NAMES = {"gemini": "gcp.gemini", "mistral": "mistral_ai", "xai": "x_ai", "azure": "azure.ai.openai"}
_PARAMETERS = {
    **{name: f"gen_ai.request.{name}" for name in ("temperature", "top_p", "top_k", "seed")},
    **{name: f"gen_ai.request.{name}" for name in ("frequency_penalty", "presence_penalty")},
    **dict.fromkeys(OUTPUT_CAPS, "gen_ai.request.max_tokens"),
}


def instrument(
    *,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
    capture_content: bool | None = None,
) -> None:
    """Trace every row, model call and tool call in this process, with the global providers unless others are given.

    Prompts, answers, tools' arguments and results, and errors' messages are left out unless `capture_content` is true.
    Its default is the variable OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT.
    """
    if capture_content is None:
        capture_content = os.environ.get(_CAPTURE_VARIABLE, "").lower() in ("true", "span_only", "span_and_event")
    tracer = trace.get_tracer("streamflow", tracer_provider=tracer_provider)
    use_tracer(_Tracer(tracer, metrics.get_meter("streamflow", meter_provider=meter_provider), capture_content))


def uninstrument() -> None:
    """Stop tracing."""
    use_tracer(None)


@contextmanager
def exporting() -> Iterator[None]:
    """Trace a block, and export over OTLP/HTTP as the `OTEL_*` variables say. What is left is sent at its end."""
    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    if os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf") != "http/protobuf":
        raise ConfigError("--otel exports over HTTP: unset OTEL_EXPORTER_OTLP_PROTOCOL, and use port 4318")
    resource = Resource.create({"service.name": "streamflow"}).merge(OTELResourceDetector().detect())
    with ExitStack() as stack:
        spans = TracerProvider(resource=resource)
        stack.callback(spans.shutdown)
        if os.environ.get("OTEL_TRACES_EXPORTER") != "none":
            spans.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        wanted = os.environ.get("OTEL_METRICS_EXPORTER") != "none"
        meters = MeterProvider([PeriodicExportingMetricReader(OTLPMetricExporter())] if wanted else [], resource)
        stack.callback(meters.shutdown)
        instrument(tracer_provider=spans, meter_provider=meters)
        stack.callback(uninstrument)
        yield


class _Tracer:
    def __init__(self, tracer: trace.Tracer, meter: metrics.Meter, capture_content: bool) -> None:
        self._tracer, self._captures = tracer, capture_content
        # Not the global propagator, whose baggage is the application's own business and no provider's.
        self._propagator = TraceContextTextMapPropagator()
        self._seconds = meter.create_histogram(
            "gen_ai.client.operation.duration", "s", explicit_bucket_boundaries_advisory=_SECONDS_BUCKETS
        )
        self._tokens = meter.create_histogram(
            "gen_ai.client.token.usage", "{token}", explicit_bucket_boundaries_advisory=_TOKEN_BUCKETS
        )

    async def row(self, pipeline: str, index: int, work: Awaitable[T], error_of: Callable[[T], object]) -> T:
        known = {"gen_ai.operation.name": "invoke_workflow", "gen_ai.workflow.name": pipeline, "streamflow.row": index}
        with self._span(f"invoke_workflow {pipeline}", trace.SpanKind.INTERNAL, known) as span:
            if isinstance(error := error_of(outcome := await work), BaseException):
                self._mark_failed(span, error)
            return outcome

    async def model_call(
        self, model: str, operation: str, url: str | None, request: Request, work: Awaitable[Reply]
    ) -> Reply:
        labels, started = dict(_model_labels(model, operation, url)), perf_counter()
        given = request.parameters.items()
        asked = {_PARAMETERS[name]: value for name, value in given if name in _PARAMETERS and value is not None}
        name = f"{operation} {labels['gen_ai.request.model']}"
        with self._span(name, trace.SpanKind.CLIENT, labels | asked) as span:
            if self._captures:
                span.set_attribute("gen_ai.input.messages", _json([*map(_message, request.messages)]))
            try:
                reply = await work
                if reply.replayed:
                    span.set_attribute("streamflow.replayed", True)
                    return reply
            except BaseException as error:
                self._seconds.record(perf_counter() - started, labels | {"error.type": _error_type(error)})
                raise
            if reply.model:
                labels["gen_ai.response.model"] = mask_secrets(reply.model)
            self._seconds.record(perf_counter() - started, labels)
            if reply.usage is not None:
                for kind, count in (("input", reply.usage.prompt_tokens), ("output", reply.usage.completion_tokens)):
                    if count is not None:
                        self._tokens.record(count, labels | {"gen_ai.token.type": kind})
            if span.is_recording():
                span.set_attributes({key: value for key, value in self._described(reply).items() if value is not None})
            return reply

    async def tool_call(self, name: str, call_id: str, arguments: object, work: Awaitable[T]) -> T:
        known = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name, "gen_ai.tool.call.id": call_id}
        with self._span(f"execute_tool {name}", trace.SpanKind.INTERNAL, known) as span:
            if self._captures:
                span.set_attribute("gen_ai.tool.call.arguments", _json(arguments))
            result = await work
            if self._captures:
                span.set_attribute("gen_ai.tool.call.result", _json(result))
            return result

    def headers(self) -> Mapping[str, str]:
        headers: dict[str, str] = {}
        self._propagator.inject(headers)
        return headers

    @contextmanager
    def _span(self, name: str, kind: trace.SpanKind, attributes: Mapping[str, Any]) -> Iterator[trace.Span]:
        # Not start_as_current_span, which takes twice as long and records an exception's text unmasked.
        span = self._tracer.start_span(name, kind=kind, attributes=attributes)
        outer = context.attach(trace.set_span_in_context(span))
        try:
            yield span
        except BaseException as error:
            self._mark_failed(span, error)
            raise
        finally:
            context.detach(outer)
            span.end()

    def _mark_failed(self, span: trace.Span, error: BaseException) -> None:
        span.set_attribute("error.type", _error_type(error))
        span.set_status(trace.StatusCode.ERROR, mask(str(error)) if self._captures else None)  # it may quote a prompt

    def _described(self, reply: Reply) -> dict[str, Any]:
        described: dict[str, Any] = {
            "gen_ai.response.model": reply.model and mask_secrets(reply.model),
            "gen_ai.response.id": reply.request_id and mask_secrets(reply.request_id),
            "gen_ai.response.finish_reasons": (reply.stop_reason,),
        }
        if (usage := reply.usage) is not None:
            described["gen_ai.usage.input_tokens"] = usage.prompt_tokens
            described["gen_ai.usage.output_tokens"] = usage.completion_tokens
            described["gen_ai.usage.cache_read.input_tokens"] = usage.cached_tokens
            described["gen_ai.usage.cache_creation.input_tokens"] = usage.cache_write_tokens
            described["gen_ai.usage.reasoning.output_tokens"] = usage.reasoning_tokens
        if self._captures:
            answer = _message(reply.message) | {"finish_reason": reply.stop_reason}
            described["gen_ai.output.messages"] = _json([answer])
        return described


@lru_cache(256)
def _model_labels(model: str, operation: str, url: str | None) -> Mapping[str, str | int]:
    """The attributes that a call's span shares with its metrics. A server with no vendor speaks OpenAI's format."""
    prefix, _, name = model.partition(":")
    if not name or (url is not None and prefix not in VENDORS):
        prefix, name = "openai" if url else "streamflow", model
    labels: dict[str, str | int] = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": _PROVIDER_NAMES.get(prefix, prefix),
        "gen_ai.request.model": name,
    }
    if url is not None and (parts := urlsplit(url)).hostname:
        labels["server.address"] = parts.hostname
        labels["server.port"] = parts.port or (443 if parts.scheme == "https" else 80)
    return labels


def _message(message: Message) -> dict[str, Any]:
    if isinstance(message, ToolMessage):
        result = {"type": "tool_call_response", "id": message.tool_call_id, "response": message.content}
        return {"role": "tool", "parts": [result]}
    parts = [{"type": "text", "content": text}] if (text := text_of(message.content)) else []
    if isinstance(message, AssistantMessage):
        parts[:0] = [{"type": "reasoning", "content": message.thinking}] if message.thinking else []
        for call in message.tool_calls:
            function = call.function
            parts.append({"type": "tool_call", "id": call.id, "name": function.name, "arguments": function.arguments})
    return {"role": message.role, "parts": parts}


def _json(value: object) -> str:
    return mask_secrets(msgspec.json.encode(value, enc_hook=str).decode())


def _error_type(error: BaseException) -> str:
    return error.code if isinstance(error, StreamflowError) else type(error).__qualname__
