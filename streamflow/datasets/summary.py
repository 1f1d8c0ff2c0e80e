"""What a dataset holds, from one pass over it in bounded memory."""

import heapq
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from streamflow.datasets.dataset import Dataset, DatasetError, State
from streamflow.datasets.quality import (
    LARGEST_FIGURE,
    MOST_NAMES,
    OTHER,
    Annotations,
    PassRate,
    PassRates,
    clipped,
    tally,
)
from streamflow.jobs.options import JobOptions
from streamflow.jobs.tables.write import STANDARD_METADATA
from streamflow.llm.messages import AssistantMessage, Message, TextPart, ToolMessage
from streamflow.llm.usage import Usage
from streamflow.reporting.histogram import Distribution, Histogram, Thinned

MEASURES = {
    "duration_ms": ("Latency", "ms"),
    "prompt_tokens": ("Prompt length", "tokens"),
    "completion_tokens": ("Completion length", "tokens"),
    "answer_chars": ("Answer length", "characters"),
    "messages": ("Conversation length", "messages"),
}

_BATCH = 512
_BATCH_BYTES = 2**20
_MOST_SAMPLES, _MOST_REJECTS = 200, 100
_EXAMPLES = 5
_UNNAMED = "(unknown)"
# What differs among messages of one cause: counts, places and request ids.
_PARTICULARS = re.compile(r"[\w.-]*\d[\w.-]*")

_PASSAGE_CHARS = 4000
_EXCERPT_CHARS = 16_000
_EXCERPT_PASSAGES = 40


class Failure(Struct):
    """Rows that failed or were rejected for one reason. `message` is the first's, and `rows` the first few indexes."""

    status: str
    code: str
    message: str
    count: int
    rows: list[int]


