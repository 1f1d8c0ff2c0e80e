"""Runs rows through a pipeline: a context and a meter for each, and the standard metadata on its record."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Iterable, Sequence
from functools import lru_cache, partial
from itertools import count
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from streamflow.jobs.environments import CurrentDirectory, Environment, get_environment
from streamflow.jobs.environments.base import leased
from streamflow.jobs.pipelines.records import Made, Transcript, checked, from_loop, usage_metadata
from streamflow.jobs.progress import SlowTool
from streamflow.jobs.rows import SCHEMA_VERSION, Outcome, PlainRecord, Prompt, Row
from streamflow.jobs.scope import RowScope
from streamflow.llm import tracing
from streamflow.llm.config import LoopConfig
from streamflow.llm.context import RunContext
from streamflow.llm.errors import InvalidToolCallError
from streamflow.llm.loop import run_loop
from streamflow.llm.messages import (
    AssistantMessage,
    Message,
    Record,
    ToolCall,
    UserMessage,
    text_of,
    unanswered_calls,
    without_opaque,
)
from streamflow.llm.model import Listener, ProviderTool, Reply, Request, ToolSpec
from streamflow.llm.replay import CallsFactory, Role, SavedCalls
from streamflow.llm.saved_calls import BatchResult, SavedReply, model_version
from streamflow.llm.state import LoopState
from streamflow.llm.usage import Meter, Usage
from streamflow.masking import hide_credentials
from streamflow.providers.retry import RetryingModel

if TYPE_CHECKING:
    from streamflow.jobs.pipelines.pipeline import Pipeline

ROW_ERRORS = (Exception, SystemExit, asyncio.CancelledError)
"""What a row's code may raise, for `failure`."""


_SLOW_TOOL_SECONDS = 10.0
_SHARED = ("parameters", "tools", "input", "usage")

PAUSED = b"paused"
"""The entry of `Row.calls` that holds a `Paused`, with the `BatchResult` of its request if there is one."""


class RunStart(Struct, frozen=True, array_like=True):
    """A run's id, and the time at which it began. A row that waits for batches keeps these from round to round."""

    run_id: str
    at: float


