"""Numbered evidence: how it is shown, cut to fit and cited."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from streamflow.errors import ConfigError
from streamflow.llm.messages import well_formed
from streamflow.llm.tokens import estimate_tokens
from streamflow.options import Natural

_CITATION = re.compile(r"\[(\d{1,18}(?:\s*[,;\u2013-]\s*\d{1,18})*)\]")
_INDEXED = re.compile(r"\w{1,40}\Z")
_CUT = " [...]"
_SHORTEST_CUT = 80


class Evidence(Struct, frozen=True):
    id: Natural
    source: str
    excerpt: str


def as_evidence(given: Iterable[Evidence | Mapping[str, Any]]) -> list[Evidence]:
    try:
        evidence = msgspec.convert(msgspec.to_builtins(list(given)), list[Evidence], strict=False)
    except (msgspec.ValidationError, TypeError) as error:
        raise ConfigError(f"evidence is a list of items with a numeric id, a source and an excerpt: {error}") from None
    for number, count in Counter(item.id for item in evidence).most_common(1):
        if count > 1:
            raise ConfigError(f"two items of evidence have the id {number}; number them apart")
    return [Evidence(item.id, well_formed(item.source), well_formed(item.excerpt)) for item in evidence]


def show(item: Evidence) -> str:
    """One line, quoted so that no excerpt can pass for another item."""
    source, excerpt = (msgspec.json.encode(text).decode() for text in (item.source, item.excerpt))
    return f"[{item.id}] {source}: {excerpt}\n"


def trim_evidence(prelude: str, evidence: Iterable[Evidence | Mapping[str, Any]], budget: int) -> list[Evidence]:
    """The evidence that fits in `budget` tokens together with `prelude`, in its order.

    Earlier items come first, and one that does not fit is passed over. Any room left goes to the start of the first
    that was.
    """
    items, room = as_evidence(evidence), budget - estimate_tokens(prelude)
    kept: dict[int, Evidence] = {}
    for item in items:
        if (size := estimate_tokens(show(item))) <= room:
            kept[item.id], room = item, room - size
    if (passed := next((item for item in items if item.id not in kept), None)) is not None:

        def cut(length: int) -> Evidence:
            return replace(passed, excerpt=passed.excerpt[:length] + _CUT)

        length = bisect_right(range(len(passed.excerpt)), room, key=lambda n: estimate_tokens(show(cut(n)))) - 1
        if length >= _SHORTEST_CUT:
            kept[passed.id] = cut(length)
    return [kept[item.id] for item in items if item.id in kept]


def citations(text: str, shown: Sequence[Evidence]) -> list[int]:
    """The numbers that `text` cites, as in [1] or [1, 2]. Code quoted from the evidence, such as argv[0], is none."""
    numbers: list[int] = []
    for found in _CITATION.finditer(text):
        word = _INDEXED.search(text, max(found.start() - 40, 0), found.start())
        if not (word and any(word[0] + found[0] in item.excerpt for item in shown)):
            numbers += map(int, re.findall(r"\d+", found[1]))
    return list(dict.fromkeys(numbers))
