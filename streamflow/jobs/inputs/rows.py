"""From one row, in whatever format it came, to a checked `Prompt`."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from streamflow.errors import ConfigError
from streamflow.jobs.inputs.content import (
    ImageFolder,
    inline_images,
    is_list_of,
    kind_of,
    to_images,
    to_messages,
    to_turns,
)
from streamflow.jobs.inputs.options import DEPTH_LIMIT, LINE_LIMIT, TOO_DEEP, TOO_LONG, InputOptions
from streamflow.jobs.prompt import InputError, Prompt
from streamflow.llm.messages import Content, Message, Record, SystemMessage, TextPart, UserMessage, text_of
from streamflow.llm.templates import TemplateError, compile_template, template_fields

# The code of a row's error when the fault may well be that of the whole input.
UNUSABLE = "unusable_row"

_NESTED = frozenset({dict, list})
# By these a line of a job's errors file is known.
_ERROR_KEYS = {"index", "line", "status", "code", "prompt"}


class UnusableError(ValueError):
    """The row has nothing from which to make a prompt."""


class PromptMaker:
    """Makes the prompts of one source. A bad row gives a prompt with an `error`; nothing is raised for it."""

    def __init__(self, options: InputOptions, source: str, folder: Path = Path()) -> None:
        self.options = options
        self.source = _printable(source)
        self.images = ImageFolder(folder)
        self._field = options.prompt_field
        template = _template_text(options)
        self._render = None if template is None else compile_template(template)
        self.wanted = {self._field} if template is None else template_fields(template)
        """The columns that prompts are made of."""
        if not self.wanted and not options.follow_up:
            raise ConfigError(
                "the template uses no column, so all prompts would be the same: "
                "write a column as {{ name }}, or name a file with --template-file"
            )
        # A column that prompts are made of has no second meaning, whatever its name.
        self._system, self.image_field = (
            name if name and name not in self.wanted else None for name in (options.system_field, options.image_field)
        )
        self._special = frozenset(filter(None, ("messages", "metadata", self._system, self.image_field)))
        self._spellings = {_fold(name): name for name in (*self._special, *sorted(self.wanted))}
        self._last_keys: tuple[str, ...] = ()
        self._last_names: list[str] = []

    def respell(self, names: Iterable[str]) -> list[str]:
        """Column names, with those that matter here spelled as expected: `Prompt ` becomes `prompt`."""
        respelled = list(names)
        absent = {folded: name for folded, name in self._spellings.items() if name not in respelled}
        for place, name in enumerate(respelled):
            if name not in self.wanted:
                respelled[place] = absent.pop(_fold(name), name)
        return respelled

    def failed(self, line: int, reason: object, metadata: dict[str, Any] | None = None) -> Prompt:
        """The prompt that keeps the place of a bad row."""
        code = UNUSABLE if isinstance(reason, UnusableError) else None
        error = InputError(_printable(f"{self.source}:{line}: {reason}"), code=code)
        return Prompt(metadata=metadata or {}, source=self.source, line=line, error=error)

    def from_json(self, row: Any, line: int, size: int = 0) -> Prompt:
        """The prompt of a row that holds only JSON's types. The row may be changed, and kept.

        `size` is the length of the JSON, if it came from any. A short row cannot be deep, so it is not searched.
        """
        if type(row) is str:
            row = {self._field: row}
        elif type(row) is not dict:
            return self.failed(line, UnusableError(f"a row must be an object or text, not {kind_of(row)}"))
        if size > 2 * DEPTH_LIMIT and not _NESTED.isdisjoint(map(type, row.values())) and _is_too_deep(row):
            return self.failed(line, TOO_DEEP)
        # Most rows are a plain question with other columns, or with metadata, and need nothing more.
        text = row.get(self._field)
        if type(text) is str and self._render is None and text and not text.isspace():
            if self._special.isdisjoint(row):
                del row[self._field]
                return Prompt((text,), row, (), None, self.source, line)
            if len(row) == 2 and type(metadata := row.get("metadata")) is dict:
                return Prompt((text,), metadata, (), None, self.source, line)
        if not row.keys() >= self.wanted:
            if (keys := tuple(row)) != self._last_keys:  # most rows have the keys of the one before
                self._last_keys, self._last_names = keys, self.respell(keys)
            row = dict(zip(self._last_names, row.values(), strict=True))
        try:
            return self._build(row, line)
        except (ValueError, msgspec.ValidationError) as error:
            return self.failed(line, error, _metadata(row))

    def from_python(self, value: object, line: int) -> Prompt:
        """The prompt of any value, which is checked as the JSON that it would be written as, and left untouched."""
        if isinstance(value, Prompt):
            return self._from_prompt(value, line)
        try:
            if type(value) is dict and (images := value.get(self.image_field)) is not None:
                value = {**value, self.image_field: inline_images(images)}
            elif isinstance(value, bytes):
                raise TypeError("a prompt must be text, not bytes")
            data = _encode(value)
            if len(data) > LINE_LIMIT:
                raise ValueError(TOO_LONG)
            row = msgspec.json.decode(data)
        except UnicodeError:
            return self.failed(line, "the text holds half of a surrogate pair, which is no character")
        except RecursionError:
            return self.failed(line, TOO_DEEP)
        except (TypeError, ValueError, OverflowError, msgspec.MsgspecError) as error:
            return self.failed(line, error)
        return self.from_json(row, line, len(data))

    def _from_prompt(self, given: Prompt, line: int) -> Prompt:
        if given.error is not None:
            return given
        row: dict[str, Any] = {"metadata": given.metadata}
        if given.messages:
            row["messages"] = given.messages
        if given.turns or not given.messages:
            single = isinstance(given.turns, tuple) and len(given.turns) == 1
            row[self._field] = given.turns[0] if single else given.turns
        if given.system is not None:
            row[self.options.system_field] = given.system
        prompt = self.from_python(row, line)
        if given.source == Prompt().source:
            return prompt
        return msgspec.structs.replace(prompt, source=_printable(given.source), line=given.line)

    def _build(self, columns: dict[str, Any], line: int) -> Prompt:
        rest = dict(columns)
        messages = to_messages(rest.pop("messages"), self.images) if type(rest.get("messages")) is list else []
        system = rest.pop(self._system, None) if self._system else None
        images = rest.pop(self.image_field, None) if self.image_field else None
        if system is not None and type(system) is not str:
            raise ValueError(f"{self._system!r} must be text, not {kind_of(system)}")
        earlier: dict[str, str] = {}
        if self._render is None:
            turns = self._take_prompt(rest, messages, columns)
        else:
            earlier = _last_exchange(messages)
            turns = to_turns(self._fill(columns, earlier), self.images)
            if not self.options.follow_up:
                messages = []
        if messages and isinstance(first := messages[0], SystemMessage):
            system, messages = system or first.content, messages[1:]
        turns = turns or _take_question(messages)
        if images:
            if not turns:
                raise ValueError("images need a prompt to go with")
            parts = (TextPart(turns[0]),) if isinstance(turns[0], str) else turns[0]
            turns = ((*parts, *to_images(images, self.images)), *turns[1:])
        metadata = _metadata(rest)
        if earlier and not self.options.follow_up:
            metadata = earlier | metadata
        return Prompt(turns, metadata, tuple(messages), system or None, self.source, line)

    def _take_prompt(
        self, rest: dict[str, Any], messages: list[Message], columns: Iterable[str]
    ) -> tuple[Content, ...]:
        """Remove the prompt column from `rest`, and return its turns. A conversation in it joins `messages` instead."""
        if messages and rest.keys() >= _ERROR_KEYS:
            raise UnusableError(
                "this is a row of a job's errors file: run that job with --retry-failed, "
                "or ask its questions anew with --template '{{ prompt }}'"
            )
        if not messages and self._field not in rest:
            lists = [name for name, value in rest.items() if type(value) is list]
            wrapped = f"; or if {lists[0][:60]!r} lists the rows, save that array alone" if lists else ""
            raise UnusableError(self.no_column(columns) + wrapped)
        value = rest.pop(self._field, None)
        if is_list_of(value, "role"):
            messages += to_messages(value, self.images)
            return ()
        return () if messages and value is None else to_turns(value, self.images)

    def _fill(self, columns: dict[str, Any], earlier: dict[str, str]) -> str:
        assert self._render is not None
        values = {"row": columns, **earlier, **columns}
        # A chained row holds the columns of each job before it one `input` further down.
        inner = columns.get("metadata")
        while type(inner) is dict:
            values, inner = inner | values, inner.get("input")
        try:
            return self._render(values)
        except TemplateError as error:
            if self.wanted <= values.keys():
                raise ValueError(error) from None
            raise UnusableError(f"{error}; the row has {listed(name for name in values if name != 'row')}") from None

    def no_column(self, columns: Iterable[str]) -> str:
        """Say that prompts cannot be made of `columns`, and what to do."""
        if self._render is not None:
            return f"the template needs {listed(sorted(self.wanted))}, but the columns are {listed(columns)}"
        return f"there is no {self._field!r} among the columns ({listed(columns)}); use --prompt-field or --template"


def to_prompt(value: object, source: str = "<prompt>", line: int = 1) -> Prompt:
    """Check a string, dict or `Prompt` as a row of a job's input is checked. Raises `InputError`."""
    prompt = PromptMaker(InputOptions(), source).from_python(value, line)
    if prompt.error is not None:
        raise prompt.error
    return prompt


