"""Takes a row from one batch to the next: it reads its result, and runs until it ends or needs another reply."""

import time
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from streamflow.errors import ConfigError, Disposition
from streamflow.jobs.executors.base import ExecutorSetup
from streamflow.jobs.executors.batch_api.outstanding import at_batch_price
from streamflow.jobs.executors.batch_api.saved import Entry, Pause
from streamflow.jobs.pipelines.base import USUAL_CONCURRENCY
from streamflow.jobs.pipelines.records import from_loop
from streamflow.jobs.pipelines.runner import ROW_ERRORS, Runner, failure
from streamflow.jobs.rows import Outcome
from streamflow.jobs.scope import RowScope
from streamflow.llm.context import RunContext
from streamflow.llm.errors import ProviderError
from streamflow.llm.loop import run_loop
from streamflow.llm.model import Listener, Model, Reply, Request
from streamflow.llm.state import Deferred, LoopState
from streamflow.llm.usage import Meter, Usage
from streamflow.providers.base import Endpoint
from streamflow.providers.batches import BatchService
from streamflow.providers.prices import BATCH_SHARE, Price
from streamflow.providers.retrying_model import RetryingModel
from streamflow.providers.text_tools import TextTools
from streamflow.wire.batches import Result

_ENTRY_BYTES = 200  # more than surrounds a request in a batch


class Paused(Struct, omit_defaults=True):
    """A row between batches. `metadata` is there only if user code changed it, and `failures` are this request's."""

    loop: LoopState
    run_id: str
    started: float
    usage: Usage | None = None
    failures: int = 0
    state: dict[str, Any] = {}
    metadata: dict[str, Any] | None = None


class Stepper:
    """The pipeline must be open. If `direct`, a row that needs another reply calls its model, and so never pauses."""

    def __init__(
        self, setup: ExecutorSetup, scope: RowScope, service: BatchService, price: Price | None, *, direct: bool = False
    ) -> None:
        assert isinstance(setup.pipeline.model, RetryingModel)
        self.setup, self.scope, self.service, self.price, self.direct = setup, scope, service, price, direct
        self.model, self.runner = setup.pipeline.model, Runner(setup.pipeline, scope, setup.environment)
        self.width = setup.budget.concurrency or USUAL_CONCURRENCY
        self._text_tools = isinstance(self.model.endpoints[0], TextTools)

    async def step(self, entry: Entry) -> Outcome | Pause | None:
        """None if the job is draining, or the row meets an error that stops it: the row stays as it was saved."""
        if self.scope.draining.cancelled:
            return None
        with self.scope.row(None) as meter:
            moved = await self._step(entry, meter)
        return self.scope.finish(moved) if isinstance(moved, Outcome) else moved

    async def _step(self, entry: Entry, meter: Meter) -> Outcome | Pause:
        row, context = entry.row, self.runner.context(entry.row, self.runner.start().run_id)
        replies, started, state = _Replies(self, entry.result, context, meter), time.time(), None
        if entry.paused is not None:
            paused = _decode(entry.paused)
            context.run_id, context.state, context.turns = paused.run_id, paused.state, ()
            context.metadata = context.metadata if paused.metadata is None else paused.metadata
            started, state, meter.usage, replies.failures = paused.started, paused.loop, paused.usage, paused.failures
        try:
            model: Model = TextTools(replies) if self._text_tools else replies
            result = await run_loop(context, state=state, model=model)
            if result.state is None:
                return await self.runner.conclude(row, context, meter, started, from_loop(result))
            changed = None if context.metadata == row.prompt.metadata else context.metadata
            paused = Paused(
                result.state, context.run_id, started, meter.usage, replies.failures, context.state, changed
            )
            return Pause(entry.id, _saved(paused), replies.paid or bool(meter.usage), replies.body, replies.worst)
        except ROW_ERRORS as error:
            return failure(row, context, meter, error)


class _Replies(Endpoint):
    """The model of one row's steps. It answers the first request with the batch's result, and defers the next."""

    def __init__(self, stepper: Stepper, result: Result | None, context: RunContext, meter: Meter) -> None:
        self._stepper, self._result, self._context, self._meter = stepper, result, context, meter
        self.name = stepper.model.name
        self.failures, self.paid, self.body, self.worst = 0, False, b"", 0.0

    async def complete(self, request: Request, listen: Listener | None = None) -> Reply:
        stepper = self._stepper
        if self._context.model is not stepper.model:
            raise ConfigError("a hook replaced the row's model, but a batch has only one: drop --batch-api")
        result, self._result = self._result, None
        if result is not None and (reply := self._read(result, request, listen)) is not None:
            return reply
        if stepper.direct:
            return await stepper.model.complete(request, listen)
        self.body = stepper.service.codec.encode(replace(request, stream=False) if request.stream else request)
        if len(self.body) + _ENTRY_BYTES > stepper.service.most_bytes:
            raise ProviderError("the request is larger than a whole batch may be", code="request_too_large")
        if stepper.price is not None and stepper.setup.options.budget is not None:
            self.worst = stepper.price.worst(request) * BATCH_SHARE
        raise Deferred

    def _read(self, result: Result, request: Request, listen: Listener | None) -> Reply | None:
        """The reply, or None if the request failed and may be sent again."""
        try:
            reply = result.read(self._stepper.service.codec, request)
        except ProviderError as error:
            self._count(error.usage)
            self.failures += 1
            transient = error.disposition in (Disposition.RETRY, Disposition.THROTTLE)
            if not transient or self.failures > self._stepper.model.options.max_retries:
                self.failures = 0
                raise
            if listen is not None:
                listen.retried(error, 0.0)
            return None
        self.failures, self.paid = 0, True
        if listen is not None and request.stream:
            listen.chunk(time.perf_counter(), reply.text, reply.message.thinking or "")
        return replace(reply, usage=self._count(reply.usage))

    def _count(self, usage: Usage | None) -> Usage | None:
        # Only the row hears of it: the job counted it when the batch was collected.
        if (usage := at_batch_price(usage, self._stepper.price)) is not None:
            self._meter.usage = usage + self._meter.usage
        return usage


def _saved(paused: Paused) -> bytes:
    own = [paused.state, paused.metadata]
    try:
        intact = not any(own) or msgspec.json.decode(_encode(own)) == own
    except (TypeError, msgspec.EncodeError):
        intact = False
    if not intact:
        raise ConfigError(
            "with --batch-api, context.state and context.metadata are saved between batches, so keep only JSON values "
            "in them: dicts with text keys, lists, text, numbers, booleans and None"
        )
    return _encode(paused)


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Paused).decode
