"""What is asked. No run repeats another's text, which would measure the server's prefix cache."""

import math
import random
import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, count, islice
from typing import Any, Protocol, Self

from msgspec import Struct
from msgspec.structs import replace

from streamflow.bench.options import WorkOptions
from streamflow.errors import ConfigError
from streamflow.flow import Flow
from streamflow.jobs.inputs import InputOptions, PromptSource, read_prompts
from streamflow.jobs.rows import InputError, Prompt
from streamflow.llm.messages import AssistantMessage, Content, Message, TextPart, UserMessage
from streamflow.llm.model import OUTPUT_CAPS

BLOCK_TOKENS = 512
_INPUT_TOKENS, _OUTPUT_TOKENS, _MOST_TOKENS = 512, 128, 10_000_000

# Common enough to be one token to every tokenizer, and all of one length, so that text is cut by arithmetic.
_VOCABULARY = (
    "time year work life hand part case week room area book word side kind head hour game line city name team idea "
    "body face door girl food foot plan land road mind town rate role form site star need cost film tree wall news "
    "test love step type song fire bank rule page race sign size fish ship rock wind rain gold park farm"
)
_WORDS = _VOCABULARY.split()
_STRIDE = 5  # a word and a space
_TAG_WORDS = 8  # how many words make a passage unlike any other
_PLACES = 1 << 16  # where in the text a block's parts may be cut from
_TASK = "Write a very long story with these words"
_random = random.Random()  # unseeded, or a second benchmark would find the first one's prompts in the cache

_NUMBER = r"(\d+(?:\.\d+)?|\.\d+)"
_PART = re.compile(rf"{_NUMBER}(?:(±|\+-|-){_NUMBER})?(?::{_NUMBER}%?)?")


class Step(Struct):
    """One request: after `pause` seconds, `messages` join the conversation and it is sent.

    A `recorded` reply stands in for the model's own in later steps.
    """

    messages: tuple[Message, ...]
    max_tokens: int | None
    pause: float = 0.0
    recorded: AssistantMessage | None = None


class Session(Struct):
    """A prompt, and the requests that it makes without a pipeline. In a trace, it starts `at` that many seconds."""

    prompt: Prompt
    steps: list[Step]
    at: float = 0.0


class Source(Protocol):
    """Where sessions come from. It `sets_lengths` if replies are meant to reach their cap."""

    description: dict[str, Any]
    sets_lengths: bool

    def stream(self, warming: bool, compared: bool) -> Iterator[Session]:
        """Endless sessions, for one run or for its warm-up. Runs that are `compared` must get equal work."""


class Amount:
    """A number, `MEAN±SD`, `LOW-HIGH`, or a mix of those as `AMOUNT:WEIGHT,...`. None is less than `least`."""

    def __init__(self, flag: str, given: float | str, least: int) -> None:
        self._least = least
        self._parts: list[tuple[float, str | None, float]] = []
        self._weights: list[float] = []
        for text in (given if isinstance(given, str) else f"{given:f}").replace(" ", "").split(","):
            found = _PART.fullmatch(text)
            if not found or not self._add(*found.groups()) or ("," in str(given) and not found[4]):
                raise ConfigError(
                    f"{flag} takes a number from {least} to {_MOST_TOKENS:,}, a normal distribution such as 512±128, "
                    f"a range such as 100-900, or a weighted mix such as 128:3,2048:1, not {given!r}"
                )
        self.smallest = min(first for first, _, _ in self._parts)

    def _add(self, first: str, kind: str | None, second: str | None, weight: str | None) -> bool:
        """Add a part of the mix, and say whether it makes sense."""
        low, other = float(first), float(second or first)
        self._parts.append((low, kind, other))
        self._weights.append(float(weight or 1))
        is_ordered = kind != "-" or low <= other
        return is_ordered and self._weights[-1] > 0 and self._least <= low and max(low, other) <= _MOST_TOKENS

    def draw(self, chance: random.Random) -> float:
        first, kind, second = chance.choices(self._parts, self._weights)[0] if self._parts[1:] else self._parts[0]
        if kind is None:
            return first
        return max(chance.uniform(first, second) if kind == "-" else chance.gauss(first, second), self._least)


class Shape:
    """The amounts of `options`. `seed` fixes what is drawn from them, so that every run has the same lengths."""

    def __init__(self, options: WorkOptions, seed: int, usual_cap: int | None = None) -> None:
        self.seed = seed
        self.think_time = Amount("--think-time", options.think_time, 0)
        cap = usual_cap if options.max_tokens is None else options.max_tokens
        self._cap = None if cap is None else Amount("--max-tokens", cap, 1)
        self.description = {"max_tokens": cap, "think_time": options.think_time}

    def cap(self, chance: random.Random, own: int | None = None) -> int | None:
        """The lesser of `--max-tokens` and a prompt's `own` cap."""
        return own if self._cap is None else min(round(self._cap.draw(chance)), own or _MOST_TOKENS)

    def session(self, prompt: Prompt, chance: random.Random, own_cap: int | None = None) -> Session:
        asked = [*map(UserMessage, prompt.turns)]
        steps = [Step((*prompt.opening, *asked[:1]), self.cap(chance, own_cap))]
        steps += [Step((turn,), self.cap(chance, own_cap), self.think_time.draw(chance)) for turn in asked[1:]]
        return Session(prompt, steps)


