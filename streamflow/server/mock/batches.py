"""The mock's two batch services, OpenAI's and Anthropic's. A batch is worked on when it is asked about."""

import asyncio
import random
import re
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from itertools import count
from typing import Any

import msgspec
from aiohttp import BodyPartReader, web
from msgspec import Raw, Struct
from msgspec.json import decode, encode

from streamflow.llm.errors import ProviderError
from streamflow.server.completions import Json
from streamflow.server.mock.options import MockOptions

Answer = Callable[[str, Raw], Awaitable[tuple[int, Json]]]
"""Gives the status and the body that a request to that path would get."""

_MESSAGES = "/v1/messages"
_DAY = 86_400
_ROUTE = re.compile(r"/v1/(files|batches|messages/batches)(?:/([\w-]+)(?:/(\w+))?)?")


class _Item(Struct, gc=False):
    custom_id: str
    body: Raw = Raw(b"")
    params: Raw = Raw(b"")


class _Order(Struct):
    input_file_id: str = ""
    endpoint: str = _MESSAGES
    metadata: dict[str, str] | None = None
    requests: list[_Item] = []


class MockBatch(Struct):
    """A batch of `size` requests. `ending` is None while it runs, then completed, expired, cancelled or failed."""

    id: str
    path: str
    size: int
    created: float
    file: str
    metadata: dict[str, str] | None
    items: list[_Item]
    ending: str | None = None
    cancelled_at: float | None = None
    fault: Json | None = None
    results: list[tuple[str, int, bytes]] = []
    succeeded: int = 0
    failed: int = 0


class BatchServices:
    """`batches` are all that were made, oldest first."""

    def __init__(self, options: Callable[[], MockOptions], answer: Answer) -> None:
        self.batches: dict[str, MockBatch] = {}
        self.files: dict[str, bytes] = {}
        self._options, self._answer = options, answer
        self._serials, self._turn = count(1), asyncio.Lock()

    @staticmethod
    def serves(path: str) -> bool:
        return _ROUTE.fullmatch(path) is not None

    async def handle(self, http: web.BaseRequest) -> bytes | None:
        """The body of the reply, or None to reset the connection."""
        route = _ROUTE.fullmatch(http.path)
        assert route is not None
        anthropic = route[1] == "messages/batches"
        try:
            match http.method, route[1].removeprefix("messages/"), route[2], route[3]:
                case "POST", "files", None, None:
                    return encode(await self._upload(http))
                case "GET", "files", str(name), "content" if name in self.files:
                    return self.files[name]
                case "DELETE", "files", str(name), None if name in self.files:
                    del self.files[name]
                    return encode({"id": name, "object": "file", "deleted": True})
                case "POST", "batches", None, None:
                    batch = await self._create(await http.content.read(), anthropic)
                    return None if batch is None else encode(_shown(batch, http))
                case "GET", "batches", None, None:
                    return encode(await self._page(http, anthropic))
                case method, "batches", str(name), action if name in self.batches:
                    return await self._about(self.batches[name], method, action, http)
        except ValueError as error:
            raise ProviderError(f"the request is malformed: {error!r}", status=400) from None
        raise ProviderError(f"nothing is at {http.path}", status=404)

    async def _upload(self, http: web.BaseRequest) -> Json:
        fields: dict[str | None, bytearray] = {}
        if http.content_type == "multipart/form-data":
            async for part in await http.multipart():
                assert isinstance(part, BodyPartReader)
                content = fields[part.name] = bytearray()
                while block := await part.read_chunk(2**20):
                    content += block
        if bytes(fields.get("purpose", b"")) != b"batch" or not 0 < len(fields.get("file", b"")) <= 200_000_000:
            raise ProviderError("send a form with purpose=batch and a file of up to 200 MB", status=400)
        name = f"file-{next(self._serials)}"
        self.files[name] = bytes(fields["file"])
        known = {"id": name, "object": "file", "bytes": len(self.files[name]), "created_at": int(time.time())}
        return known | {"filename": "batch.jsonl", "purpose": "batch", "status": "processed"}

    async def _create(self, body: bytes, anthropic: bool) -> MockBatch | None:
        options, order = self._options(), decode(body, type=_Order)
        items = order.requests
        if not anthropic:
            items = msgspec.json.Decoder(_Item).decode_lines(self.files.get(order.input_file_id, b""))
        most = 100_000 if anthropic else 50_000
        if not 0 < len(items) <= most or len(body) > 256_000_000 or len({i.custom_id for i in items}) < len(items):
            raise ProviderError(f"a batch takes 1 to {most:,} requests, each with its own custom_id", status=400)
        if options.batch_submit_fault == "dropped":
            return None
        for other in self.batches.copy().values():
            await self._advance(other)
        queued = sum(other.size for other in self.batches.values() if other.ending is None)
        full = options.batch_queue is not None and queued + len(items) > options.batch_queue
        if anthropic and full:
            raise ProviderError("the batch queue is full", status=429)
        name = f"{'msgbatch' if anthropic else 'batch'}_{next(self._serials)}"
        batch = MockBatch(name, order.endpoint, len(items), time.time(), order.input_file_id, order.metadata, items)
        if not anthropic and (code := "token_limit_exceeded" if full else options.batch_failure):
            line = None if full else options.batch_failure_line
            batch.fault = {"code": code, "message": "the mock was set to refuse this file", "line": line}
            batch.ending, batch.items = "failed", []
        self.batches[name] = batch
        return None if options.batch_submit_fault == "unconfirmed" else batch

    async def _page(self, http: web.BaseRequest, anthropic: bool) -> Json:
        names = [name for name, batch in reversed(self.batches.items()) if (batch.path == _MESSAGES) == anthropic]
        after, limit = http.query.get("after_id" if anthropic else "after"), int(http.query.get("limit", 20))
        names = names[names.index(after) + 1 :] if after else names
        page = [_shown(await self._advance(self.batches[name]), http) for name in names[:limit]]
        ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {}
        return {"object": "list", "data": page, "has_more": len(names) > limit, **ends}

    async def _about(self, batch: MockBatch, method: str, action: str | None, http: web.BaseRequest) -> bytes:
        await self._advance(batch)
        match method, action:
            case "GET", None:
                return encode(_shown(batch, http))
            case "POST", "cancel" if batch.ending is None:
                batch.cancelled_at = time.time()
                return encode(_shown(batch, http))
            case "GET", "results" if batch.id in self.files:
                return self.files[batch.id]
        raise ProviderError(f"that cannot be done with a batch that is {batch.ending or 'running'}", status=400)

    async def _advance(self, batch: MockBatch) -> MockBatch:
        """End `batch` if its time has come. If this is cancelled, the next call goes on from there."""
        async with self._turn:
            options = self._options()
            if batch.ending or not (batch.cancelled_at or time.time() >= batch.created + options.batch_delay):
                return batch
            most = batch.size // 2 if batch.cancelled_at else options.batch_expire_after
            for item in batch.items[len(batch.results) : most]:
                status, body = await self._answer(batch.path, item.body or item.params)
                batch.results.append((item.custom_id, status, encode(body)))
                batch.succeeded += status == 200
                batch.failed += status != 200
            unrun = [(item.custom_id, 0, b"") for item in batch.items[len(batch.results) :]]
            batch.ending = "cancelled" if batch.cancelled_at else "expired" if unrun else "completed"
            results, batch.results, batch.items = batch.results + unrun, [], []
            if options.batch_order == "shuffled":
                random.Random(options.seed).shuffle(results)
            self._publish(batch, results[::-1] if options.batch_order == "reversed" else results)
            return batch

    def _publish(self, batch: MockBatch, results: list[tuple[str, int, bytes]]) -> None:
        if batch.path == _MESSAGES:
            self.files[batch.id] = b"".join(_anthropic_line(batch, *result) for result in results)
            return
        for name, good in (("output", True), ("error", False)):
            lines = (_openai_line(batch, *result) for result in results if (result[1] == 200) == good)
            self.files[f"file-{batch.id}-{name}"] = b"".join(lines)


