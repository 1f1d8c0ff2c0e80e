"""What a dataset holds, from one pass over it in bounded memory."""

import re
from collections import Counter
from collections.abc import Iterable
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from streamflow.datasets.dataset import Dataset, DatasetError, State
from streamflow.datasets.transcript import passages
from streamflow.jobs.options import JobOptions
from streamflow.llm.messages import AssistantMessage, Message
from streamflow.llm.usage import Usage
from streamflow.reporting.histogram import Distribution, Histogram, Thinned

MEASURES = {
    "duration_ms": ("Latency", "ms"),
    "prompt_tokens": ("Prompt length", "tokens"),
    "completion_tokens": ("Completion length", "tokens"),
    "answer_chars": ("Answer length", "characters"),
    "messages": ("Conversation length", "messages"),
}
OTHER = "(other)"

_BATCH = 512
_BATCH_BYTES = 2**20
_MOST_NAMES = 200
_MOST_SAMPLES = 200
_PASSAGE_CHARS = 4000
_SAMPLE_CHARS = 16_000
_SAMPLE_PASSAGES = 40
_EXAMPLES = 5
_LARGEST_FIGURE = 10**13
# What differs among messages of one cause: counts, places and request ids.
_PARTICULARS = re.compile(r"[\w.-]*\d[\w.-]*")


class Failure(Struct):
    """Rows that failed or were rejected for one reason. `message` is the first's, and `rows` the first few indexes."""

    status: str
    code: str
    message: str
    count: int
    rows: list[int]


