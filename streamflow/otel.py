"""OpenTelemetry spans and metrics, by version 1.41 of the GenAI semantic conventions. It needs the `otel` extra."""

import os
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import lru_cache, partial
from operator import attrgetter
from time import perf_counter
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec

from streamflow.errors import ConfigError, MissingExtraError, StreamflowError
from streamflow.flow.contexts import contextmanager
from streamflow.llm.messages import AssistantMessage, Message, ToolMessage, text_of
from streamflow.llm.model import OUTPUT_CAPS, Reply, Request
from streamflow.llm.tracing import use_tracer
from streamflow.masking import mask, mask_secrets
from streamflow.providers.factory import VENDORS

try:
    from opentelemetry import context, metrics, trace
except ImportError:
    raise MissingExtraError("tracing", "otel") from None

__all__ = ["exporting", "instrument", "uninstrument"]

T = TypeVar("T")
_Attributes = dict[str, Any]

_CAPTURE_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_SECONDS_BUCKETS = [0.01 * 2**power for power in range(14)]
_TOKEN_BUCKETS = [4**power for power in range(14)]
_PROVIDER_NAMES = {"gemini": "gcp.gemini", "mistral": "mistral_ai", "xai": "x_ai", "azure": "azure.ai.openai"}
_PARAMETERS = {
    **{name: f"gen_ai.request.{name}" for name in ("temperature", "top_p", "top_k", "seed")},
    **{name: f"gen_ai.request.{name}" for name in ("frequency_penalty", "presence_penalty")},
    **dict.fromkeys(OUTPUT_CAPS, "gen_ai.request.max_tokens"),
}
_USAGE = {
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "cache_write_tokens": "gen_ai.usage.cache_creation.input_tokens",
    "reasoning_tokens": "gen_ai.usage.reasoning.output_tokens",
}
_counts = attrgetter(*_USAGE)
_INPUT, _OUTPUT = {"gen_ai.token.type": "input"}, {"gen_ai.token.type": "output"}
_INTERNAL, _CLIENT = trace.SpanKind.INTERNAL, trace.SpanKind.CLIENT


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
    use_tracer(_Tracer(tracer_provider, meter_provider, capture_content))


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
        variables = {name: value for name, value in os.environ.items() if name.startswith("OTEL_")}
        use_tracer(_Tracer(spans, meters, elsewhere=partial(_exporting_by, variables)))
        stack.callback(uninstrument)
        yield


def _exporting_by(variables: Mapping[str, str]) -> AbstractContextManager[None]:
    os.environ.update(variables)
    return exporting()


