"""Reasoning that a server left in the answer's text, between <think> tags."""

_OPEN, _CLOSE = "<think>", "</think>"


def split_thinking(text: str, thinking: str | None) -> tuple[str, str | None]:
    """The answer and the reasoning. `thinking` is what came in a field of its own, if anything.

    Tags in the middle of an answer are left alone. Some chat templates write the opening tag themselves, so a closing
    tag on a line of its own, with none opened before it and outside a code fence, also ends the reasoning.
    """
    if "<" not in text:
        return text, thinking
    if (start := text.lstrip()).startswith(_OPEN):
        thought, _, answer = start[len(_OPEN) :].partition(_CLOSE)
    else:
        thought, closed, answer = text.partition(f"\n{_CLOSE}\n")
        if thinking or not closed or _OPEN in thought or thought.count("```") % 2:
            return text, thinking
    return answer.lstrip(), thinking or thought.strip()


class LiveThinking:
    """Sorts streamed text into answer and reasoning as it comes, holding back only what may be part of a tag."""

    __slots__ = ("_blank", "_held", "_state")

    def __init__(self) -> None:
        self._state = "start"
        self._blank: list[str] = []  # the white space before the first word, which is dropped if that is a tag
        self._held = ""

    def feed(self, text: str) -> tuple[str, str]:
        if self._state == "answer":
            return text, ""
        text, self._held, thought = self._held + text, "", ""
        if self._state == "start":
            start = text.lstrip()
            if start.startswith(_OPEN):
                self._state, text = "thinking", start[len(_OPEN) :]
            elif _OPEN.startswith(start):
                self._blank.append(text.removesuffix(start))
                self._held = start
                return "", ""
            else:
                self._state = "answer"
                return "".join(self._blank) + text, ""
        if self._state == "thinking":
            thought, closed, text = text.partition(_CLOSE)
            if not closed:
                tag = thought.rfind("<")
                if tag >= 0 and _CLOSE.startswith(thought[tag:]):
                    thought, self._held = thought[:tag], thought[tag:]
                return "", thought
        text = text.lstrip()
        self._state = "answer" if text else "gap"
        return text, thought

    def flush(self) -> tuple[str, str]:
        """What was held back, now that no tag can follow."""
        return ("".join(self._blank) + self._held, "") if self._state == "start" else ("", self._held)
