"""What is done with a prompt: a plain conversation, or the user's pipeline."""

from contextlib import AsyncExitStack
from contextvars import ContextVar
from copy import copy

from msgspec.structs import replace

from streamflow.bench.targets import Visit
from streamflow.flow import CancelToken
from streamflow.jobs.pipelines.base import Pipeline
from streamflow.jobs.pipelines.runner import Runner
from streamflow.jobs.prompt import Prompt
from streamflow.jobs.rows import Row
from streamflow.jobs.scope import RowScope
from streamflow.llm.messages import UserMessage
from streamflow.llm.model import Listener, ManagedModel, Reply, Request
from streamflow.llm.resource import Resource
from streamflow.llm.usage import Account

_visit: ContextVar[Visit] = ContextVar("visit")


class Work(Resource):
    """Sends a prompt and its follow-ups. Any whole reply will do, even one that is cut off."""

    converses = False
    """Whether a prompt's time is worth reporting even when it makes one request."""

    def __init__(self, max_tokens: int | None) -> None:
        self.parameters = {} if max_tokens is None else {"max_tokens": max_tokens}

    async def do(self, prompt: Prompt, visit: Visit) -> None:
        messages, parameters = prompt.opening, (prompt.parameters or {}) | self.parameters
        for turn in prompt.turns[:-1]:
            messages.append(UserMessage(turn))
            request = Request(tuple(messages), prompt.tools, parameters=parameters, stream=True, will_continue=True)
            reply = await visit.complete(request)
            messages.append(reply.message)
        messages += map(UserMessage, prompt.turns[-1:])
        await visit.complete(Request(messages, prompt.tools, parameters=parameters, stream=True))


class PipelineWork(Work):
    """Runs a pipeline as a job would, with the endpoint under test in the place of its model."""

    converses = True

    def __init__(self, pipeline: Pipeline, max_tokens: int | None, account: Account, token: CancelToken) -> None:
        super().__init__(max_tokens)
        self._pipeline = copy(pipeline)
        self._pipeline.model = _Switch(pipeline.model)
        self._account, self._token = account, token

    async def open(self, stack: AsyncExitStack) -> None:
        pipeline = await stack.enter_async_context(self._pipeline)
        config = pipeline.config
        if self.parameters:
            config = config.replace(options=replace(config.options, allow_truncated=True, **self.parameters))
        self._runner = Runner(pipeline, RowScope(account=self._account, token=self._token), config=config)

    async def do(self, prompt: Prompt, visit: Visit) -> None:
        _visit.set(visit)
        outcome = await self._runner.run(Row(b"", 0, prompt))
        if outcome.error is not None:
            raise outcome.error


class _Switch(ManagedModel):
    """Passes each call to the visit that it belongs to."""

    def __init__(self, original: ManagedModel | None) -> None:
        self.name = original.name if original else "bench"
        self.context_window = original.context_window if original else None

    async def complete(self, request: Request, listen: Listener | None = None) -> Reply:
        return await _visit.get().complete(request, listen)
