"""What the driver and a worker say to each other. One message holds all the rows that are ready.

Orders are JSON, as prompts' metadata is. Reports are MessagePack, which carries records without reading through them.
"""

# mypy: allow-untyped-calls

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

import msgspec
from msgspec import Raw, Struct, field
from msgspec.structs import replace
from ray import cloudpickle

from streamflow.errors import StreamflowError
from streamflow.jobs.rows import Reason, Row
from streamflow.llm.messages import Message
from streamflow.llm.model import Load
from streamflow.llm.replay import CallCounts
from streamflow.llm.usage import Usage
from streamflow.masking import mask_secrets

BUDGET = -1
"""What a request draws on: the budget, or else a rate limiter, by its place in `SharedModels.limiters`."""

_GATHER_SECONDS, _URGENT_SECONDS_EACH = 0.04, 0.004


class WorkerConfig(Struct, frozen=True):
    """A worker's part in a job. `concurrency` is its share of a fixed one.

    `remaining` is its share of the budget, which says how many rows it starts: the driver decides on each request.
    `secret_variables` hold secrets on the driver, such as a validator's key, which a tool here might give away.
    `traced` traces the worker as the driver is.
    """

    job_id: str
    workers: int
    concurrency: int | None
    stall_timeout: float
    remaining: float | None
    events: bool
    log_level: int
    secret_variables: tuple[str, ...] = ()
    traced: Callable[[], AbstractContextManager[None]] | None = None

    def pause(self, *, urgent: bool) -> float:
        """The least time until the next order or report, since a call through Ray costs as much as dozens of rows.

        It is shorter after an `urgent` one, about requests that wait for the driver, unless workers are many.
        """
        return min(_URGENT_SECONDS_EACH * self.workers, _GATHER_SECONDS) if urgent else _GATHER_SECONDS


def encode_row(row: Row) -> Raw:
    """As much of a row as a pipeline needs."""
    prompt = row.prompt if row.prompt.cells is None else replace(row.prompt, cells=None)
    return Raw(encode(replace(row, key=b"", prompt=prompt, metadata_json=b"")))


class Answer(Struct, array_like=True, gc=False):
    """A row's records as the journal stores them. `usage` is JSON, and `has_parts` says that its pipeline yields."""

    index: int
    body: bytes
    served_model: str
    usage: bytes
    has_parts: bool = False


class WorkerError(Exception):
    """The cause of an exception that was raised on a worker. It holds the traceback from there."""


class RemoteError(Struct, frozen=True):
    """An exception on its way. One that cannot be pickled, or holds a secret, arrives as a stand-in.

    That has its name and its masked message.
    """

    pickled: bytes
    kind: str
    reason: Reason

    @classmethod
    def of(cls, error: BaseException) -> "RemoteError":
        pickled = b""
        with suppress(Exception):
            whole = cloudpickle.dumps(error)
            if mask_secrets(text := whole.decode("latin-1")) == text:
                pickled = whole
        if not pickled and isinstance(error, StreamflowError):
            plain = StreamflowError(str(error), code=error.code)
            plain.disposition = error.disposition
            pickled = cloudpickle.dumps(plain)
        return cls(pickled, type(error).__name__, Reason.of(error))

    def error(self) -> BaseException:
        reason, error = self.reason, None
        with suppress(Exception):
            error = cloudpickle.loads(self.pickled)
        if isinstance(error, StreamflowError):
            return error
        # Pickle calls the class with the message, which a constructor of the user's may take for something else.
        if not isinstance(error, BaseException) or Reason.of(error).message != reason.message:
            error = type(self.kind, (Exception,), {})(reason.message.removeprefix(f"{self.kind}: "))
        error.__cause__ = WorkerError(f"\n{reason.traceback}")
        return error


class Failure(Struct, frozen=True):
    index: int
    raised: RemoteError
    usage: Usage | None
    transcript: bytes


class RequestStats(Struct, omit_defaults=True):
    """What became of a worker's requests to one endpoint. Times are by its own clock, which now shows `clock`.

    `replies` are (sent at, replied at, the job's requests in flight), `timeouts` are when each was sent, and
    `refusals` are (requests that the job has sent since, Retry-After). It is `paced` if it knows of a rate limit,
    and `unanswered` if a hosted API has neither answered nor refused its full window.
    """

    clock: float = 0.0
    sent: int = 0
    paced: bool = False
    unanswered: bool = False
    replies: list[tuple[float, float, int]] = []
    timeouts: list[float] = []
    refusals: list[tuple[int, float | None]] = []


class EndpointLimits(Struct, frozen=True):
    """How many requests the whole job should have in flight at an endpoint, and the rate that it is held to, if any."""

    window: int
    rate: float | None


class Division(Struct, frozen=True):
    """The `advice` for each shared endpoint, to be divided among the running `workers`, of which this is at `place`."""

    advice: list[EndpointLimits]
    place: int
    workers: int


Grant = RemoteError | str | None
"""The driver's answer to an ask: why not, the key that was asked for, or a plain yes."""


class Orders(Struct, omit_defaults=True):
    """From the driver. `grants` answer a worker's asks by their numbers.

    `rows` are encoded one by one, which tells the driver their size. `remaining` is the worker's share of the budget.
    """

    rows: list[Raw] = []
    remaining: float | None = None
    grants: dict[int, Grant] = {}
    division: Division | None = None
    draining: bool = False


class Report(Struct):
    """From a worker: what has happened since its last report, and how it stands now.

    `calls` are (index, key, value), to be saved. Rows that are `returned` were never started. `asks` are (number, what,
    amount), `refunds` (limiter, amount) and `settled` (reserved, spent). `wanted` is how many rows the worker would
    have in hand.
    """

    calls: list[tuple[int, bytes, bytes | None]] = []
    counts: CallCounts = field(default_factory=CallCounts)
    answers: list[Answer] = []
    failures: list[Failure] = []
    returned: list[int] = []
    asks: list[tuple[int, int, float]] = []
    withdrawn: list[int] = []
    refunds: list[tuple[int, float]] = []
    settled: list[tuple[float, float]] = []
    usage: Usage | None = None
    traffic: list[RequestStats] = []
    events: list[bytes] = []
    logs: list[tuple[int, str]] = []
    crash: RemoteError | None = None
    wanted: int = 0
    in_tools: int = 0
    load: Load = Load()


encode = msgspec.json.Encoder().encode
encode_report = msgspec.msgpack.Encoder().encode
decode_orders = msgspec.json.Decoder(Orders).decode
decode_row = msgspec.json.Decoder(Row).decode
decode_report = msgspec.msgpack.Decoder(Report).decode
decode_usage = msgspec.json.Decoder(Usage | None).decode
decode_transcript = msgspec.json.Decoder(tuple[Message, ...]).decode
