"""The two things that set an inference server's pace: its prefix cache, and its batch of running requests."""

import asyncio
import heapq
import itertools
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

from streamflow.llm.messages import AssistantMessage, Message, text_of
from streamflow.llm.model import Reply, Request

_BLOCK_TOKENS, _BLOCK_CHARACTERS = 16, 64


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
