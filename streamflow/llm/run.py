"""One run in progress: what its parts share."""

from typing import Any

from msgspec import UNSET, Struct

from streamflow.llm.config import LoopConfig
from streamflow.llm.context import RunContext
from streamflow.llm.emitter import Emitter
from streamflow.llm.errors import LoopError
from streamflow.llm.messages import Message
from streamflow.llm.model import Listener, Model, Reply
from streamflow.llm.redaction import Redactor
from streamflow.llm.state import LoopState
from streamflow.llm.usage import Usage


class Run(Struct):
    """`state` is the part that survives a pause. `events` is None when nobody listens."""

    context: RunContext
    config: LoopConfig
    state: LoopState
    listen: Listener | None
    events: Emitter | None
    redactor: Redactor | None
    model: Model | None  # if not the context's
    reply: Reply | None = None
    output: Any = UNSET

    async def append(self, message: Message) -> None:
        self.context.messages.append(message)
        if on_message := self.config.hooks.on_message:
            await on_message(self.context, message)

    def spend(self, usage: Usage | None) -> None:
        state = self.state
        state.usage = usage if state.usage is None else state.usage + usage

    def repair(self, error: LoopError, most: int | None = None) -> None:
        """Grant the model another try at what `error` describes, or raise it if the tries are used up."""
        state, allowed = self.state, self.config.options.max_repairs
        if state.strikes.count(error.code) >= (allowed if most is None else min(most, allowed)):
            raise error
        state.strikes += (error.code,)
        state.repairs += 1

    def repair_call(self, error: LoopError) -> None:
        """As `repair`, for an invalid tool call."""
        self.repair(error, most=0 if self.config.options.on_invalid_call == "raise" else None)

    def forgive(self, kind: type[LoopError]) -> None:
        """The model has got this right, so a later slip has all its tries again."""
        self.state.strikes = tuple(code for code in self.state.strikes if code != kind.code)


def feedback(error: LoopError, advice: str) -> str:
    """What the model is told, so that it can try again."""
    return "\n".join(("That is not valid:", *(f"- {problem}" for problem in error.details["problems"]), advice))