def _fold(name: str) -> str:
    """A column's name, without what people vary."""
    return "_".join(name.casefold().split())


def _is_too_deep(row: dict[str, Any]) -> bool:
    level: list[Any] = [row]
    for _ in range(DEPTH_LIMIT):
        contents = (outer.values() if type(outer) is dict else outer for outer in level)
        if not (level := [inner for values in contents for inner in values if type(inner) in _NESTED]):
            return False
    return True


def _take_question(messages: list[Message]) -> tuple[Content, ...]:
    """Remove a closing user message, as the turn to ask. After a tool's result the model goes on unasked."""
    if messages and isinstance(last := messages[-1], UserMessage):
        messages.pop()
        return (last.content,)
    if messages and messages[-1].role == "tool":
        return ()
    raise UnusableError(
        "the conversation ends with no question, so there is nothing new to ask: "
        'put a "prompt" beside "messages", or use --template'
    )


def _last_exchange(messages: list[Message]) -> dict[str, str]:
    asked = [message.content for message in messages if isinstance(message, UserMessage)]
    exchange = {"prompt": text_of(asked[-1])} if asked else {}
    if messages and messages[-1].role == "assistant":
        exchange["answer"] = Record(tuple(messages)).answer
    return exchange


def _metadata(row: dict[str, Any]) -> dict[str, Any]:
    """The row's other keys joined to its `metadata`, which stays a key of its own where joining would lose a value."""
    if "metadata" not in row:
        return row
    others = dict(row)
    given = others.pop("metadata")
    if given is None:
        return others
    if type(given) is dict and all(given.get(key, value) == value for key, value in others.items()):
        return given | others
    return row


def _template_text(options: InputOptions) -> str | None:
    if options.template_file is None:
        return options.template
    try:
        return Path(options.template_file).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"the template file {options.template_file} cannot be read as UTF-8: {error}") from None


def listed(names: Iterable[str]) -> str:
    """Names for a message, quoted and cut to a readable length."""
    shown = [repr(name[:60]) for name in names]
    return ", ".join(shown[:40] + ["..."] * (len(shown) > 40)) or "none"


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _to_builtin(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str):
        return str.__str__(value)
    if hasattr(value, "isoformat"):  # pandas' timestamps
        return value.isoformat()
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return value.tolist()
    raise TypeError(f"a value of type {type(value).__name__} cannot be written as JSON")


_encode = msgspec.json.Encoder(enc_hook=_to_builtin).encode