class _Tracer:
    def __init__(
        self,
        tracer_provider: trace.TracerProvider | None,
        meter_provider: metrics.MeterProvider | None,
        capture_content: bool | None = None,
        elsewhere: Callable[[], AbstractContextManager[None]] | None = None,
    ) -> None:
        if capture_content is None:
            capture_content = os.environ.get(_CAPTURE_VARIABLE, "").lower() in ("true", "span_only", "span_and_event")
        self.elsewhere, self._captures = elsewhere, capture_content
        self._tracer = trace.get_tracer("streamflow", tracer_provider=tracer_provider)
        meter = metrics.get_meter("streamflow", meter_provider=meter_provider)
        self._seconds = meter.create_histogram(
            "gen_ai.client.operation.duration", "s", explicit_bucket_boundaries_advisory=_SECONDS_BUCKETS
        )
        self._tokens = meter.create_histogram(
            "gen_ai.client.token.usage", "{token}", explicit_bucket_boundaries_advisory=_TOKEN_BUCKETS
        )

    async def row(self, pipeline: str, index: int, work: Awaitable[T], error_of: Callable[[T], object]) -> T:
        known = {"gen_ai.operation.name": "invoke_workflow", "gen_ai.workflow.name": pipeline, "streamflow.row": index}
        with self._span(f"invoke_workflow {pipeline}", _INTERNAL, known) as span:
            if isinstance(failure := error_of(outcome := await work), BaseException):
                self._mark_failed(span, failure)
            return outcome

    async def model_call(
        self, model: str, operation: str, url: str | None, request: Request, work: Awaitable[Reply]
    ) -> Reply:
        name, labels = _call_labels(model, operation, url)
        known, started = labels, perf_counter()
        if given := request.parameters:
            known = labels | {_PARAMETERS[key]: given[key] for key in _PARAMETERS if given.get(key) is not None}
        with self._span(name, _CLIENT, known) as span:
            if self._captures:
                span.set_attribute("gen_ai.input.messages", _json([*map(_message, request.messages)]))
            try:
                reply = await work
            except BaseException as error:
                self._seconds.record(perf_counter() - started, labels | {"error.type": _error_type(error)})
                raise
            if reply.replayed:
                span.set_attribute("streamflow.replayed", True)
            else:
                self._record(span, labels, reply, perf_counter() - started)
            return reply

    async def tool_call(self, name: str, call_id: str, arguments: object, work: Awaitable[T]) -> T:
        known = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name, "gen_ai.tool.call.id": call_id}
        with self._span(f"execute_tool {name}", _INTERNAL, known) as span:
            if self._captures:
                span.set_attribute("gen_ai.tool.call.arguments", _json(arguments))
            result = await work
            if self._captures:
                span.set_attribute("gen_ai.tool.call.result", _json(result))
            return result

    def headers(self) -> Mapping[str, str]:
        # Not the global propagator, whose baggage is the application's own business and no provider's.
        span = trace.get_current_span().get_span_context()
        if not span.is_valid:
            return {}
        headers = {"traceparent": f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"}
        return headers | {"tracestate": span.trace_state.to_header()} if span.trace_state else headers

    @contextmanager
    def _span(self, name: str, kind: trace.SpanKind, attributes: _Attributes) -> Iterator[trace.Span]:
        """A span that is the current one in a block, and fails if the block raises."""
        # Not start_as_current_span, which takes twice as long and records an exception's text unmasked.
        parent = context.get_current()
        span = self._tracer.start_span(name, parent, kind, attributes)
        outer = context.attach(trace.set_span_in_context(span, parent))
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

    def _record(self, span: trace.Span, labels: _Attributes, reply: Reply, seconds: float) -> None:
        """Add a reply that was bought to the metrics and to its span."""
        described: _Attributes = {"gen_ai.response.model": mask_secrets(reply.model)} if reply.model else {}
        labels = labels | described
        self._seconds.record(seconds, labels)
        if (usage := reply.usage) is not None:
            if usage.prompt_tokens is not None:
                self._tokens.record(usage.prompt_tokens, labels | _INPUT)
            if usage.completion_tokens is not None:
                self._tokens.record(usage.completion_tokens, labels | _OUTPUT)
        if not span.is_recording():
            return
        described["gen_ai.response.finish_reasons"] = (reply.stop_reason,)
        if reply.request_id:
            described["gen_ai.response.id"] = mask_secrets(reply.request_id)
        for name, count in zip(_USAGE.values(), _counts(usage), strict=True) if usage else ():
            if count is not None:
                described[name] = count
        if self._captures:
            answer = _message(reply.message) | {"finish_reason": reply.stop_reason}
            described["gen_ai.output.messages"] = _json([answer])
        span.set_attributes(described)


@lru_cache(256)
def _call_labels(model: str, operation: str, url: str | None) -> tuple[str, _Attributes]:
    """A span's name, and the attributes that it shares with the metrics. A server with no vendor counts as OpenAI."""
    prefix, _, name = model.partition(":")
    if not name or (url is not None and prefix not in VENDORS):
        prefix, name = "openai" if url else "streamflow", model
    labels: _Attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": _PROVIDER_NAMES.get(prefix, prefix),
        "gen_ai.request.model": name,
    }
    if url is not None and (parts := urlsplit(url)).hostname:
        labels["server.address"] = parts.hostname
        labels["server.port"] = parts.port or (443 if parts.scheme == "https" else 80)
    return f"{operation} {name}", labels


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