class Summary(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`usage`, `labels`, `scores` and `distributions` are of the accepted rows; `spent` is of the whole job.

    `pending` counts the unfinished rows among those that the job is known to have read. `pass_rates` counts the prompts
    with each share of accepted rows, such as "3/4". `by_model` is what the accepted, rejected and failed rows used.
    """

    path: str
    state: State
    job_id: str | None = None
    accepted: int
    rejected: int
    failed: int
    pending: int
    pass_rates: dict[str, int]
    hardest: list[PassRate]
    labels: dict[str, dict[str, int]]
    scores: dict[str, Distribution]
    failures: list[Failure]
    usage: Usage
    spent: Usage
    by_model: dict[str, Usage]
    models: dict[str, int]
    stop_reasons: dict[str, int]
    tool_calls: dict[str, int]
    distributions: dict[str, Distribution]


class Sample(NamedTuple):
    """A row, cut to a size that a page can hold. A rejected one has a `reason`."""

    number: int
    passages: list[tuple[str, str]]
    completion_tokens: int | None = None
    duration_ms: float | None = None
    reason: str = ""


class _RowUsage(Usage, frozen=True):
    by_model: dict[str, Usage] | None = None
    validators: Usage | None = None


class _Facts(Struct, gc=False):
    index: int | None = None
    sample: int | None = None
    part: int | None = None
    job_id: str | None = None
    model: str | None = None
    stop_reason: str | None = None
    duration_ms: float | None = None
    usage: _RowUsage | None = None

    def own_tokens(self, name: str) -> int | None:
        """The tokens of the row's own model, without a judge's. Those of one part are not known."""
        usage = self.usage
        if usage is None or self.part is not None:
            return None
        tokens: int | None = getattr(usage, name)
        if tokens is not None and usage.validators is not None:
            tokens -= getattr(usage.validators, name) or 0
        if tokens is not None and usage.by_model and (own := usage.by_model.get(self.model or "")) is not None:
            tokens = min(tokens, getattr(own, name) or 0)
        return tokens


class _Row(Struct, gc=False):
    messages: list[Message] | None = None
    metadata: _Facts = msgspec.field(default_factory=_Facts)


class _Error(Struct, gc=False):
    index: int
    status: str
    code: str
    message: str
    line: int | None = None
    messages: list[Message] = []
    fields: dict[str, Any] = {}
    metadata: _Facts | None = None


class _Keys(Struct, gc=False):
    metadata: dict[str, Raw] = {}


_decode_keys = msgspec.json.Decoder(_Keys).decode

_BUILT_IN = STANDARD_METADATA - {"output"}


class Survey:
    """Reads all of a dataset. Besides the `summary` it keeps histograms, and evenly spread `samples` and `rejects`."""

    def __init__(self, dataset: Dataset) -> None:
        self.histograms = {name: Histogram() for name in MEASURES}
        self.annotations = Annotations()
        self.samples, self.rejects = Thinned[Sample](_MOST_SAMPLES), Thinned[Sample](_MOST_REJECTS)
        self._dataset = dataset
        self._count = 0
        self._ended = 0  # the input's rows, however many parts each has
        self._job_id = dataset.job.job_id if dataset.job else None
        self._usage = self._wasted = Usage()
        self._by_model: dict[str, Usage] = {}
        self._failures: dict[tuple[str, ...], Failure] = {}
        self._models, self._stops, self._calls = Counter[str](), Counter[str](), Counter[str]()
        rates = PassRates()
        for verdict in heapq.merge(self._accepted(), self._errors(), key=itemgetter(0)):
            rates.add(*verdict)
        self.summary = self._summarise(*rates.finish())

    def _accepted(self) -> Iterator[tuple[int, bool, list[Message]]]:
        """Count the accepted rows, and give each with its prompt."""
        batch, size = [], 0
        for number, (row, line) in enumerate(self._dataset.rows(_Row)):
            facts = row.metadata
            yield (number if facts.index is None else facts.index) - (facts.sample or 0), True, row.messages or []
            batch.append((row, line))
            size += len(line)
            if len(batch) == _BATCH or size > _BATCH_BYTES:
                self._add(batch)
                batch, size = [], 0
        self._add(batch)

    def _errors(self) -> Iterator[tuple[int, bool, list[Message]]]:
        """Count the other rows, and give those that a validator rejected: a failure or a duplicate is no verdict."""
        batch: list[_Facts] = []
        for error, _ in self._dataset.errors(_Error):
            self._add_failure(error)
            batch.append(facts := error.metadata or _Facts())
            if error.code == "rejected":
                yield error.index - (facts.sample or 0), False, error.messages
            if len(batch) == _BATCH:
                self._wasted += self._add_usage(batch)
                batch = []
        self._wasted += self._add_usage(batch)

    def _add(self, batch: list[tuple[_Row, bytes]]) -> None:
        """Count a batch column by column, which leaves most of the work to C."""
        facts = [row.metadata for row, _ in batch]
        conversations = [row.messages for row, _ in batch if row.messages is not None]
        self._usage += self._add_usage(facts)
        answers = [last.content or "" for each in conversations if each and type(last := each[-1]) is AssistantMessage]
        measured: dict[str, list[Any]] = {
            "duration_ms": self._known(fact.duration_ms for fact in facts),
            "prompt_tokens": self._known(fact.own_tokens("prompt_tokens") for fact in facts),
            "completion_tokens": self._known(fact.own_tokens("completion_tokens") for fact in facts),
            "answer_chars": list(map(len, answers)),
            "messages": list(map(len, conversations)),
        }
        for name, histogram in self.histograms.items():
            for value, times in Counter(measured[name]).items():
                histogram.add(value, times)
        replies = [m for each in conversations for m in each if type(m) is AssistantMessage and m.tool_calls]
        tally(self._calls, [call.function.name for reply in replies for call in reply.tool_calls])
        tally(self._models, [fact.model for fact in facts])
        tally(self._stops, [fact.stop_reason for fact in facts])
        self._job_id = self._job_id or (facts[0].job_id if facts else None)
        self.annotations.add_texts("answer", [answer for answer in answers if not answer.startswith(("{", "[", "`"))])
        values = [self._values(row, line, number) for number, (row, line) in enumerate(batch, self._count + 1)]
        for each in filter(None, values):
            self.annotations.add(each)
        self.samples.add_some(len(batch), lambda place: _sample(batch[place][0], values[place], self._count + place))
        self._count += len(batch)

    def _values(self, row: _Row, line: bytes, number: int) -> dict[str, Any]:
        """A row's structured answer, the metadata that its pipeline and validators added, and a plain row's keys."""
        values = {} if row.messages is not None else self._dataset.plain_fields(line, number)
        try:
            if _BUILT_IN.issuperset(metadata := _decode_keys(line).metadata):
                return values
            added = {key: msgspec.json.decode(value) for key, value in metadata.items() if key not in _BUILT_IN}
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise DatasetError(f"{self._dataset.path}:{number}: the metadata is not a dataset's: {error}") from None
        return (added.pop("output") if type(added.get("output")) is dict else {}) | added | values

    def _add_usage(self, facts: list[_Facts]) -> Usage:
        """Count these rows as ended and what they used toward each model. Returns all that they used."""
        self._ended += sum(not fact.part for fact in facts)
        used: defaultdict[str, list[Usage]] = defaultdict(list)
        for fact in facts:
            if fact.usage is None:
                continue
            if not fact.usage.by_model:
                used[fact.model or _UNNAMED].append(fact.usage)
            for model, usage in (fact.usage.by_model or {}).items():
                used[model or _UNNAMED].append(usage)
        whole = Usage()
        for model, usages in used.items():
            known = {name: self._known(map(attrgetter(name), usages)) for name in Usage.__struct_fields__}
            total = Usage(**{name: sum(figures) for name, figures in known.items() if figures})
            name = model if model in self._by_model or len(self._by_model) < MOST_NAMES else OTHER
            self._by_model[name] = total + self._by_model.get(name)
            whole += total
        return whole

    def _add_failure(self, error: _Error) -> None:
        message = reason = clipped(error.message.partition(f":{error.line}: ")[2] or error.message, 300)
        key: tuple[str, ...] = (error.status, error.code, _PARTICULARS.sub("#", message))
        if key not in self._failures and len(self._failures) >= MOST_NAMES:
            key, message = key[:2], "various other reasons"
        if (group := self._failures.get(key)) is None:
            group = self._failures[key] = Failure(error.status, error.code, message, 0, [])
        group.count += 1
        if group.count <= _EXAMPLES:
            group.rows.append(error.index)
        if error.status == "rejected":
            self.rejects.add_some(1, lambda _: Sample(error.index, _shown(error.messages, error.fields), reason=reason))

    def _known(self, figures: Iterable[Any]) -> list[Any]:
        """Those that are not None. One that no job gives is refused, as it would overflow a sum or a chart."""
        known = [figure for figure in figures if figure is not None]
        if known and not -LARGEST_FIGURE < min(known) <= max(known) < LARGEST_FIGURE:
            raise DatasetError(
                f"{self._dataset.path} has a `usage` or `duration_ms` too large to be true; mend that row"
            )
        return known

    def _summarise(self, pass_rates: dict[str, int], hardest: list[PassRate]) -> Summary:
        dataset = self._dataset
        failures = sorted(self._failures.values(), key=lambda group: -group.count)
        rejected = sum(failure.count for failure in failures if failure.status == "rejected")
        pending = 0
        if dataset.journal and dataset.job and dataset.state != "finished":
            first, step = JobOptions(shard=dataset.job.settings[-1].get("shard")).stride
            read = max(len(range(first, dataset.job.rows, step)), dataset.journal.counts().total())
            pending = max(0, read - self._ended)
        return Summary(
            path=str(dataset.path),
            state=dataset.state,
            job_id=self._job_id,
            accepted=self._count,
            rejected=rejected,
            failed=sum(failure.count for failure in failures) - rejected,
            pending=pending,
            pass_rates=pass_rates,
            hardest=hardest,
            labels=self.annotations.labels(),
            scores={key: Distribution.of(values) for key, values in self.annotations.scores.items()},
            failures=failures,
            usage=self._usage,
            spent=dataset.journal.spend.usage if dataset.journal else self._usage + self._wasted,
            by_model=dict(sorted(self._by_model.items(), key=lambda item: -(item[1].cost_usd or 0))),
            models=dict(self._models.most_common()),
            stop_reasons=dict(self._stops.most_common()),
            tool_calls=dict(self._calls.most_common()),
            distributions={name: Distribution.of(values) for name, values in self.histograms.items() if values.count},
        )


def _sample(row: _Row, values: dict[str, Any], number: int) -> Sample:
    facts = row.metadata
    index = number if facts.index is None else facts.index
    return Sample(index, _shown(row.messages or [], values), facts.own_tokens("completion_tokens"), facts.duration_ms)


def _shown(messages: list[Message], values: dict[str, Any]) -> list[tuple[str, str]]:
    return excerpt([*passages(messages), *field_passages(values)])


def passages(messages: Iterable[Message]) -> Iterator[tuple[str, str]]:
    """Each piece of a conversation with its label: a role, or `thinking`, `call`, `result` or `error`."""
    for message in messages:
        if isinstance(message, AssistantMessage):
            if message.thinking:
                yield "thinking", message.thinking
            if message.content or not message.tool_calls:
                yield "assistant", message.content or ""
            yield from (("call", f"{call.function.name}({call.function.arguments})") for call in message.tool_calls)
        elif isinstance(message, ToolMessage):
            yield "error" if message.is_error else "result", message.content
        elif isinstance(message.content, str):
            yield message.role, message.content
        else:
            parts = (p.text if isinstance(p, TextPart) else _image(p.image_url.url) for p in message.content)
            yield message.role, "\n".join(parts)


def field_passages(fields: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each value as text, with its key."""
    for key, value in fields.items():
        yield key, value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)


def excerpt(whole: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Passages, cut to a size of which a page can hold hundreds."""
    shown = list(whole)
    if len(shown) > _EXCERPT_PASSAGES:
        shown[_EXCERPT_PASSAGES - 2 : -1] = [("system", "[the middle of the conversation is not shown]")]
    most = _PASSAGE_CHARS
    while sum(min(len(text), most) for _, text in shown) > _EXCERPT_CHARS:
        most //= 2
    return [(label[:_PASSAGE_CHARS], clipped(text, most)) for label, text in shown]


def _image(url: str) -> str:
    return f"[image: {url.partition(';')[0] if url.startswith('data:') else url}]"