class Runner:
    """The pipeline and `environment`, by default the pipeline's, must be open. `config` stands in for its own."""

    def __init__(
        self,
        pipeline: "Pipeline",
        scope: RowScope,
        environment: Environment | None = None,
        config: LoopConfig | None = None,
    ) -> None:
        self._pipeline, self._scope = pipeline, scope
        config = config or pipeline.config
        self._config = config if scope.events is None else config.with_hooks(scope.events)
        self._environment = environment = environment or get_environment(pipeline.environment)
        self._shared_lease = environment.shared if type(environment) is CurrentDirectory else None
        self._prefix, self._runs = secrets.token_hex(8), count()
        self._running: dict[str, Row] = {}  # by run id
        self._job_id = scope.job_id or self._prefix
        self._shared = {"schema_version": SCHEMA_VERSION, "job_id": self._job_id, **pipeline.description}
        self._hooked = bool(pipeline.config.hook_objects)
        self._exposed = self._hooked or scope.saves_answers or scope.job_id is None  # user code will see the records
        is_plain = pipeline.plain_settings is not None
        self._role = Role(own_code=pipeline.has_own_code, plain=is_plain, has_workspace=self._shared_lease is None)

    @property
    def in_tools(self) -> int:
        """How many of its rows are running a tool."""
        return self._config.running_tools.runs

    @property
    def slow_tool(self) -> SlowTool | None:
        """The tool call that has been running for longest, if that is long."""
        call = self._config.running_tools.oldest()
        if call is None or call.seconds < _SLOW_TOOL_SECONDS or call.run_id not in self._running:
            return None
        return SlowTool(call.name, self._running[call.run_id].prompt.place, call.seconds)

    def start(self) -> RunStart:
        return RunStart(f"{self._prefix}-{next(self._runs)}", time.time())

    def run(self, row: Row, start: RunStart | None = None, kind: CallsFactory = SavedCalls) -> Awaitable[Outcome]:
        """Any error, even one that should stop the job, comes back as a failed outcome.

        If saved replies fail a row that is being retried, as they did before, it runs once more without them.
        """
        work = self._run(row, start, kind)
        if tracing.tracer is None:
            return work
        return tracing.tracer.row(self._shared["pipeline"], row.index, work, attrgetter("error"))

    async def _run(self, row: Row, start: RunStart | None, kind: CallsFactory) -> Outcome:
        prompt = row.prompt
        if prompt.error is not None:
            return Outcome(row, "failed", None, prompt.error)
        if row.saved_record is not None:
            return Outcome(row, "accepted", row.saved_record)
        if row.saved_parts is not None:
            return _of_parts(row, row.saved_parts, None)
        calls = self._scope.saved_calls(row, self._role, kind)
        if calls is not None and row.earlier is not None:
            offer_record(calls, prompt, *row.earlier)
        while True:
            begun = start or self.start()
            context = self.context(row, begun.run_id)
            self._running[begun.run_id] = row
            with self._scope.row(calls) as meter:
                made: Made
                try:
                    if calls is not None and row.calls and PAUSED in row.calls:
                        made = await resume_paused(context, row.calls[PAUSED], calls, meter)
                    elif self._shared_lease is not None:
                        made = await self._pipeline.respond(context)
                    else:
                        return await leased(self._environment, context, partial(self._answer, row, context, meter))
                    outcome = self._outcome(row, context, meter, begun.at, made)
                    return await self._after_run(context, outcome) if self._hooked else outcome
                except ROW_ERRORS as error:
                    if calls is not None:
                        calls.save_held()
                    if not (calls is not None and row.retry and calls.forget_fault(error)):
                        return failure(row, context, meter, error)
                finally:
                    del self._running[begun.run_id]
            calls = self._scope.saved_calls(row, self._role, kind)

    async def _answer(self, row: Row, context: RunContext, meter: Meter) -> Outcome:
        outcome = self._outcome(row, context, meter, time.time(), await self._pipeline.respond(context))
        return await self._after_run(context, outcome) if self._hooked else outcome

    def _outcome(self, row: Row, context: RunContext, meter: Meter, started: float, made: Made) -> Outcome:
        """The outcome of a run, with the standard metadata on what it has `made`."""
        standard = {
            "run_id": context.run_id,
            "created_at": _timestamp(int(started)),
            "duration_ms": int((time.time() - started) * 1000),
        }
        if context.tool_seconds:
            standard["tool_ms"] = int(context.tool_seconds * 1000)
        if not isinstance(made, list):
            return Outcome(row, "accepted", self._record(row, made, standard, meter), None, meter.usage)
        parts = (self._record(row, each, standard | {"part": n}, None if n else meter) for n, each in enumerate(made))
        return _of_parts(row, parts, meter.usage)

    def _record(self, row: Row, made: Transcript | PlainRecord, run: dict[str, Any], meter: Meter | None) -> Record:
        """A record that only the journal will see lacks the row's position, which the output adds to each line."""
        messages, own = made if isinstance(made, tuple) else ((), made.metadata)
        metadata, config, prompt = {**self._shared}, self._config, row.prompt
        if prompt.tools or prompt.parameters:
            config = self._config_of(prompt)
            metadata |= self._row_settings(config, messages)
        if row.sample and type(seed := config.parameters.get("seed")) is int:
            metadata["parameters"] = metadata["parameters"] | {"seed": seed + row.sample}
        metadata |= own
        metadata |= run
        if not metadata.get("parameters", True):
            del metadata["parameters"]
        if meter is not None and meter.usage is not None:
            metadata["usage"] = usage_metadata(meter, metadata.get("model"))
        if self._exposed:  # other records have the same objects
            metadata |= row.position_metadata
            metadata |= _copied({name: metadata[name] for name in _SHARED if name in metadata})
        if isinstance(made, tuple):
            return Record(without_opaque(messages), metadata)
        return PlainRecord((), metadata, made.fields)

    def context(self, row: Row, run_id: str) -> RunContext:
        prompt = row.prompt
        messages = prompt.opening
        asked = prompt.turns or [message.content for message in messages if isinstance(message, UserMessage)][-1:]
        metadata = prompt.metadata
        if metadata and self._pipeline.reads_metadata:
            # User code may change it, and neither the record's `input` nor another sample may notice.
            metadata = _copied(metadata)
        model: Any = self._pipeline.model
        return RunContext(
            self._job_id,
            run_id,
            text_of(asked[0]) if asked else "",
            metadata or {},
            messages,
            model,
            self._scope.token,
            self._scope.logger,
            self._shared_lease,
            turns=prompt.turns,
            config=self._config_of(prompt) if prompt.tools or prompt.parameters else self._config,
            sample=row.sample or 0,
            watched=self._scope.token,
        )

    def _config_of(self, prompt: Prompt) -> LoopConfig:
        return self._config.for_row(prompt.tools, prompt.parameters)

    def _row_settings(self, config: LoopConfig, messages: Sequence[Message]) -> dict[str, Any]:
        """The metadata of a row with tools or parameters of its own. A call that ends it must be well formed."""
        for call in unanswered_calls(messages):
            try:
                msgspec.json.decode(call.function.arguments or "{}", type=dict)
            except (msgspec.DecodeError, RecursionError):
                subject = f"the call of {call.function.name!r}"
                raise InvalidToolCallError(subject, ["its arguments are no JSON object"]) from None
        own = config.specs[len(self._config.specs) :]
        tools = [*self._shared.get("tools", ()), *({"type": "function", "function": asdict(spec)} for spec in own)]
        settings = {"parameters": hide_credentials(config.parameters), "tools": tools}
        return {name: value for name, value in settings.items() if value}

    async def _after_run(self, context: RunContext, outcome: Outcome) -> Outcome:
        hooks, records = self._config.hooks, []
        try:
            for record in outcome.records:
                if hooks.after_run is not None:
                    await hooks.after_run(context, record)
                records.append(checked(record))  # a hook may have put anything into the transcript
        except Exception as error:
            if hooks.on_error is not None:
                await hooks.on_error(context, error)
            raise
        if outcome.parts is None:
            return replace(outcome, record=records[0])
        return _of_parts(outcome.row, records, outcome.usage)


