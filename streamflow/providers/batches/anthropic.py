"""Anthropic's batch service: one request holds the whole batch."""

from contextlib import aclosing

from streamflow.providers.batches.service import CLOCK_SKEW, BatchService, Upload
from streamflow.wire.batches import AnthropicBatch, AnthropicLine, Status


class AnthropicBatches(BatchService):
    most_requests, most_bytes = 100_000, 255_000_000
    _path, _cursor, _batch, _line = "messages/batches", "after_id", AnthropicBatch, AnthropicLine

    def entry(self, custom_id: str, body: bytes, first: bool) -> bytes:
        return b'%b{"custom_id":"%b","params":%b}' % (b"" if first else b",", custom_id.encode(), body)

    async def submit(self, upload: Upload) -> Status:
        around = b'{"requests":[', b"]}"
        made = await self._send_file(self._path, AnthropicBatch, upload, around, "application/json", commits=True)
        return made.summary()

    async def find(self, tag: str, rows: int, sent_at: float, file: str | None) -> tuple[str | None, list[str]]:
        # A batch carries no label, and another job's may be as large and as old. Only its results can tell.
        latest = sent_at + self._timeout + CLOCK_SKEW
        alike = [status for status in await self._since(sent_at) if status.total == rows and status.created <= latest]
        for status in alike:
            if status.ended and (await self._any_custom_id(status)).startswith(tag):
                return status.id, []
        return None, [status.id for status in alike if not status.ended]

    async def _any_custom_id(self, status: Status) -> str:
        async with aclosing(self.results(status)) as blocks:
            async for lines in blocks:
                if lines:
                    return lines[0][0]
        return ""

    def _output_path(self, output: str) -> tuple[str, ...]:
        # Not the batch's `results_url`, which could name another origin.
        return self._path, output, "results"