class Summary(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`usage` and `distributions` are of the accepted rows; `spent` also counts what bought no accepted row.

    `pending` counts the unfinished rows among those that the job is known to have read.
    """

    path: str
    state: State
    job_id: str | None = None
    accepted: int
    rejected: int
    failed: int
    pending: int
    usage: Usage
    spent: Usage
    failures: list[Failure]
    models: dict[str, int]
    stop_reasons: dict[str, int]
    tool_calls: dict[str, int]
    distributions: dict[str, Distribution]


class Sample(NamedTuple):
    """An accepted row, cut to a size that a page can hold."""

    number: int
    passages: list[tuple[str, str]]
    completion_tokens: int | None
    duration_ms: float | None


class _Facts(Struct, gc=False):
    index: int | None = None
    job_id: str | None = None
    model: str | None = None
    stop_reason: str | None = None
    duration_ms: float | None = None
    usage: Usage | None = None


class _Row(Struct, gc=False):
    messages: list[Message]
    metadata: _Facts = msgspec.field(default_factory=_Facts)


class _Error(Struct, gc=False):
    index: int
    status: str
    code: str
    message: str
    line: int | None = None
    metadata: _Facts | None = None


class Survey:
    """Reads all of a dataset. Besides the `summary` it keeps `histograms`, and evenly spread `samples`."""

    def __init__(self, dataset: Dataset) -> None:
        self.histograms = {name: Histogram() for name in MEASURES}
        self.samples = Thinned[Sample](_MOST_SAMPLES)
        self._dataset = dataset
        self._count = 0
        self._job_id = dataset.job.job_id if dataset.job else None
        self._usage = Usage()
        self._models, self._stops, self._calls = Counter[str](), Counter[str](), Counter[str]()
        batch, size = [], 0
        for row, line in dataset.rows(_Row):
            batch.append(row)
            size += len(line)
            if len(batch) == _BATCH or size > _BATCH_BYTES:
                self._add(batch)
                batch, size = [], 0
        self._add(batch)
        self.summary = self._summarise()

    def _add(self, rows: list[_Row]) -> None:
        """Count a batch column by column, which leaves most of the work to C."""
        facts = [row.metadata for row in rows]
        usages = [fact.usage for fact in facts if fact.usage is not None]
        used = {name: self._known(map(attrgetter(name), usages)) for name in Usage.__struct_fields__}
        self._usage += Usage(**{name: sum(values) for name, values in used.items() if values})
        lasts = [row.messages[-1] for row in rows if row.messages]
        measured: dict[str, list[Any]] = {
            "duration_ms": self._known(fact.duration_ms for fact in facts),
            "answer_chars": [len(last.content or "") for last in lasts if type(last) is AssistantMessage],
            "messages": [len(row.messages) for row in rows],
            **used,
        }
        for name, histogram in self.histograms.items():
            for value, times in Counter(measured[name]).items():
                histogram.add(value, times)
        answers = [m for row in rows for m in row.messages if type(m) is AssistantMessage and m.tool_calls]
        _tally(self._calls, [call.function.name for answer in answers for call in answer.tool_calls])
        _tally(self._models, [fact.model for fact in facts])
        _tally(self._stops, [fact.stop_reason for fact in facts])
        self._job_id = self._job_id or (facts[0].job_id if facts else None)
        self.samples.add_some(len(rows), lambda place: _sample(rows[place], self._count + place))
        self._count += len(rows)

    def _known(self, figures: Iterable[Any]) -> list[Any]:
        """Those that are not None. One that no job gives is refused, as it would overflow a sum or a chart."""
        known = [figure for figure in figures if figure is not None]
        if known and not -_LARGEST_FIGURE < min(known) <= max(known) < _LARGEST_FIGURE:
            raise DatasetError(
                f"{self._dataset.path} has a `usage` or `duration_ms` too large to be true; mend that row"
            )
        return known

    def _summarise(self) -> Summary:
        dataset = self._dataset
        failures, wasted = _group_failures(dataset)
        self._known(astuple(wasted))
        rejected = sum(failure.count for failure in failures if failure.status == "rejected")
        failed = sum(failure.count for failure in failures) - rejected
        pending = 0
        if dataset.journal and dataset.job and dataset.state != "finished":
            first, step = JobOptions(shard=dataset.job.settings[-1].get("shard")).stride
            read = max(len(range(first, dataset.job.rows, step)), dataset.journal.counts().total())
            pending = max(0, read - self._count - rejected - failed)
        return Summary(
            path=str(dataset.path),
            state=dataset.state,
            job_id=self._job_id,
            accepted=self._count,
            rejected=rejected,
            failed=failed,
            pending=pending,
            usage=self._usage,
            spent=dataset.journal.spend.usage if dataset.journal else self._usage + wasted,
            failures=failures,
            models=dict(self._models.most_common()),
            stop_reasons=dict(self._stops.most_common()),
            tool_calls=dict(self._calls.most_common()),
            distributions={name: Distribution.of(values) for name, values in self.histograms.items() if values.count},
        )


def _sample(row: _Row, place: int) -> Sample:
    facts, shown = row.metadata, list(passages(row.messages))
    if len(shown) > _SAMPLE_PASSAGES:
        shown[_SAMPLE_PASSAGES - 2 : -1] = [("system", "[the middle of the conversation is not shown]")]
    most = _PASSAGE_CHARS
    while sum(min(len(text), most) for _, text in shown) > _SAMPLE_CHARS:
        most //= 2
    shown = [(label, _clipped(text, most)) for label, text in shown]
    tokens = facts.usage.completion_tokens if facts.usage else None
    return Sample(place if facts.index is None else facts.index, shown, tokens, facts.duration_ms)


def _group_failures(dataset: Dataset) -> tuple[list[Failure], Usage]:
    """The reasons, commonest first, and what those rows used."""
    groups: dict[tuple[str, ...], Failure] = {}
    usage = Usage()
    for error, _ in dataset.errors(_Error):
        message = _clipped(error.message.partition(f":{error.line}: ")[2] or error.message, 300)
        key: tuple[str, ...] = (error.status, error.code, _PARTICULARS.sub("#", message))
        if key not in groups and len(groups) >= _MOST_NAMES:
            key, message = key[:2], "various other reasons"
        if (group := groups.get(key)) is None:
            group = groups[key] = Failure(error.status, error.code, message, 0, [])
        group.count += 1
        if group.count <= _EXAMPLES:
            group.rows.append(error.index)
        if error.metadata is not None:
            usage += error.metadata.usage
    return sorted(groups.values(), key=lambda group: -group.count), usage


def _tally(counts: Counter[str], names: Iterable[str | None]) -> None:
    for name, times in Counter(names).items():
        if name is not None:
            counts[name if name in counts or len(counts) < _MOST_NAMES else OTHER] += times


def _clipped(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}… [{len(text) - most:,} more characters]"
