"""What a reader learns about an input as a whole: its columns, and from its first rows whether to refuse it."""

import re
from collections.abc import Iterable

from msgspec import Struct

from streamflow.jobs.rows import InputError, Prompt

UNUSABLE = "unusable_row"
"""The code of a row's error when the fault may well be that of the whole input."""

OPENING_ROWS = 100

PROMPT, SYSTEM, CONVERSATION = "the prompt", "the system prompt", "the conversation"
"""Some of the roles that a column may have."""

# Scripts from Thai onward put no spaces between words, so that a whole sentence would look like one.
_ONE_WORD = re.compile(r"[!-\u0dff]{1,30}")


class Columns(Struct):
    """The columns of an input, which a job keeps in its journal so that a table of its results can have them too.

    `headings` has each column's key in a row, in order, with its spelling in the input, which may be empty. `roles` has
    the column that holds the `PROMPT`, and so on. `schemas` are Arrow's, serialised, for inputs that have types.
    """

    headings: dict[str, str] = {}
    roles: dict[str, str] = {}
    schemas: list[bytes] = []
    formats: set[str] = set()

    def add(self, keys: Iterable[str], headings: Iterable[str]) -> None:
        for key, heading in zip(keys, headings, strict=True):
            self.headings.setdefault(key, heading)

    def add_role(self, role: str, key: str) -> None:
        self.roles.setdefault(role, key)

    def add_schema(self, schema: bytes) -> None:
        if schema not in self.schemas:
            self.schemas.append(schema)

    def add_format(self, name: str) -> None:
        self.formats.add(name)


class FirstRowsCheck:
    """Refuses an input whose first rows are ambiguous, or all of the wrong kind: the fault is then not theirs."""

    def __init__(self) -> None:
        self.passed = False
        """Whether a row has come that is not unusable."""
        self._unusable: list[InputError] = []
        self._ambiguous: InputError | None = None
        self._released = False
        self._systems: list[str] | None = []  # None once they have been judged
        self._system_place = ""

    def see(self, prompt: Prompt) -> None:
        if prompt.error is None or prompt.error.code != UNUSABLE:
            self.passed = True
            return
        self._unusable.append(prompt.error)
        if len(self._unusable) == OPENING_ROWS:
            self.end()

    def see_ambiguous(self, error: InputError) -> None:
        self._ambiguous = self._ambiguous or error

    def see_system(self, text: str, source: str, line: int) -> None:
        """Note a value of a `system` column that no option has named."""
        if self._systems is not None:
            self._systems.append(text.strip())
            self._system_place = self._system_place or f"{source}:{line}"

    def release(self) -> None:
        """Call this before handing rows on. It raises if they must not be. A later ambiguous row fails alone."""
        if self._ambiguous and not self._released:
            raise InputError(str(self._ambiguous))
        self._released = True
        if systems := self._systems:
            self._systems = None
            if 2 * len(words := list(filter(_ONE_WORD.fullmatch, systems))) > len(systems):
                raise InputError(
                    f"{self._system_place}: the column 'system' holds single words ({listed(sorted(set(words))[:3])}), "
                    "which may be no system prompts; keep it as a plain column with --system-field '', "
                    "or send it with --system-field system"
                )

    def end(self) -> None:
        self.release()
        if self._unusable and not self.passed:
            raise InputError(str(self._unusable[0]))


def listed(names: Iterable[str]) -> str:
    """Names for a message, quoted and cut to a readable length."""
    shown = [repr(name[:60]) for name in names]
    return ", ".join(shown[:40] + ["..."] * (len(shown) > 40)) or "none"
