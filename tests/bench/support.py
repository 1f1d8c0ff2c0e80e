import asyncio
import json

from streamflow.llm.messages import AssistantMessage
from streamflow.llm.model import Reply
from streamflow.llm.usage import Usage
from tests.flow.clock import now


class Slotted:
    """For the virtual clock: it answers `slots` requests at once, in `seconds` each, and queues the rest."""

    def __init__(self, slots, seconds):
        self.requests, self.times = [], []
        self._slots, self._seconds = asyncio.Semaphore(slots), seconds

    async def complete(self, request, listen=None):
        self.requests.append(request)
        self.times.append(now())
        async with self._slots:
            for _ in range(2):
                await asyncio.sleep(self._seconds / 2)
                listen.chunk(now(), "word", "")
        return Reply(AssistantMessage("live"), usage=Usage(5, 10))


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
