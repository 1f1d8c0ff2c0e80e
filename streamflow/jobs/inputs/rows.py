"""From one row, in whatever format it came, to a checked `Prompt`."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import date, time
from itertools import count, repeat
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from streamflow.errors import ConfigError
from streamflow.jobs.inputs import fields
from streamflow.jobs.inputs.fields import (
    CONVERSATION_COLUMNS,
    ImageFolder,
    UnusableError,
    is_conversation,
    is_list_of,
    kind_of,
    to_messages,
    to_turns,
)
from streamflow.jobs.inputs.opening import CONVERSATION, PROMPT, SYSTEM, UNUSABLE, Columns, FirstRowsCheck, listed
from streamflow.jobs.inputs.options import DEPTH_LIMIT, LINE_LIMIT, TOO_DEEP, TOO_LONG, InputOptions
from streamflow.jobs.rows import InputError, Prompt, date_cell, pack_cells
from streamflow.llm.messages import Content, Message, SystemMessage, TextPart
from streamflow.llm.templates import TemplateError, compile_template, template_fields

_NESTED = frozenset({dict, list})
_SCALARS = frozenset({str, int, float, bool, type(None)})
_NOT_JSON = (TypeError, ValueError, OverflowError, msgspec.MsgspecError)
# By these a line of a job's errors file is known.
_ERROR_KEYS = {"index", "line", "status", "code", "prompt"}


class _AmbiguousError(UnusableError):
    """The row can be read in more than one way."""


class PromptMaker:
    """Makes the prompts of one reading of an input. A bad row gives a prompt with an `error`; nothing is raised for it.

    `needs_prompt` and `keep_cells` are those of `read_prompts`.
    """

    def __init__(self, options: InputOptions, source: str, needs_prompt: bool = True, keep_cells: bool = False) -> None:
        self.options, self.keep_cells = options, keep_cells
        self.columns, self.opening = Columns(), FirstRowsCheck()
        self.begin(source, ImageFolder(Path()))
        self._field = options.prompt_field
        template = options.template_text()
        self._render = None if template is None else compile_template(template)
        self.wanted = {self._field} if template is None else template_fields(template)
        """The columns that prompts are made of."""
        if not self.wanted and not options.follow_up:
            raise ConfigError(
                "the template uses no column, so all prompts would be the same: "
                "write a column as {{ name }}, or name a file with --template-file"
            )
        self._unguided = template is None and self._field == "prompt"  # no option says where the prompt is
        self.needs_prompt = needs_prompt or not self._unguided
        # A column that prompts are made of has no second meaning, whatever its name.
        self._system, self.image_field, self._tools, self._parameters = (
            name if name and name not in self.wanted else ""
            for name in (options.system_column, options.image_field, options.tools_field, options.parameters_field)
        )
        respelled = filter(None, ("messages", "metadata", self._system, self.image_field, self._parameters))
        self._spellings = {_fold(name): name for name in (*respelled, *sorted(self.wanted))}
        self._special = {*self._spellings.values(), self._tools} - self.wanted
        self._plain_rows = template is None and not options.regenerate and not self._parameters
        self._last_keys: tuple[str, ...] = ()
        self._last_names: list[str] = []

    def begin(self, source: str, images: ImageFolder) -> None:
        """Go on to the rows of another file."""
        self.source, self._images = _printable(source), images
        self._first = True  # its first rows go the long way, which notes their columns

    def serves(self, names: Collection[str]) -> bool:
        """Whether prompts can be made of columns with these names, once respelled."""
        return not self.wanted.isdisjoint(names) or (self._unguided and len(names) > 1 and fields.is_alpaca(names))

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
        if isinstance(reason, _AmbiguousError):
            self.opening.see_ambiguous(error)
        return Prompt(metadata=metadata or {}, source=self.source, line=line, error=error)

    def from_json(self, row: Any, line: int, size: int = 0, exact: Sequence[Any] | None = None) -> Prompt:
        """The prompt of a row that holds only JSON's types. The row may be changed, and kept.

        `size` is the length of its JSON, or only of the brackets. A short row cannot be deep, so it is not searched.
        `exact` are the row's values as the input has them, if those of `row` have lost something.
        """
        if type(row) is str:
            row = {self._field: row}
        elif type(row) is not dict:
            return self.failed(line, UnusableError(f"a row must be an object or text, not {kind_of(row)}"))
        if size > 2 * DEPTH_LIMIT and not _NESTED.isdisjoint(map(type, row.values())) and _is_too_deep(row):
            return self.failed(line, TOO_DEEP)
        # Most rows are a plain question with other columns, or with metadata, and need nothing more.
        text = row.get(self._field)
        if type(text) is str and self._plain_rows and text and not (text.isspace() or self._first):
            cells = _pack(row, exact) if self.keep_cells else None
            if self._special.isdisjoint(row):
                del row[self._field]
                return Prompt((text,), row, (), None, self.source, line, None, (), None, cells)
            if len(row) == 2 and type(metadata := row.get("metadata")) is dict:
                return Prompt((text,), metadata, (), None, self.source, line, None, (), None, cells)
        row = self._respelled(row)
        cells = _pack(row, exact) if self.keep_cells else None
        try:
            prompt = self._build(row, line, cells)
        except (ValueError, msgspec.MsgspecError) as error:
            return replace(self.failed(line, error, _metadata(row)), cells=cells)
        self._first = False
        return prompt

    def from_python(self, value: object, line: int) -> Prompt:
        """The prompt of any value, which is checked as the JSON that it would be written as, and left untouched."""
        try:
            if isinstance(value, Prompt):
                return value if value.error else self._from_prompt(value, line)
            row, size = self._to_json(value)
        except UnicodeError:
            return self.failed(line, "the text holds half of a surrogate pair, which is no character")
        except RecursionError:
            return self.failed(line, TOO_DEEP)
        except _NOT_JSON as error:
            return self.failed(line, error)
        if self.keep_cells and type(value) is dict and len(value) == len(row):
            return self.from_json(row, line, size, list(map(_exact, value.values())))
        return self.from_json(row, line, size)

    def from_columns(self, keys: list[str], columns: list[list[Any]], line: int) -> Iterator[Prompt]:
        """What `from_python` gives for each of the rows from `line` on. It is quicker to convert them all at once."""
        try:
            converted, size = (None, 0) if self.image_field in keys else self._to_json(columns)
        except (*_NOT_JSON, RecursionError):
            converted = None
        if converted is None:  # each row's images are inlined, and a bad row fails alone
            for number, values in enumerate(zip(*columns, strict=True), line):
                yield self.from_python(dict(zip(keys, values, strict=True)), number)
            return
        exact = zip(*map(_exact_column, columns), strict=True) if self.keep_cells else repeat(None)
        for number, values, cells in zip(count(line), zip(*converted, strict=True), exact):
            yield self.from_json(dict(zip(keys, values, strict=True)), number, size, cells)

    def no_column(self, columns: Iterable[str]) -> str:
        """Say that prompts cannot be made of `columns`, and what to do."""
        if self._render is not None:
            return f"the template needs {listed(sorted(self.wanted))}, but the columns are {listed(columns)}"
        return f"there is no {self._field!r} among the columns ({listed(columns)}); use --prompt-field or --template"

    def describe(self) -> str:
        """Which columns the rows so far have given what, and which are only passed on."""
        if self.columns.formats == {"text"}:
            return "each line is a prompt" if self._render is None else "each line fills the template"
        headings, roles = dict(self.columns.headings), dict(self.columns.roles)  # the reader's thread may add to them
        uses = [f"{role} from {headings.get(key, key)!r}" for role, key in roles.items()]
        used = set(roles.values())
        if self._render is not None:
            uses.insert(0, f"the template takes {listed(sorted(self.wanted - {'row'}))}")
            used |= self.wanted
        if others := [heading for key, heading in headings.items() if heading and key not in used]:
            uses.append(f"passed on: {listed(others)}")
        return "; ".join(uses)

    def _to_json(self, value: object) -> tuple[Any, int]:
        """`value` in JSON's types, and the number of its brackets."""
        if type(value) is dict and self.image_field and (images := value.get(self.image_field)) is not None:
            value = {**value, self.image_field: fields.inline_images(images)}
        elif isinstance(value, bytes):
            raise TypeError("a prompt must be text, not bytes")
        data = _encode(value)
        if len(data) > LINE_LIMIT:
            raise ValueError(TOO_LONG)
        return msgspec.json.decode(data), 2 * (data.count(b"{") + data.count(b"["))

    def _from_prompt(self, given: Prompt, line: int) -> Prompt:
        row: dict[str, Any] = {"metadata": given.metadata}
        if given.messages:
            row["messages"] = given.messages
        if given.turns or (self.needs_prompt and not given.messages):
            single = isinstance(given.turns, tuple) and len(given.turns) == 1
            row[self._field] = given.turns[0] if single else given.turns
        row, _ = self._to_json(row)
        if _is_too_deep(row):
            raise ValueError(TOO_DEEP)
        prompt = self._build(row, line, given.cells, may_repeat=True)
        own, _ = self._to_json([given.system, given.tools, given.parameters])
        system = msgspec.convert(own[0], str | None) or prompt.system
        prompt = replace(prompt, system=system, tools=fields.to_tools(own[1]), parameters=fields.to_parameters(own[2]))
        if given.source == Prompt().source:
            return prompt
        return replace(prompt, source=_printable(given.source), line=given.line)

    def _respelled(self, row: dict[str, Any]) -> dict[str, Any]:
        if row.keys() >= self.wanted:
            if self._first:
                self.columns.add(row, row)
            return row
        if (keys := tuple(row)) != self._last_keys:  # most rows have the keys of the one before
            self._last_keys, self._last_names = keys, self.respell(keys)
        if self._first:
            self.columns.add(self._last_names, keys)
        return dict(zip(self._last_names, row.values(), strict=True))

    def _build(self, columns: dict[str, Any], line: int, cells: bytes | None, may_repeat: bool = False) -> Prompt:
        rest, parameters = dict(columns), None
        if self._unguided and self._field not in rest and fields.is_batch_line(rest):
            self.columns.add_role("the request", "body")
            rest, parameters = fields.read_batch_line(rest)
        messages = self._take_messages(rest)
        system = self._take_system(rest, line) if self._system in rest and self._system else None
        images = self._take(rest, self.image_field, "images") if self.image_field in rest and self.image_field else None
        # A template that starts anew from a conversation leaves that conversation's tools with it.
        starts_anew = messages and self._render is not None and not self.options.follow_up
        has_tools = self._tools in rest and self._tools and not starts_anew
        if tools := fields.to_tools(rest[self._tools]) if has_tools else ():
            self._take(rest, self._tools, "tools")
        if self._parameters and (self._parameters in rest or self._first):
            parameters = fields.to_parameters(self._take(rest, self._parameters, "parameters"))
        earlier: dict[str, str] = {}
        if self._render is None:
            turns = self._take_prompt(rest, messages, columns, may_repeat)
        else:
            earlier = fields.last_exchange(messages) if messages else {}
            turns = to_turns(self._fill(columns, earlier), self._images)
            if not self.options.follow_up:
                messages = []
        if messages and isinstance(first := messages[0], SystemMessage):
            system, messages = system or first.content, messages[1:]
        turns = turns or self._take_questions(messages)
        if images and turns:
            parts = (TextPart(turns[0]),) if isinstance(turns[0], str) else turns[0]
            turns = ((*parts, *fields.to_images(images, self._images)), *turns[1:])
        elif images:
            if self.needs_prompt:
                raise ValueError("images need a prompt to go with")
            rest[self.image_field] = images
        metadata = _metadata(rest)
        if earlier and not self.options.follow_up:
            metadata = earlier | metadata
        return Prompt(
            turns, metadata, tuple(messages), system or None, self.source, line, None, tools, parameters, cells
        )

    def _take(self, rest: dict[str, Any], column: str, role: str) -> Any:
        """Remove a column that has a meaning from those that are only passed on."""
        if column not in rest:
            raise UnusableError(f"there is no {column!r} among the columns ({listed(self.columns.headings)})")
        self.columns.add_role(role, column)
        return rest.pop(column)

    def _take_messages(self, rest: dict[str, Any]) -> list[Message]:
        if type(rest.get("messages")) is list:
            return to_messages(self._take(rest, "messages", CONVERSATION), self._images)
        # Under another name, a conversation is a plain column of a row that has all that it needs.
        if self.options.regenerate or self.options.follow_up or not rest.keys() >= self.wanted:
            for name in CONVERSATION_COLUMNS:
                if name in rest and name not in self.wanted and is_conversation(rest[name]):
                    return to_messages(self._take(rest, name, CONVERSATION), self._images)
        return []

    def _take_system(self, rest: dict[str, Any], line: int) -> str | None:
        system: str | None = self._take(rest, self._system, SYSTEM)
        if system is not None and type(system) is not str:
            raise ValueError(f"{self._system!r} must be text, not {kind_of(system)}")
        if system and self.options.system_field is None:
            self.opening.see_system(system, self.source, line)
        return system

    def _take_prompt(
        self, rest: dict[str, Any], messages: list[Message], columns: dict[str, Any], may_repeat: bool
    ) -> tuple[Content, ...]:
        """Remove the prompt column from `rest`, and return its turns. A conversation in it joins `messages` instead."""
        if messages and rest.keys() >= _ERROR_KEYS:
            raise UnusableError(
                "this is a row of a job's errors file: run that job with --retry-failed, "
                "or ask its questions anew with --template '{{ prompt }}'"
            )
        if messages and (self.options.regenerate or self._field not in rest):
            return ()
        if self._field in rest:
            value = self._take(rest, self._field, PROMPT)
        elif self._unguided and fields.is_alpaca(rest):
            for name in rest:
                if self._first and name.lower() in ("instruction", "input"):
                    self.columns.add_role(f"the {name.lower()}", name)
            messages[:], value = fields.read_alpaca(rest)
            may_repeat = True
        elif self.needs_prompt:
            raise UnusableError(self.no_column(columns) + _hint(rest))
        else:
            return ()
        if messages and not may_repeat and fields.repeats_first_turn(value, messages):
            raise _AmbiguousError(
                f"{self._field!r} repeats the first user turn of the row's conversation. Answer the conversation anew "
                "with --regenerate last or --regenerate all, ask the prompt alone with --template '{{ prompt }}', or "
                "add --follow-up to that to ask it once more at the end"
            )
        if is_conversation(value):
            messages += to_messages(value, self._images)
            return ()
        return () if messages and value is None else to_turns(value, self._images)

    def _take_questions(self, messages: list[Message]) -> tuple[Content, ...]:
        """Remove from a conversation the turns to ask, and the answers that they replace."""
        if turns := fields.take_turns(messages, self.options.regenerate):
            return turns
        if not self.needs_prompt or (messages and messages[-1].role == "tool"):  # the model goes on unasked
            return ()
        raise UnusableError(
            "the conversation ends with no question, so there is nothing new to ask: answer it anew with "
            '--regenerate last or --regenerate all, put a "prompt" beside "messages", or use --template'
        )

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


