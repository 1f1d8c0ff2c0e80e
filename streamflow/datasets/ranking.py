"""The samples and parts of each prompt, ranked: the best N, preference pairs and labelled rows.

One prompt's rows are neighbours in a dataset and in its errors, so only one prompt's are held at a time.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, takewhile
from operator import attrgetter
from statistics import mean
from typing import Any

from msgspec import Struct

from streamflow.datasets.dataset import Dataset, DatasetError
from streamflow.datasets.options import ExportOptions
from streamflow.jobs.inputs.opening import listed
from streamflow.llm.messages import AssistantMessage, Message
from streamflow.llm.repairs import is_complaint

_SHOWN_KEYS = 20


class Candidate(Struct):
    """An accepted row, or one that a validator rejected.

    Its `place` is the index of its prompt's first sample, then its own sample and part.
    """

    place: tuple[int, int, int]
    accepted: bool
    messages: list[Message]
    fields: dict[str, Any]
    metadata: dict[str, Any]
    line: bytes
    score: float = -math.inf


class _Accepted(Struct):
    messages: list[Message] | None = None
    metadata: dict[str, Any] = {}


class _Error(Struct):
    index: int
    code: str
    messages: list[Message] = []
    metadata: dict[str, Any] | None = None


class Ranking:
    """Ranks by the `score` key, or else accepted before rejected, in order. `left_out` counts what it passes over."""

    def __init__(self, dataset: Dataset, options: ExportOptions, left_out: Counter[str]) -> None:
        self._dataset, self._left_out = dataset, left_out
        self._key, self._best, self._keep_repairs = options.score, options.best, options.keep_repairs

    def best(self) -> Iterator[Candidate]:
        """The best accepted rows of each prompt, in the dataset's order."""
        for group in self._groups(self._accepted()):
            kept = {id(row) for row in _ranked(group)[: self._best]}
            self._left_out["rows that are not among the best of their prompt"] += len(group) - len(kept)
            yield from (row for row in group if id(row) in kept)

    def pairs(self) -> Iterator[tuple[Candidate, Candidate | None]]:
        """For each prompt the best row with the worst, then the second best with the second worst, and so on.

        A plain row comes alone, since it may be a pair already.
        """
        for group in self._conversations():
            if not group[0].messages:
                yield from ((row, None) for row in group)
                continue
            good, bad = _ranked([row for row in group if row.accepted]), self._worst_first(group)
            pairs = list(takewhile(lambda pair: self._beats(*pair), zip(good, bad, strict=False)))[: self._best or 1]
            if not pairs:
                self._left_out["prompts with no better and worse answer to pair"] += 1
            yield from pairs

    def labelled(self) -> Iterator[tuple[Candidate, bool]]:
        """Each row with whether it is desirable: accepted and, with a score, above the mean of its prompt's."""
        for group in self._conversations():
            good, bad = _ranked([row for row in group if row.accepted]), self._worst_first(group)
            if self._key is None or not group[0].messages:
                bad = [row for row in bad if not row.accepted]
            elif good:
                middle = mean(row.score for row in group if row.score > -math.inf)
                bad = [row for row in bad if not row.accepted or row.score < middle]
                # Accepted rows that are all alike are desirable if there is anything worse.
                good = [row for row in good if row.score > middle or (row.score == middle and bad)]
            labels = {id(row): label for label, rows in ((True, good), (False, bad)) for row in rows[: self._best]}
            self._left_out["rows that are neither among the best nor the worst"] += len(group) - len(labels)
            yield from ((row, labels[id(row)]) for row in group if id(row) in labels)

    def _worst_first(self, group: list[Candidate]) -> list[Candidate]:
        return sorted(group, key=attrgetter("score", "accepted"))

    def _beats(self, good: Candidate, bad: Candidate) -> bool:
        return (good.score, good.accepted) > (bad.score, bad.accepted)

    def _conversations(self) -> Iterator[list[Candidate]]:
        """The rows of each prompt that open alike. The parts of one input may ask different questions."""
        rows = heapq.merge(self._accepted(), self._rejected(), key=attrgetter("place"))
        for group in self._groups(rows):
            alike = defaultdict(list)
            for row in group:
                opening = takewhile(lambda message: type(message) is not AssistantMessage, row.messages)
                alike[bool(row.messages), *opening].append(row)
            yield from alike.values()

    def _groups(self, rows: Iterator[Candidate]) -> Iterator[list[Candidate]]:
        """Each prompt's rows, scored. A rejected row needs no score, and is then the worst."""
        key, any_scored, example, last = self._key, False, None, -math.inf
        for prompt, members in groupby(rows, lambda row: row.place[0]):
            if prompt < last:
                raise DatasetError(
                    f"{self._dataset.path} is not in its job's order, so the rows of a prompt cannot be ranked; "
                    "join shards with `streamflow merge`, and export before you shuffle"
                )
            group, last = [], prompt
            for row in members:
                if key is not None and (score := _score(row, key)) is not None:
                    row.score, any_scored = score, True
                elif key is not None and row.accepted:
                    self._left_out[f"rows with no number as their {key!r}"] += 1
                    example = example or row
                    continue
                group.append(row)
            if group:
                yield group
        if example is not None and not any_scored:
            names = [name for place in _places(example) for name in place if _score(example, name) is not None]
            raise DatasetError(
                f"no row of {self._dataset.path} has a number as its {key!r}; "
                f"the first has numbers in {listed(names[:_SHOWN_KEYS]) or 'no key'}"
            )

    def _accepted(self) -> Iterator[Candidate]:
        for number, (row, line) in enumerate(self._dataset.rows(_Accepted)):
            fields = {} if row.messages is not None else self._dataset.plain_fields(line, number + 1)
            place = _place(row.metadata.get("index", number), row.metadata)
            yield Candidate(place, True, row.messages or [], fields, row.metadata, line)

    def _rejected(self) -> Iterator[Candidate]:
        """A failure or a duplicate says nothing against an answer, so these are only the validators' rejections."""
        for error, line in self._dataset.errors(_Error):
            if error.code != "rejected" or not error.messages:
                continue
            if not self._keep_repairs and any(map(is_complaint, error.messages)):
                # It may have been rejected for the very mistake that the export would cut out.
                self._left_out["rejected rows that hold a repair (--keep-repairs keeps them)"] += 1
            else:
                metadata = error.metadata or {}
                yield Candidate(_place(error.index, metadata), False, error.messages, {}, metadata, line)


def _place(index: object, metadata: dict[str, Any]) -> tuple[int, int, int]:
    sample, part = metadata.get("sample") or 0, metadata.get("part") or 0
    if type(index) is not int or type(sample) is not int or type(part) is not int:
        raise DatasetError(f"a row's index, sample and part must be whole numbers, not {(index, sample, part)}")
    return index - sample, sample, part


def _ranked(rows: list[Candidate]) -> list[Candidate]:
    return sorted(rows, key=attrgetter("score"), reverse=True)


def _places(row: Candidate) -> list[dict[str, Any]]:
    places = (row.fields, row.metadata, row.metadata.get("output"), row.metadata.get("input"))
    return [place for place in places if type(place) is dict]


def _score(row: Candidate, key: str) -> float | None:
    """The number at `key`, which may be a path such as rubric.clarity. A table's cells are text, so "4" counts."""
    for place in _places(row):
        value: Any = place
        with suppress(LookupError, TypeError, ValueError, OverflowError):
            for step in [key] if key in place else key.split("."):
                value = value[step]
            if math.isfinite(score := float(value)):
                return score
    return None
