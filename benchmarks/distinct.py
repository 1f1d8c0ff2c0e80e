"""`distinct(near=0.8)` on texts of 500 characters: its rate and memory, and which planted pairs it drops.

    python -m benchmarks.distinct [--texts 1000000] [--language chinese]

The rate is in CPU seconds of the whole flow, less those of making the texts. A planted text is an edit of one that came
half of the input earlier, and its similarity is the exact Jaccard similarity of their shingles.
"""

import argparse
import asyncio
import random
import resource
import sys
import time
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from benchmarks.harness import Table
from streamflow import Flow, distinct
from streamflow.jobs.minhash import shingles

LENGTH = 500
PLANTED = 2000  # pairs at each similarity
BLOCK = 1000


class Corpus:
    """Texts whose words follow Zipf's law, so that unrelated ones share their commonest shingles."""

    def __init__(self, language: str) -> None:
        self.random = dice = random.Random(1)
        if language == "chinese":
            self.gap, self.length, self.words = "", LENGTH, [chr(0x4E00 + n) for n in range(5000)]
        else:
            self.gap, self.length = " ", LENGTH // 6
            self.words = ["".join(dice.choices("abcdefghijklmnopqrstuvwxyz", k=5)) for _ in range(30_000)]
        weights = list(accumulate(1 / rank for rank in range(1, len(self.words) + 1)))
        phrase = self.length // 10 + 1  # drawing phrases is quicker than drawing each word
        self.phrases = [dice.choices(self.words, cum_weights=weights, k=phrase) for _ in range(200_000)]
        self.phrases = [self.gap.join(words) for words in self.phrases]
        self.seconds = 0.0

    def text(self) -> str:
        return self.gap.join(self.random.choices(self.phrases, k=10))[:LENGTH]

    def edit(self, text: str, similarity: float) -> str:
        """`text` with words replaced, one at a time, for as long as that brings it closer to `similarity`."""
        words, original = text.split() if self.gap else list(text), set(shingles(text))
        best, distance = text, 1 - similarity
        while True:
            words[self.random.randrange(len(words))] = self.random.choice(self.words)
            edited = set(shingles(candidate := self.gap.join(words)))
            found = len(original & edited) / len(original | edited)
            if abs(found - similarity) < distance:
                best, distance = candidate, abs(found - similarity)
            if found < similarity:
                return best

    def rows(self, count: int, planted: int) -> Iterator[dict[str, object]]:
        half, waiting = count // 2, {}
        chosen = dict(zip(self.random.sample(range(half), 2 * planted), [0.9, 0.5] * planted, strict=True))
        for start in range(0, count, BLOCK):
            began, block = time.process_time(), []
            for number in range(start, min(count, start + BLOCK)):
                block.append(row := waiting.pop(number, None) or {"text": self.text(), "planted": None})
                if similarity := chosen.get(number):
                    waiting[number + half] = {"text": self.edit(row["text"], similarity), "planted": similarity}
            self.seconds += time.process_time() - began
            yield from block


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--texts", type=int, default=1_000_000)
    parser.add_argument("--language", choices=["english", "chinese"], default="english")
    options = parser.parse_args()
    corpus, count, dropped = Corpus(options.language), options.texts, Counter()
    planted = min(PLANTED, count // 100)
    stage = distinct("text", near=0.8, on_drop=lambda duplicate: dropped.update([duplicate.row["planted"]]))
    began = time.process_time()
    await Flow(corpus.rows(count, planted)).pipe(stage).drain()
    rate = count / (time.process_time() - began - corpus.seconds)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    found, mistaken = dropped[0.9] / planted, dropped[0.5] / planted
    table = Table()
    table.row(f"{count:,} texts in {options.language}", f"{rate:,.0f} a second", "10,000", rate >= 10_000)
    table.row("peak memory of the process", f"{megabytes:,.0f} MB", "under 1,000 MB", megabytes < 1000)
    table.row(f"dropped, of {planted:,} pairs at 0.9", f"{found:.1%}", "95%", found >= 0.95)
    table.row(f"dropped, of {planted:,} pairs at 0.5", f"{mistaken:.1%}", "under 1%", mistaken < 0.01)
    table.row("dropped, of the unrelated texts", f"{dropped[None]:,}")
    return table.missed


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