class Synthetic:
    """Prompts of one-token words. The first `prefix_tokens` of a session are the same throughout one stream."""

    def __init__(self, options: WorkOptions, seed: int, capped: bool) -> None:
        length = _INPUT_TOKENS if options.input_tokens is None else options.input_tokens
        self._length, self._turns = Amount("--input-tokens", length, 1), Amount("--turns", options.turns, 1)
        self._shape, self._shared = Shape(options, seed, _OUTPUT_TOKENS if capped else None), options.prefix_tokens
        if self._shared >= (least := self._length.smallest):
            raise ConfigError(f"--prefix-tokens is a part of --input-tokens, so it must be less than {least:.0f}")
        self.sets_lengths = capped
        own = {"kind": "synthetic", "input_tokens": length, "prefix_tokens": self._shared, "turns": options.turns}
        self.description = own | self._shape.description
        _text()

    def stream(self, warming: bool, compared: bool) -> Iterator[Session]:
        prefix, chance = passage(self._shared), random.Random(self._shape.seed + warming)
        while True:
            first, *later = (round(self._length.draw(chance)) for _ in range(round(self._turns.draw(chance))))
            turns = (prefix + _question(max(first - self._shared, 1)), *map(_question, later))
            yield self._shape.session(Prompt(turns), chance)


class Replayed:
    """The user's prompts, from the first at each run. One that is sent again starts with a few random words."""

    sets_lengths = False

    def __init__(self, prompts: list[Prompt], options: WorkOptions, seed: int) -> None:
        self._prompts, self._tagged = [*map(_own_cap, prompts)], not options.reuse_prompts
        self._shape = Shape(options, seed)
        self._used = 0  # how many have been measured as they were written
        own = {"kind": "prompts", "source": prompts[0].source, "prompts": len(prompts)}
        self.description = own | self._shape.description

    @classmethod
    async def read(cls, source: PromptSource, reading: InputOptions, options: WorkOptions, seed: int) -> Self:
        """Read them all now, so that reading delays no request and a bad line is found before any is paid for."""
        prompts = await Flow(read_prompts(source, reading)).collect()
        if bad := next((prompt.error for prompt in prompts if prompt.error), None):
            raise bad
        if not prompts:
            raise InputError("there are no prompts to send")
        return cls(prompts, options, seed)

    def stream(self, warming: bool, compared: bool) -> Iterator[Session]:
        chance = random.Random(self._shape.seed + warming)
        for place in count():
            prompt, cap = self._prompts[place % len(self._prompts)]
            if not (warming or compared) and self._used == place < len(self._prompts):
                self._used += 1
            elif self._tagged:
                prompt = with_tag(prompt)
            yield self._shape.session(prompt, chance, cap)


def passage(words: int, block_keys: Iterable[int] = ()) -> str:
    """That many words, each followed by a space. A block's key fixes its text; blocks past the keys are new."""
    text, parts = _text(), []
    keys = chain(block_keys, (_random.getrandbits(48) for _ in count()))
    for key in islice(keys, math.ceil(words / BLOCK_TOKENS)):
        # A cache matches from the start, so the first words tell blocks apart.
        for size in (3, 3, BLOCK_TOKENS - 6):
            key, place = divmod(key, _PLACES)
            parts.append(text[place * _STRIDE : (place + size) * _STRIDE])
    return "".join(parts)[: words * _STRIDE]


def with_tag(prompt: Prompt) -> Prompt:
    """The tag goes after any system prompt, which real traffic shares too."""
    messages = prompt.messages
    for place, message in enumerate(messages):
        if isinstance(message, UserMessage):
            tagged = replace(message, content=_tagged(message.content))
            return replace(prompt, messages=(*messages[:place], tagged, *messages[place + 1 :]))
    return replace(prompt, turns=(*map(_tagged, prompt.turns[:1]), *prompt.turns[1:]))


@cache
def _text() -> str:
    return " ".join([*_random.choices(_WORDS, k=_PLACES + BLOCK_TOKENS), ""])


def _question(words: int) -> str:
    own = words - len(_TASK.split())
    return passage(own) + _TASK if own >= _TAG_WORDS else passage(words).rstrip()


def _tagged(content: Content) -> Content:
    tag = f"[{passage(_TAG_WORDS // 2).rstrip()}] "
    return tag + content if isinstance(content, str) else (TextPart(tag), *content)


def _own_cap(prompt: Prompt) -> tuple[Prompt, int | None]:
    """The prompt without its cap on replies, and that cap, which is one of its parameters or a column."""
    parameters = prompt.parameters or {}
    given = [each.get(name) for each in (parameters, prompt.metadata) for name in OUTPUT_CAPS]
    cap = next((str(value).strip().removesuffix(".0") for value in given if value not in (None, "")), None)
    if cap is not None and not (cap.isdecimal() and int(cap)):
        raise InputError(f"{prompt.place}: max_tokens must be a whole number above 0, not {cap[:40]!r}")
    others = {name: value for name, value in parameters.items() if name not in OUTPUT_CAPS}
    return replace(prompt, parameters=others or None), int(cap) if cap else None
