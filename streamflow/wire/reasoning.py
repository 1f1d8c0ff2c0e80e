"""Reasoning that a server left in the answer's text, between the marks of the model's family."""

import re
from collections.abc import Callable
from typing import NamedTuple

from streamflow.llm.answers import is_json


class Marks(NamedTuple):
    """A pair of marks around reasoning.

    `prefilled` says that chat templates may write the opening themselves, so that the closing can come alone. An
    `ordinary` pair is also one that users ask for as a layout, and so stays text if the prompt holds it.
    """

    opening: str
    closing: str
    prefilled: bool = True
    ordinary: bool = False


MARKS = (
    Marks("<think>", "</think>"),  # Qwen, DeepSeek, GLM, Kimi K2 and most others
    Marks("[THINK]", "[/THINK]"),  # Mistral
    Marks("◁think▷", "◁/think▷"),  # Kimi VL
    Marks("<|open|>think<|sep|>", "<|close|>think<|sep|>"),  # Kimi K3
    Marks("<|channel>thought", "<channel|>"),  # Gemma 4
    Marks("<thought>", "</thought>", ordinary=True),  # Gemma and Gemini at Google, EXAONE
    Marks("<|channel|>analysis<|message|>", "<|end|>", prefilled=False),  # gpt-oss
    Marks("<|channel|>commentary<|message|>", "<|end|>", prefilled=False),
    Marks("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    Marks("<seed:think>", "</seed:think>"),  # Seed
    Marks("<mm:think>", "</mm:think>"),  # MiniMax M3
    Marks("<think:opensource>", "</think:opensource>"),  # Hunyuan 3 and 4
    Marks("<longcat_think>", "</longcat_think>"),  # LongCat
    Marks("to=self<|message|>", "<|eom|>"),  # Muse
    Marks("<|content_thinking|>", "<|end_message|>", prefilled=False),  # Inkling
    Marks("<|START_THINKING|>", "<|END_THINKING|>"),  # Command
    Marks("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    Marks("<thinking>", "</thinking>", prefilled=False, ordinary=True),  # Nova, and fine-tunes of Llama
    Marks("<reasoning>", "</reasoning>", prefilled=False, ordinary=True),  # gpt-oss at Bedrock
)
# What gpt-oss, Kimi K3, Command, Muse and Inkling put around the answer itself. Each trailer begins with "<".
_HEADERS = (
    *("<|start|>assistant", "<|channel|>final<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
    *("<|open|>response<|sep|>", "<|START_RESPONSE|>", "<|START_TEXT|>"),
    *("to=user<|message|>", "<|message_model|>", "<|content_text|>"),
)
_TRAILERS = (
    *("<|return|>", "<|end|>", "<|END_RESPONSE|>", "<|END_TEXT|>", "<|eot|>"),
    *("<|content_model_end_sampling|>", "<|end_message|>"),
    *("<|end_of_msg|>", "<|close|>message<|sep|>", "<|close|>response<|sep|>"),
)
# What is left of gpt-oss's marks once a server has stripped its special tokens.
_BARE = _BARE_OPENING, _BARE_CLOSING = "analysis", "assistantfinal"
_AT_START = (*(marks.opening for marks in MARKS), *(marks.closing for marks in MARKS if marks.prefilled), *_HEADERS)
_QUOTES = ("`", '"', "'")
_BLANK = re.compile(r"\s*")

InPrompt = Callable[[str], bool]
"""Says whether the prompt holds a mark."""


def may_hold_reasoning(text: str) -> bool:
    """A quick test that most answers fail, as one character is the quickest thing to seek."""
    return "<" in text or "◁" in text or ("[" in text and "THINK]" in text) or text.startswith(_BARE)


def split_reasoning(text: str, thinking: str | None, in_prompt: InPrompt) -> tuple[str, str | None]:
    """The answer and the reasoning. `thinking` is what came in a field of its own, if anything.

    Marks that open in the middle of an answer are left alone. So is a closing mark that is only spoken of: one that is
    quoted, fenced or between spaces, or that was never opened and stands in the prompt too.
    """
    answer, thought = _leading_blocks(text, in_prompt)
    if answer is not text:
        text, thinking = answer, thinking or thought.strip()
    if text.startswith(_BARE) and _BARE_CLOSING in text:
        thought, _, answer = text.removeprefix(_BARE_OPENING).partition(_BARE_CLOSING)
        return answer.lstrip(), thinking or thought.strip()
    # The reasoning goes on if a server took a quoted mark for its end, or if the model closes it twice.
    before = thinking or ""
    for marks in MARKS:
        if marks.prefilled and marks.closing in text and not in_prompt(marks.closing) and not is_json(text):
            end = _unquoted(before + text, marks.closing, 0, len(before), stray_ticks=True) - len(before)
            if end < 0 or marks.opening in text[:end]:
                continue
            answer = _leading_blocks(text[end:], in_prompt)[0]
            if before and not answer:
                return text[:end].rstrip(), thinking  # a stray mark after the answer
            return answer, (before + text[:end]).strip()
    return text, thinking


def _leading_blocks(text: str, in_prompt: InPrompt) -> tuple[str, str]:
    """What follows the marks at the start of `text`, and the reasoning in them. With none, `text` itself."""
    thoughts, at, headed = [], 0, False
    while mark := _mark_at(text, start := _after_blank(text, at), in_prompt):
        at, headed = start + len(mark), headed or mark in _HEADERS
        if closing := _closing_of(mark):
            end = _end_of_block(text, closing, at)
            thoughts.append(text[at:end])
            at = min(end + len(closing), len(text))
    if not at:
        return text, ""
    answer = text[start:]
    for trailer in _TRAILERS if headed else ():
        if answer.rstrip().endswith(trailer):
            answer = answer.rstrip().removesuffix(trailer)
    return answer, "".join(thoughts)


def _after_blank(text: str, at: int) -> int:
    blank = _BLANK.match(text, at)
    return blank.end() if blank else at


def _mark_at(text: str, at: int, in_prompt: InPrompt) -> str | None:
    if not text.startswith(_AT_START, at):
        return None
    mark = next(mark for mark in _AT_START if text.startswith(mark, at))
    is_layout = any(marks.ordinary and mark in marks[:2] for marks in MARKS) and in_prompt(mark)
    return None if is_layout else mark


def _closing_of(mark: str) -> str | None:
    return next((marks.closing for marks in MARKS if marks.opening == mark), None)


def _end_of_block(text: str, closing: str, start: int) -> int:
    """Where an opened block ends. If every closing mark seems only spoken of, the first outside quotes must do."""
    if (end := _unquoted(text, closing, start, start)) >= 0:
        return end
    found = re.compile(f"{re.escape(closing)}(?![{''.join(_QUOTES)}])").search(text, start)
    return found.start() if found else len(text)


def _unquoted(text: str, closing: str, start: int, earliest: int, *, stray_ticks: bool = False) -> int:
    """The first `closing`, from `earliest` on, that is not merely spoken of, or -1. Quotes count from `start`.

    With `stray_ticks`, a backtick or a fence that is never closed quotes nothing.
    """
    fenced = in_code = False
    last_fence, last_tick = (text.rfind("```"), text.rfind("`")) if stray_ticks else (len(text), len(text))
    for found in re.compile(f"```|`|\n|{re.escape(closing)}").finditer(text, start):
        at, end = found.span()
        if found[0] == "```":
            fenced = not fenced
        elif found[0] != closing:
            in_code = found[0] == "`" and not in_code
        elif at >= earliest and not ((fenced and at < last_fence) or (in_code and at < last_tick)):
            before, after = text[max(at - 1, start) : at], text[end : end + 1]
            if not (before == after and after in (" ", *_QUOTES)) and not (before == " " and after in (",", ".", "?")):
                return at
    return -1


class LiveReasoning:
    """Sorts streamed text into answer and reasoning as it comes, and holds back what only the whole text can settle.

    A closing mark that was never opened comes too late: the reasoning before it has been passed on as answer.
    """

    __slots__ = ("_block", "_closing", "_held", "_in_prompt", "_marked", "_pieces", "_state", "_told")

    def __init__(self, in_prompt: InPrompt) -> None:
        self._in_prompt = in_prompt
        self._state = "start"  # or "reasoning", "answer", "headed" (an answer that may have a trailer), "undecided"
        self._pieces: list[str] = []  # all the text, until it is known to be answer
        self._block: list[str] = []  # the open block of reasoning, as far as it has been passed on
        self._held = self._closing = ""
        self._marked: list[str] = []
        self._told = [0, 0]  # characters of answer and of reasoning

    def feed(self, text: str) -> tuple[str, str]:
        """The answer and the reasoning that are now certain."""
        if self._state == "answer":
            return text, ""
        self._pieces.append(text)
        if self._state == "undecided":
            return "", ""
        self._held += text
        answer = thought = ""
        while self._held and self._state in ("start", "reasoning"):
            size = len(self._held), self._state
            if self._state == "start":
                self._start()
            else:
                thought += self._reason()
            if size == (len(self._held), self._state):
                break
        if self._state == "answer":
            answer = self._held if self._marked else "".join(self._pieces)
        elif self._state == "headed":
            answer, bracket, _ = self._held.partition("<")
            self._held, self._state = "", "undecided" if bracket else "headed"
        self._told = [self._told[0] + len(answer), self._told[1] + len(thought)]
        return answer, thought

    def flush(self) -> tuple[str, str]:
        """What was held back, now that the text has ended."""
        if self._state == "answer":
            return "", ""
        answer, thought = _leading_blocks("".join(self._pieces), self._in_prompt)
        return answer[self._told[0] :], thought[self._told[1] :]

    def _start(self) -> None:
        held = self._held = self._held.lstrip()
        if any(mark.startswith(held) and mark != held for mark in _AT_START):
            return
        if (mark := _mark_at(held, 0, self._in_prompt)) is None:
            self._state = "headed" if any(mark in _HEADERS for mark in self._marked) else "answer"
            return
        self._marked.append(mark)
        self._held = held[len(mark) :]
        if closing := _closing_of(mark):
            self._state, self._closing, self._block = "reasoning", closing, []

    def _reason(self) -> str:
        held, closing = self._held, self._closing
        if (end := held.find(closing)) < 0:
            end = len(held)
            if closing[0] in held:  # the start of the mark may have come
                end = next(at for at in range(max(end - len(closing), 0), end + 1) if closing.startswith(held[at:]))
        self._block.append(thought := held[:end])
        self._held = held[end:]
        if len(self._held) > len(closing):  # the character after the mark has come too
            block = "".join(self._block)
            ends_here = _unquoted(block + self._held, closing, 0, len(block)) == len(block)
            self._state, self._held = "start" if ends_here else "undecided", self._held[len(closing) :]
        return thought
