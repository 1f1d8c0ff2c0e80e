"""The quality of a dataset, counted in bounded memory: each prompt's pass rate, and its labels and scores. No I/O."""

from bisect import insort
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

from streamflow.llm.messages import Message, UserMessage, text_of
from streamflow.reporting.histogram import Histogram

OTHER = "(other)"
MOST_NAMES = 200
LARGEST_FIGURE = 10**13

_MOST_HARDEST = 20
_MOST_KEYS = 50
_DEEPEST = 3
_LABEL_CHARS = 60
_FEW_LABELS = 10


class PassRate(Struct):
    """Of the `judged` samples and parts of one prompt, `passed` were accepted. `index` is that of its first sample."""

    index: int
    prompt: str
    passed: int
    judged: int


class PassRates:
    """Takes the verdicts on a dataset's rows, in order, and counts them by prompt."""

    def __init__(self) -> None:
        self._counts = Counter[tuple[int, int]]()
        self._hardest: list[PassRate] = []
        self._index, self._passed, self._judged = -1, 0, 0
        self._messages: list[Message] = []

    def add(self, index: int, passed: bool, messages: list[Message]) -> None:
        if index != self._index:
            self._end_prompt()
            self._index, self._messages = index, messages
        self._passed += passed
        self._judged += 1

    def finish(self) -> tuple[dict[str, int], list[PassRate]]:
        """How many prompts have each rate, such as "3/4", and the prompts with the lowest. Both start at the lowest.

        They are empty if no prompt has two rows, since the counts of rows then say it all.
        """
        self._end_prompt()
        if all(judged == 1 for _, judged in self._counts):
            return {}, []
        rates = sorted(self._counts, key=lambda rate: (rate[0] / rate[1], rate[1]))
        return {"{}/{}".format(*rate): self._counts[rate] for rate in rates}, self._hardest

    def _end_prompt(self) -> None:
        passed, judged, hardest = self._passed, self._judged, self._hardest
        self._passed = self._judged = 0
        if judged:
            self._counts[passed, judged] += 1
        if passed < judged and (len(hardest) < _MOST_HARDEST or passed / judged < _share(hardest[-1])):
            asked = next((text_of(each.content) for each in self._messages if type(each) is UserMessage), "")
            insort(hardest, PassRate(self._index, clipped(asked, 200), passed, judged), key=_share)
            del hardest[_MOST_HARDEST:]


def _share(rate: PassRate) -> float:
    return rate.passed / rate.judged


class Annotations:
    """The values at each key of the rows: numbers are `scores`, and texts and booleans may be labels.

    A nested key is a path, such as rubric.clarity. Each item of a list counts under the list's key.
    """

    def __init__(self) -> None:
        self.scores: dict[str, Histogram] = {}
        self._texts: dict[str, Counter[str]] = {}

    def add(self, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            self._add(key, value, _DEEPEST)

    def add_texts(self, key: str, texts: list[str]) -> None:
        if texts and (key in self._texts or len(self._texts) < _MOST_KEYS):
            tally(self._texts.setdefault(key, Counter()), [text[:_LABEL_CHARS].strip() for text in texts])

    def labels(self) -> dict[str, dict[str, int]]:
        """The count of each value, commonest first, at the keys that do not hold free text."""
        return {key: dict(counts.most_common()) for key, counts in self._texts.items() if _are_labels(counts)}

    def _add(self, key: str, value: Any, depth: int) -> None:
        if type(value) is str:
            self.add_texts(key, [value])
        elif type(value) is bool:
            self.add_texts(key, ["true" if value else "false"])
        elif type(value) in (int, float) and abs(value) < LARGEST_FIGURE:
            if key not in self.scores and len(self.scores) < _MOST_KEYS:
                self.scores[key] = Histogram()
            if key in self.scores:
                self.scores[key].add(value)
        elif depth and type(value) is dict:
            for name, each in value.items():
                self._add(f"{key}.{name}", each, depth - 1)
        elif depth and type(value) is list:
            for each in value:
                self._add(key, each, depth - 1)


def _are_labels(counts: Counter[str]) -> bool:
    """Whether most of the texts are short, and they either repeat or are few."""
    half = counts.total() / 2
    long = sum(times for text, times in counts.items() if len(text) >= _LABEL_CHARS - 1)
    return long < half and (len(counts) <= _FEW_LABELS or len(counts) + counts[OTHER] <= half)


def tally(counts: Counter[str], names: Iterable[str | None]) -> None:
    """Count `names`. Those past the first `MOST_NAMES` count as `OTHER`."""
    for name, times in Counter(names).items():
        if name is not None:
            counts[name if name in counts or len(counts) < MOST_NAMES else OTHER] += times


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}… [{len(text) - most:,} more characters]"
