"""streamflow as a library, with nothing in the process tuned."""

import asyncio
import runpy
import sys

from streamflow import ChatPipeline, get_model, run_job

url, prompts, out, concurrency, *flags = sys.argv[1:]

if "--spans" in flags:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

    from streamflow.otel import instrument

    class Discard(SpanExporter):
        def export(self, spans):
            pass

    spans = TracerProvider()
    spans.add_span_processor(BatchSpanProcessor(Discard()))
    instrument(tracer_provider=spans)

tools = [runpy.run_path(flags[-1])["lookup"]] if "--tools" in flags else []
pipeline = ChatPipeline(get_model("m", base_url=url), tools=tools, stream="--stream" in flags)
asyncio.run(run_job(prompts, out, pipeline, concurrency=int(concurrency)))
