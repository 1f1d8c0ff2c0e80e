"""What user code knows about the run that it is part of."""

import logging
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from random import Random
from typing import TYPE_CHECKING, Any, TypeVar, overload

from msgspec import Struct

from streamflow.flow import CancelToken
from streamflow.llm.messages import Content, Message
from streamflow.llm.model import ManagedModel
from streamflow.llm.replay import current_calls, json_result

if TYPE_CHECKING:
    from streamflow.jobs.environments import Lease
    from streamflow.llm.config import LoopConfig
else:  # both import this module, and `help(RunContext)` evaluates the annotations
    Lease = LoopConfig = Any

T = TypeVar("T")

_UNSEEDED = Random()


class RunContext(Struct):
    """Handed to pipelines, hooks and tools. `messages` is the live transcript, and `state` is fresh for each run.

    `prompt` is the text of the run's first new user message. `environment` is the run's workspace lease, if it has one.
    `turns` are the user messages not yet sent, and `config` is the pipeline's `LoopConfig`: `run_loop(context)` takes
    both from here. `sample` counts the runs of one prompt from 0, and is added to any `seed` parameter.
    `tool_seconds` is how long the run has waited for tools and approvals.

    `watched` is for whoever runs many rows under one token, and cancels their tasks with it: while it is also `token`,
    the loop saves itself the cost of watching that.
    """

    job_id: str | None
    run_id: str
    prompt: str
    metadata: dict[str, Any]
    messages: list[Message]
    model: ManagedModel
    token: CancelToken
    logger: logging.Logger
    environment: "Lease | None" = None
    state: dict[str, Any] = {}
    turns: tuple[Content, ...] = ()
    config: "LoopConfig | None" = None
    sample: int = 0
    watched: CancelToken | None = None
    tool_seconds: float = 0.0

    @property
    def random(self) -> Random:
        """Random numbers that are the same whenever this row runs, so that its saved calls still match."""
        calls = current_calls.get()
        return _UNSEEDED if calls is None else calls.random

    @overload
    async def once(self, name: str, function: Callable[[], Awaitable[T]]) -> T: ...
    @overload
    async def once(self, name: str, function: Callable[[], T]) -> T: ...
    async def once(self, name: str, function: Callable[[], Any]) -> Any:
        """Call `function`, sync or async, unless an earlier run of this row has saved its result, which must be JSON.

        A result is found by `name`, the function's code and the text that it closes over. Outside a job none is saved.
        """
        calls = current_calls.get()
        return await (json_result(name, function) if calls is None else calls.once(name, function))

    def count_tool_time(self, seconds: float, before: float) -> None:
        """Count a call that began when `tool_seconds` was `before`, so that calls which overlap count once."""
        self.tool_seconds = max(self.tool_seconds, before + seconds)

    def take_turns(self) -> tuple[Content, ...]:
        """Remove the user messages not yet sent, and return them."""
        turns, self.turns = self.turns, ()
        return turns


current_row: ContextVar[RunContext | None] = ContextVar("current_row", default=None)
"""The context of the custom pipeline's row that is running, which a side call or a chat inside it belongs to."""