def _of_parts(row: Row, records: Iterable[Record], usage: Usage | None) -> Outcome:
    return Outcome(row, "accepted", usage=usage, parts=tuple(Outcome(row, "accepted", record) for record in records))


def _copied(value: dict[str, Any]) -> dict[str, Any]:
    copy: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(value))
    return copy


def failure(row: Row, context: RunContext, meter: Meter, error: BaseException) -> Outcome:
    """The outcome of a row that raised `error`. The task's own cancellation is raised again."""
    if is_cancellation(error):
        raise error
    return Outcome(row, "failed", None, error, meter.usage, without_opaque(context.messages))


def is_cancellation(error: BaseException) -> bool:
    """Whether the current task is being cancelled. A `CancelledError` that user code let slip is only a failure."""
    task = asyncio.current_task()
    return isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling() > 0


@lru_cache(maxsize=64)
def _timestamp(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(second))


def offer_record(calls: SavedCalls, prompt: Prompt, record: Record, settings: dict[str, Any]) -> None:
    """Make a saved call of the record of a plain row of one call, which holds the reply and what was sent for it.

    `settings` are the `plain_settings` of the pipeline that made it.
    """
    metadata, (*asked, message) = record.metadata, record.messages
    replies = [sum(type(each) is AssistantMessage for each in messages) for messages in (asked, prompt.messages)]
    if type(message) is not AssistantMessage or replies[0] != replies[1] or "repairs" in metadata:
        return
    tools = [
        ToolSpec(**each["function"]) if each.get("type") == "function" else ProviderTool(each)
        for each in metadata.get("tools", ())
    ]
    request = Request(asked, tuple(tools), settings["schema"], metadata.get("parameters", {}))
    reply = SavedReply(
        message,
        metadata["stop_reason"],
        msgspec.convert(metadata.get("usage"), Usage | None),
        metadata.get("served_model"),
        metadata.get("request_id"),
        provider=metadata.get("provider"),
        provider_calls=msgspec.convert(metadata.get("provider_calls", ()), tuple[ToolCall, ...]),
        masked=metadata.get("masked", False),
    )
    calls.offer(settings["model"]["name"], model_version(settings["model"]), request, reply)


class Paused(Struct):
    """A row as streamflow 0.1.0 saved it between two batches. `metadata` is there only if user code changed it."""

    loop: LoopState
    usage: Usage | None = None
    state: dict[str, Any] = {}
    metadata: dict[str, Any] | None = None


async def resume_paused(context: RunContext, saved: bytes, calls: SavedCalls, meter: Meter) -> Transcript:
    """Go on from the entry `PAUSED`, in place of the row's start."""
    paused, result = msgspec.json.decode(saved, type=tuple[Paused, BatchResult | None])
    context.take_turns()
    context.state.update(paused.state)
    if paused.metadata is not None:
        context.metadata.clear()
        context.metadata.update(paused.metadata)
    if paused.usage is not None:
        meter.record_replayed(paused.usage)
    assert isinstance(context.model, RetryingModel)
    return from_loop(await run_loop(context, state=paused.loop, model=_WithResult(context.model, calls, result)))


class _WithResult:
    """Saves `result` as the answer to the first request, whose key was not known until now."""

    def __init__(self, model: RetryingModel, calls: SavedCalls, result: BatchResult | None) -> None:
        self._model, self._calls, self._result = model, calls, result

    async def complete(self, request: Request, listen: Listener | None = None) -> Reply:
        result, self._result = self._result, None
        if result is not None:
            self._calls.offer(self._model.name, self._model.version, request, result)
        return await self._model.complete(request, listen)
