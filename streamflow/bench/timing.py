"""The times of one request, and the figures that follow from them."""

from time import perf_counter
from typing import Self

from msgspec import Struct

from streamflow.jobs.rows import Reason
from streamflow.llm.errors import EmptyAnswerError
from streamflow.llm.model import Listener, Reply, Request
from streamflow.llm.tokens import estimate_request, estimate_tokens
from streamflow.llm.usage import Usage
from streamflow.masking import mask_secrets


class Stopwatch(Listener):
    """Notes when each chunk came and nothing more, since it runs for every token. `also` hears the same."""

    def __init__(self, also: Listener | None) -> None:
        self.sent_at = perf_counter()  # a user's own model may never say
        self.chunks: list[float] = []
        self.answered_at: float | None = None
        self.thought = False
        self._also = also

    def sent(self, at: float) -> None:
        self.sent_at = at
        if self._also is not None:
            self._also.sent(at)

    def chunk(self, at: float, text: str, thinking: str) -> None:
        self.chunks.append(at)
        if self.answered_at is None:
            self.thought = self.thought or bool(thinking)
            if text or not thinking:
                self.answered_at = at
        if self._also is not None:
            self._also.chunk(at, text, thinking)


class Sample(Struct, gc=False):
    """One request, as a line of the JSON Lines file. `sent_s` counts from the start of the benchmark.

    `index` numbers the prompts of a run, and `call` the requests of a prompt.
    """

    name: str = ""
    concurrency: int | None = None
    rate: float | None = None
    index: int = 0
    call: int = 0
    sent_s: float = 0.0
    send_delay_ms: float | None = None
    ttft_ms: float | None = None
    first_answer_ms: float | None = None
    tpot_ms: float | None = None
    latency_ms: float = 0.0
    chunks: int = 0
    input_tokens: int | None = None
    output_tokens: int | None = None
    tokens_estimated: bool = False
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    cost_usd: float | None = None
    stop_reason: str | None = None
    request_id: str | None = None
    error: str | None = None
    message: str | None = None

    @classmethod
    def timed(cls, watch: Stopwatch, origin: float) -> Self:
        """A request that has just ended. `succeed` or `fail` completes it."""
        sent, chunks = watch.sent_at, watch.chunks
        return cls(
            sent_s=sent - origin,
            latency_ms=(perf_counter() - sent) * 1000,
            ttft_ms=(chunks[0] - sent) * 1000 if chunks else None,
            first_answer_ms=None if watch.answered_at is None else (watch.answered_at - sent) * 1000,
            chunks=len(chunks),
        )

    def succeed(self, watch: Stopwatch, request: Request, reply: Reply) -> None:
        usage, chunks = reply.usage or Usage(), watch.chunks
        # Some servers fill in zeros where they did not count.
        self.input_tokens = usage.prompt_tokens or estimate_request(request)
        self.output_tokens = usage.completion_tokens or estimate_tokens(_output(reply))
        self.tokens_estimated = not (usage.prompt_tokens and (usage.completion_tokens or not self.output_tokens))
        if chunks:
            # What follows is no output: the server's closing events, a wait for our loop, and building the reply.
            self.latency_ms = (chunks[-1] - watch.sent_at) * 1000
        self.cached_tokens, self.reasoning_tokens = usage.cached_tokens, usage.reasoning_tokens
        self.cost_usd, self.stop_reason = usage.cost_usd, reply.stop_reason
        self.request_id = reply.request_id and mask_secrets(reply.request_id)
        # Reasoning that was not streamed took place before the first chunk.
        streamed = self.output_tokens - (0 if watch.thought else usage.reasoning_tokens or 0)
        if streamed > 1 and chunks and chunks[-1] > chunks[0]:
            self.tpot_ms = (chunks[-1] - chunks[0]) * 1000 / (streamed - 1)
        if not self.output_tokens:
            self.error, self.message = EmptyAnswerError.code, "the reply held no output, and counted no token"

    def fail(self, error: BaseException) -> None:
        reason, status = Reason.of(error), getattr(error, "status", None)
        self.error = f"{reason.code} ({status})" if isinstance(status, int) and status >= 300 else reason.code
        self.message = reason.message
        if isinstance(usage := getattr(error, "usage", None), Usage):
            self.cost_usd = usage.cost_usd


def _output(reply: Reply) -> str:
    calls = (call.function.name + call.function.arguments for call in reply.message.tool_calls)
    return "".join((reply.message.thinking or "", reply.text, *calls))