def to_prompt(value: object, source: str = "<prompt>", line: int = 1, *, needs_prompt: bool = True) -> Prompt:
    """Check a string, dict or `Prompt` as a row of a job's input is checked. Raises `InputError`."""
    prompt = PromptMaker(InputOptions(), source, needs_prompt).from_python(value, line)
    prompt.check()
    return prompt


def _hint(row: dict[str, Any]) -> str:
    """What the values of a row with no prompt suggest."""
    for name, value in row.items():
        if is_conversation(value) or (type(value) is list and value and all(type(turn) is str for turn in value)):
            return f"; if {name[:60]!r} holds the turns of a conversation, pass --prompt-field {name[:60]!r}"
        if is_list_of(value, None):
            return f"; if the file is one object and {name[:60]!r} lists its rows, pass --format json"
    if any(type(value) in (str, dict) for value in row.values()):
        return ""
    return ", but none of them holds text: this may be a trace of requests' sizes, without their prompts"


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


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _pack(row: dict[str, Any], exact: Sequence[Any] | None) -> bytes | None:
    try:
        return pack_cells(row if exact is None else dict(zip(row, exact, strict=True)))
    except OverflowError:  # an integer of more than 64 bits, which the record's JSON keeps
        return None


def _exact_column(values: list[Any]) -> list[Any]:
    return values if _SCALARS.issuperset(map(type, values)) else list(map(_exact, values))


def _exact(value: object) -> object:
    """A cell with the dates, bytes and infinities that JSON lacks. Only text keeps a timestamp's nanoseconds."""
    if isinstance(value, date | time) and getattr(value, "nanosecond", 0) == 0:
        return date_cell(value)
    return msgspec.to_builtins(value, builtin_types=(bytes,), enc_hook=_to_builtin)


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
