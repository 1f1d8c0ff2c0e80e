"""Where a tracer, such as `streamflow.otel`, is plugged in. With none, each call site costs one comparison."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol, TypeVar

if TYPE_CHECKING:
    from streamflow.llm.model import Reply, Request

T = TypeVar("T")


class Tracer(Protocol):
    """Each method awaits the work that it is given inside a span, and passes its result or error on."""

    elsewhere: Callable[[], AbstractContextManager[None]] | None
    """Can be pickled, and traces a block of another process in the same way. None if that cannot be done."""

    async def row(self, pipeline: str, index: int, work: Awaitable[T], error_of: Callable[[T], object]) -> T:
        """A row's failure is a value, from which `error_of` takes the error."""

    async def model_call(
        self, model: str, operation: str, url: str | None, request: "Request", work: "Awaitable[Reply]"
    ) -> "Reply":
        """One call with all its attempts. `operation` is "chat", "text_completion" or "embeddings"."""

    async def tool_call(self, name: str, call_id: str, arguments: object, work: Awaitable[T]) -> T: ...

    def headers(self) -> Mapping[str, str]:
        """The HTTP headers that carry the current span to a server."""


tracer: Tracer | None = None


def use_tracer(new: Tracer | None) -> None:
    """Trace everything in this process with `new` from now on, or nothing."""
    global tracer
    tracer = new
