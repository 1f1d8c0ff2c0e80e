"""Which of the mock's requests are throttled, meet a fault or wait, and how its prefix cache and batch set the pace."""

import asyncio
import heapq
import itertools
import math
import random
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from streamflow.llm.messages import AssistantMessage, Message, text_of
from streamflow.llm.model import Reply, Request
from streamflow.server.mock.options import Fault, MockOptions

_BLOCK_TOKENS, _BLOCK_CHARACTERS = 16, 64


class Conditions:
    """The state behind one set of options. Times are the event loop's.

    What `previous` has under way carries on, unless the options that govern it have changed.
    """

    def __init__(self, options: MockOptions, previous: "Conditions | None" = None) -> None:
        self.options = options
        self.slots = asyncio.Semaphore(options.slots) if options.slots else None
        self.cache = PrefixCache(options.prefix_cache) if options.prefix_cache else None
        self.batch = RunningBatch(options.saturation, options.slowdown) if options.saturation else None
        self._random = random.Random(options.seed)
        self._burst = options.burst or max(1, int(options.rate_limit or 0))
        self._allowance, self._counted_at = float(self._burst), 0.0
        self._until_outage, self._outage_ends = options.outage_after, math.inf
        if previous is not None:
            old = previous.options
            if old.slots == options.slots:
                self.slots = previous.slots
            if old.prefix_cache == options.prefix_cache:
                self.cache = previous.cache
            if (old.saturation, old.slowdown) == (options.saturation, options.slowdown):
                self.batch = previous.batch
            if old.seed == options.seed:
                self._random = previous._random
            if old.rate_limit is not None:
                self._allowance, self._counted_at = previous._allowance, previous._counted_at
            if (old.outage, old.outage_after) == (options.outage, options.outage_after):
                self._until_outage, self._outage_ends = previous._until_outage, previous._outage_ends

    def fault(self, now: float) -> Fault | None:
        options = self.options
        if options.outage:
            self._until_outage -= 1
            if self._until_outage == -1:
                self._outage_ends = now + options.outage
            if self._until_outage < 0 and now < self._outage_ends:
                return options.outage_fault
        if options.fault_rate and self._random.random() < options.fault_rate:
            return self._random.choice(options.faults)
        return None

    def latency(self, prompt: str) -> float:
        options = self.options
        if options.slow_prompt is not None and options.slow_prompt in prompt:
            return options.slow_latency
        if options.latency_sigma:
            return options.latency * self._random.lognormvariate(0, options.latency_sigma)
        return options.latency

    def admit(self, now: float, anthropic: bool) -> tuple[bool, bytes]:
        """Whether the rate limit, a token bucket, lets a request in; and the headers that its reply carries."""
        if (rate := self.options.rate_limit) is None:
            return True, b""
        self._allowance = min(self._burst, self._allowance + (now - self._counted_at) * rate)
        self._counted_at = now
        admitted = self._allowance >= 1
        self._allowance -= admitted
        headers = self._announce(rate, anthropic) if self.options.limit_headers else b""
        if not admitted and self.options.retry_after:
            headers += retry_headers((1 - self._allowance) / rate)
        return admitted, headers

    def _announce(self, rate: float, anthropic: bool) -> bytes:
        until_full = (self._burst - self._allowance) / rate
        if anthropic:
            name, reset = "anthropic-ratelimit-requests-{}", (datetime.now(UTC) + timedelta(0, until_full)).isoformat()
        else:
            name, reset = "x-ratelimit-{}-requests", f"{math.ceil(until_full * 1000)}ms"
        values = {"limit": round(rate * 60), "remaining": int(self._allowance), "reset": reset}
        return "".join(f"{name.format(field)}: {value}\r\n" for field, value in values.items()).encode()


def retry_headers(seconds: float) -> bytes:
    return b"retry-after: %d\r\nretry-after-ms: %d\r\n" % (math.ceil(seconds), math.ceil(seconds * 1000))


class PrefixCache:
    """Holds conversations in blocks, each known by all the text up to its end, and evicts the least recently used."""

    def __init__(self, tokens: int) -> None:
        self._most_blocks = tokens // _BLOCK_TOKENS
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def use(self, request: Request, reply: Reply) -> int:
        """How many tokens at the start of `request` were cached. From now on it and its reply are."""
        prompt = "".join([repr(request.tools), *map(_as_text, request.messages)])
        text, blocks = prompt + _as_text(reply.message), self._blocks
        pieces = (
            text[end - _BLOCK_CHARACTERS : end] for end in range(_BLOCK_CHARACTERS, len(text) + 1, _BLOCK_CHARACTERS)
        )
        keys = list(itertools.accumulate(map(hash, pieces), lambda before, piece: hash((before, piece))))
        hits = sum(1 for _ in itertools.takewhile(blocks.__contains__, keys[: len(prompt) // _BLOCK_CHARACTERS]))
        for key in reversed(keys):  # so that the end of a conversation is evicted before its start
            blocks[key] = None
            blocks.move_to_end(key)
        while len(blocks) > self._most_blocks:
            blocks.popitem(last=False)
        return hits * _BLOCK_TOKENS


def _as_text(message: Message) -> str:
    calls = message.tool_calls if isinstance(message, AssistantMessage) else ()
    return f"<{message.role}>{text_of(message.content)}{''.join(call.function.arguments for call in calls)}"


class RunningBatch:
    """Requests that share a server, so that each is slower the more there are.

    At `saturation` requests each takes `slowdown` times as long as it would alone, and throughput is at its peak.
    Beyond that, throughput stays level.
    """

    def __init__(self, saturation: int, slowdown: float) -> None:
        self._saturation, self._slowdown = saturation, slowdown
        self._size = 0
        self._work_done = 0.0  # seconds of a lone request's work that each member has had, since the server began
        self._counted_at = 0.0
        self._waiting: list[tuple[float, int, asyncio.Future[None]]] = []
        self._order = itertools.count()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def slowness(self) -> float:
        """How many times as long as alone a request takes now."""
        if self._size >= self._saturation:
            return self._slowdown * self._size / self._saturation
        return 1 + (self._slowdown - 1) * max(self._size - 1, 0) / max(self._saturation - 1, 1)

    @contextmanager
    def joined(self) -> Iterator[None]:
        self._advance(+1)
        try:
            yield
        finally:
            self._advance(-1)

    async def work(self, seconds: float) -> None:
        """Wait until a member has had as much of the server as it would in `seconds` alone."""
        done = asyncio.get_running_loop().create_future()
        self._advance(0)
        heapq.heappush(self._waiting, (self._work_done + seconds, next(self._order), done))
        self._advance(0)
        await done

    def _advance(self, joining: int) -> None:
        loop = asyncio.get_running_loop()
        now, waiting = loop.time(), self._waiting
        self._work_done += (now - self._counted_at) / self.slowness if self._size else 0.0
        self._counted_at, self._size = now, self._size + joining
        while waiting and (waiting[0][0] <= self._work_done + 1e-6 or waiting[0][2].cancelled()):
            if not (done := heapq.heappop(waiting)[2]).cancelled():
                done.set_result(None)
        if self._timer is not None:
            self._timer.cancel()
        if waiting:
            self._timer = loop.call_at(now + (waiting[0][0] - self._work_done) * self.slowness, self._advance, 0)
