"""What is asked. No run repeats another's text, which would measure the server's prefix cache."""

import random
from collections.abc import Iterator
from itertools import count
from typing import Any, Self

from msgspec.structs import replace

from streamflow.bench.options import LoadOptions, WorkOptions
from streamflow.errors import ConfigError
from streamflow.flow import Flow
from streamflow.jobs.inputs import InputOptions, PromptSource, read_prompts
from streamflow.jobs.prompt import InputError, Prompt
from streamflow.llm.messages import Content, TextPart, UserMessage

_INPUT_TOKENS = 512
_MOST_PROMPTS = 20_000

# Common enough to be one token to every tokenizer, and all of one length, so that text is cut by arithmetic.
_VOCABULARY = (
    "time year work life hand part case week room area book word side kind head hour game line city name team idea "
    "body face door girl food foot plan land road mind town rate role form site star need cost film tree wall news "
    "test love step type song fire bank rule page race sign size fish ship rock wind rain gold park farm"
)
_WORDS = _VOCABULARY.split()
_STRIDE = 5  # a word and a space
_TAG_WORDS = 8  # how many new words start a passage
_OFFSETS = 4096  # how many places in the text a passage may be cut from
_TASK = "Write a very long story with these words"
_random = random.Random()  # unseeded, or a second benchmark would find the first one's prompts in the cache


class Synthetic:
    """Prompts of `tokens` words, of which the first `shared` are the same throughout one stream."""

    def __init__(self, tokens: int, shared: int) -> None:
        if shared >= tokens:
            raise ConfigError(f"--prefix-tokens is a part of --input-tokens, so it must be less than {tokens}")
        self.description: dict[str, Any] = {"kind": "synthetic", "input_tokens": tokens, "prefix_tokens": shared}
        self._shared, self._own = shared, tokens - shared
        self._task = ""
        if self._own >= _TAG_WORDS + (task_words := len(_TASK.split())):
            self._task, self._own = _TASK, self._own - task_words
        self._text = _words(tokens + _OFFSETS)

    def stream(self, warming: bool) -> Iterator[Prompt]:
        """Endless prompts, for one run or for its warm-up."""
        prefix = self._passage(self._shared)
        while True:
            yield Prompt(((prefix + self._passage(self._own) + self._task).rstrip(),))

    def _passage(self, words: int) -> str:
        """A cache matches from the start, so only the first words need to be new."""
        new, start = min(words, _TAG_WORDS), _random.randrange(_OFFSETS)
        return _words(new) + self._text[start * _STRIDE : (start + words - new) * _STRIDE]


class Replayed:
    """The user's prompts, from the first at each run. One that is sent again starts with a few random words."""

    def __init__(self, prompts: list[Prompt], tagged: bool) -> None:
        self.description: dict[str, Any] = {"kind": "prompts", "source": prompts[0].source, "prompts": len(prompts)}
        self._prompts, self._tagged = prompts, tagged
        self._used = 0  # how many have been measured as they were written

    @classmethod
    async def read(cls, source: PromptSource, options: InputOptions, tagged: bool) -> Self:
        """Read them all now, so that reading delays no request and a bad line is found before any is paid for."""
        try:
            prompts = await Flow(read_prompts(source, options)).collect()
            if bad := next((prompt.error for prompt in prompts if prompt.error), None):
                raise bad
        except InputError as error:
            raise ConfigError(str(error)) from None
        if not prompts:
            raise ConfigError("there are no prompts to send")
        return cls(prompts, tagged)

    def stream(self, warming: bool) -> Iterator[Prompt]:
        """Endless prompts, for one run or for its warm-up."""
        for place in count():
            prompt = self._prompts[place % len(self._prompts)]
            if not warming and self._used == place < len(self._prompts):
                self._used += 1
            elif self._tagged:
                prompt = _with_tag(prompt)
            yield prompt


Prompts = Synthetic | Replayed


async def make_prompts(
    source: PromptSource | None, work: WorkOptions, load: LoadOptions, reading: InputOptions
) -> Prompts:
    """Synthetic prompts, or as many from `source` as the longest run can use."""
    if source is None:
        if work.reuse_prompts or reading != InputOptions():
            raise ConfigError("--reuse-prompts and the input's flags need --prompts")
        return Synthetic(work.input_tokens or _INPUT_TOKENS, work.prefix_tokens)
    if work.input_tokens or work.prefix_tokens:
        raise ConfigError("--input-tokens and --prefix-tokens shape synthetic prompts: drop them or --prompts")
    needed = _MOST_PROMPTS if load.duration or load.sweep else min(load.requests_at(max(load.levels)), _MOST_PROMPTS)
    return await Replayed.read(source, replace(reading, limit=reading.limit or needed), tagged=not work.reuse_prompts)


def _words(number: int) -> str:
    return " ".join([*_random.choices(_WORDS, k=number), ""])


def _with_tag(prompt: Prompt) -> Prompt:
    """The tag goes after any system prompt, which real traffic shares too."""
    messages = prompt.messages
    for place, message in enumerate(messages):
        if isinstance(message, UserMessage):
            tagged = replace(message, content=_tagged(message.content))
            return replace(prompt, messages=(*messages[:place], tagged, *messages[place + 1 :]))
    return replace(prompt, turns=(*map(_tagged, prompt.turns[:1]), *prompt.turns[1:]))


def _tagged(content: Content) -> Content:
    tag = f"[{_words(_TAG_WORDS // 2).rstrip()}] "
    return tag + content if isinstance(content, str) else (TextPart(tag), *content)