def _openai_line(batch: MockBatch, custom_id: str, status: int, body: bytes) -> bytes:
    response = {"status_code": status, "request_id": f"req_{custom_id}", "body": Raw(body)} if status else None
    error = None if status else {"code": f"batch_{batch.ending}", "message": "the request did not run"}
    return (
        encode({"id": f"batch_req_{custom_id}", "custom_id": custom_id, "response": response, "error": error}) + b"\n"
    )


def _anthropic_line(batch: MockBatch, custom_id: str, status: int, body: bytes) -> bytes:
    result: dict[str, Any] = {"type": "canceled" if batch.cancelled_at else "expired"}
    if status:
        result = (
            {"type": "succeeded", "message": Raw(body)} if status == 200 else {"type": "errored", "error": Raw(body)}
        )
    return encode({"custom_id": custom_id, "result": result}) + b"\n"


def _shown(batch: MockBatch, http: web.BaseRequest) -> Json:
    unrun = batch.size - batch.succeeded - batch.failed
    if batch.path != _MESSAGES:
        ran = batch.ending not in (None, "failed")
        return {
            "id": batch.id,
            "object": "batch",
            "endpoint": batch.path,
            "completion_window": "24h",
            "created_at": int(batch.created),
            "input_file_id": batch.file,
            "metadata": batch.metadata,
            "status": batch.ending or ("cancelling" if batch.cancelled_at else "in_progress"),
            "request_counts": {"total": batch.size, "completed": batch.succeeded, "failed": batch.failed},
            "output_file_id": f"file-{batch.id}-output" if ran and batch.succeeded else None,
            "error_file_id": f"file-{batch.id}-error" if ran and batch.succeeded < batch.size else None,
            "errors": batch.fault and {"object": "list", "data": [batch.fault]},
        }
    counts = dict.fromkeys(("processing", "succeeded", "errored", "canceled", "expired"), 0)
    ended = {
        "succeeded": batch.succeeded,
        "errored": batch.failed,
        "canceled" if batch.cancelled_at else "expired": unrun,
    }
    return {
        "id": batch.id,
        "type": "message_batch",
        "processing_status": "ended" if batch.ending else "canceling" if batch.cancelled_at else "in_progress",
        "request_counts": counts | (ended if batch.ending else {"processing": batch.size}),
        "created_at": datetime.fromtimestamp(batch.created, UTC),
        "expires_at": datetime.fromtimestamp(batch.created + _DAY, UTC),
        "cancel_initiated_at": batch.cancelled_at and datetime.fromtimestamp(batch.cancelled_at, UTC),
        "results_url": f"{http.url.origin()}{_MESSAGES}/batches/{batch.id}/results" if batch.ending else None,
    }
