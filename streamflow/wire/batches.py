"""The bodies of OpenAI's and Anthropic's batch services: a batch's status, and the lines of its results."""

from datetime import datetime
from typing import Any

import msgspec
from msgspec import Raw, Struct

from streamflow.llm.model import Reply, Request
from streamflow.wire.codec import Codec
from streamflow.wire.errors import refused, reported, too_large

_NEVER_RAN = ("batch_expired", "batch_cancelled")


class Result(Struct, frozen=True, gc=False):
    """What one request came to. `status` is its HTTP status, or 0 for an error that came without one."""

    status: int
    body: bytes
    request_id: str | None = None

    def read(self, codec: Codec, request: Request) -> Reply:
        """The reply, or else the `ProviderError` that a direct call would have raised."""
        if self == TOO_LARGE:
            raise too_large()
        if self.status == 0:
            raise reported(msgspec.json.decode(self.body), request, None)
        if self.status >= 300:
            raise refused(self.status, self.body, request, {})
        return codec.decode(self.body, request, {"x-request-id": self.request_id} if self.request_id else None)


TOO_LARGE = Result(-1, b"")
"""Stands for a reply that was too large to read."""

Line = tuple[str, Result | None]
"""A request's custom id and its result, which is None if the batch expired or was cancelled before it ran."""


class Fault(Struct, frozen=True):
    """Why a whole file was refused. `line` counts from 1."""

    code: str | None = None
    message: str | None = None
    line: int | None = None

    @property
    def result(self) -> Result:
        return Result(400, msgspec.json.encode({"code": self.code, "message": self.message}))


class Status(Struct, frozen=True):
    """A batch as its service sees it. `state` is the service's own word.

    Once it has ended, its `outputs` hold a line for at least `promised` requests.
    """

    id: str
    state: str
    created: float
    total: int
    done: int
    ended: bool
    cancelled: bool
    promised: int
    outputs: tuple[str, ...]
    input_file: str | None = None
    faults: tuple[Fault, ...] = ()


class _Counts(Struct):
    total: int = 0
    completed: int = 0
    failed: int = 0


class _Faults(Struct):
    data: tuple[Fault, ...] | None = None


class OpenAIBatch(Struct):
    id: str
    status: str
    created_at: float
    input_file_id: str
    output_file_id: str | None = None
    error_file_id: str | None = None
    request_counts: _Counts | None = None
    errors: _Faults | None = None

    def summary(self) -> Status:
        counts, faults = self.request_counts or _Counts(), (self.errors and self.errors.data) or (Fault(),)
        return Status(
            self.id,
            self.status,
            self.created_at,
            counts.total,
            counts.completed + counts.failed,
            ended=self.status in ("completed", "failed", "expired", "cancelled"),
            cancelled=self.status in ("cancelling", "cancelled"),
            promised=counts.total if self.status == "completed" else counts.completed,
            outputs=tuple(filter(None, (self.output_file_id, self.error_file_id))),
            input_file=self.input_file_id,
            faults=faults if self.status == "failed" else (),
        )


class _Response(Struct, gc=False):
    status_code: int
    request_id: str | None = None
    body: Raw = Raw(b"null")


class OpenAILine(Struct, gc=False):
    custom_id: str
    response: _Response | None = None
    error: dict[str, Any] | None = None

    def summary(self) -> Line:
        if self.error and self.error.get("code") in _NEVER_RAN:
            return self.custom_id, None
        if (response := self.response) is None:
            return self.custom_id, Result(0, msgspec.json.encode(self.error))
        return self.custom_id, Result(response.status_code, bytes(response.body), response.request_id)


class AnthropicBatch(Struct):
    id: str
    processing_status: str
    created_at: datetime
    request_counts: dict[str, int]
    cancel_initiated_at: str | None = None

    def summary(self) -> Status:
        total = sum(self.request_counts.values())
        return Status(
            self.id,
            self.processing_status,
            self.created_at.timestamp(),
            total,
            total - self.request_counts.get("processing", 0),
            ended=self.processing_status == "ended",
            cancelled=self.cancel_initiated_at is not None,
            promised=total,
            outputs=(self.id,),
        )


class _Outcome(Struct, gc=False):
    type: str
    message: Raw = Raw(b"null")
    error: Raw = Raw(b"null")


class AnthropicLine(Struct, gc=False):
    custom_id: str
    result: _Outcome

    def summary(self) -> Line:
        if self.result.type in ("expired", "canceled"):
            return self.custom_id, None
        if self.result.type == "succeeded":
            return self.custom_id, Result(200, bytes(self.result.message))
        return self.custom_id, Result(0, bytes(self.result.error))
