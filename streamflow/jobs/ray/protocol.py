"""What the driver and a worker say to each other. Each message is one JSON text, however many rows it holds."""

# mypy: allow-untyped-calls

from contextlib import suppress

import msgspec
from msgspec import Raw, Struct
from ray import cloudpickle

from streamflow.errors import StreamflowError
from streamflow.jobs.prompt import Prompt
from streamflow.jobs.rows import Reason, Row
from streamflow.llm.messages import Content, Message
from streamflow.llm.model import Load
from streamflow.llm.usage import Usage

BUDGET = -1
"""What a request draws on: the budget, or else a rate limiter, by its place in `sharing.limiters`."""

encode = msgspec.json.Encoder().encode


class Terms(Struct, frozen=True):
    """A worker's part in a job. `concurrency` is its share of a fixed one; `gather` is the seconds between reports."""

    job_id: str
    workers: int
    concurrency: int | None
    stall_timeout: float
    remaining: float | None
    events: bool
    log_level: int
    gather: float


class Task(Struct, array_like=True, gc=False):
    """As much of a row as a pipeline needs."""

    index: int
    sample: int | None
    turns: tuple[Content, ...]
    metadata: dict[str, object]
    messages: tuple[Message, ...]
    system: str | None

    @classmethod
    def of(cls, row: Row) -> "Task":
        prompt = row.prompt
        return cls(row.index, row.sample, prompt.turns, prompt.metadata, prompt.messages, prompt.system)

    def row(self) -> Row:
        return Row(b"", self.index, Prompt(self.turns, self.metadata, self.messages, self.system), self.sample)


class WorkerError(Exception):
    """The cause of an exception that was raised on a worker. It holds the traceback from there."""


class Thrown(Struct, frozen=True):
    """An exception on its way. One that does not survive pickling arrives as a stand-in with its name and message."""

    pickled: bytes
    kind: str
    reason: Reason

    @classmethod
    def of(cls, error: BaseException) -> "Thrown":
        try:
            pickled = cloudpickle.dumps(error)
        except Exception:
            pickled = b""
            if isinstance(error, StreamflowError):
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
    thrown: Thrown
    usage: Usage | None
    transcript: Raw


class Orders(Struct, omit_defaults=True):
    """From the driver. `grants` answer a worker's asks by their numbers, each with None or with why not."""

    tasks: list[Task] = []
    grants: dict[int, Thrown | None] = {}
    draining: bool = False


class Report(Struct):
    """From a worker: what has happened since its last report, and how it stands now.

    `answers` are (index, the record as the journal stores it, served model, usage). Rows that are `returned` were never
    started. `asks` are (number, what, amount), `refunds` (limiter, amount) and `settled` (reserved, spent). `wanted` is
    how many rows the worker would have in hand.
    """

    answers: list[tuple[int, Raw, str, Usage | None]] = []
    failures: list[Failure] = []
    returned: list[int] = []
    asks: list[tuple[int, int, float]] = []
    withdrawn: list[int] = []
    refunds: list[tuple[int, float]] = []
    settled: list[tuple[float, float]] = []
    usage: Usage | None = None
    events: list[Raw] = []
    logs: list[tuple[int, str]] = []
    crash: Thrown | None = None
    wanted: int = 0
    in_tools: int = 0
    load: Load = Load()


decode_orders = msgspec.json.Decoder(Orders).decode
decode_report = msgspec.json.Decoder(Report).decode
decode_transcript = msgspec.json.Decoder(tuple[Message, ...]).decode
