"""Users' schemas: a JSON Schema or a Python type, checked with no fetch, no mutation and every error reported.

A JSON Schema of any draft is first rewritten as the plain draft 7 that fastjsonschema enforces faithfully. The rewrite
holds constraints only, and its references are resolved here, so the library has nothing to ignore or fetch.
"""

import copyreg
import re
import sys
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, lru_cache, partial
from inspect import signature
from itertools import groupby
from typing import Annotated, Any, get_args
from urllib.parse import unquote

import msgspec

from streamflow.errors import ConfigError
from streamflow.options import Natural, Positive

_Type = Annotated[str, msgspec.Meta(pattern="^(null|boolean|object|array|number|string|integer)$")]
_Schemas = Annotated[list[Any], msgspec.Meta(min_length=1)]

_VALUES: dict[str, Any] = {
    "type": _Type | Annotated[list[_Type], msgspec.Meta(min_length=1)],
    "enum": list[Any],
    "const": Any,
    "format": str,
    "required": list[str],
    "uniqueItems": bool,
    "multipleOf": Annotated[int, msgspec.Meta(gt=0)] | Positive,
    **dict.fromkeys(("minimum", "maximum"), int | float),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), int | float | bool),
    **{bound + size: Natural for bound in ("min", "max") for size in ("Length", "Items", "Properties")},
}
_ONE_SCHEMA = {"not", "if", "then", "else", "contains", "propertyNames", "additionalProperties", "additionalItems"}
_DEPENDENCIES = {"dependencies", "dependentRequired", "dependentSchemas"}
# Each constraint that is not enforced, with the value at which it constrains nothing.
_UNSUPPORTED = {
    "unevaluatedProperties": True,
    "unevaluatedItems": True,
    "minContains": 1,
    "maxContains": None,
    "$dynamicRef": None,
    "$recursiveRef": None,
}
# The library nests a block of Python for each level, and Python allows 20. Deeper schemas become definitions.
_DEEPEST = 6
_PATTERN_PART = re.compile(r"\\[pPu]\{[^}]*\}|\\[pP]\w|\\k<\w+>|\\.|\(\?<(?![=!])|\[\^\]|\[(?:\\.|[^\]\\])*\]")
_SET_PART = re.compile(r"\\[pPu]\{[^}]*\}|\\[pP]\w|\\.|\$")
# What JavaScript's patterns, which schemas use, spell in another way than Python's.
_RESPELT = {"(?<": "(?P<", "[^]": r"[\s\S]", r"\z": r"\Z"}
_CATEGORIES = {"Letter": "L", "Mark": "M", "Number": "N", "Punctuation": "P", "Symbol": "S", "Separator": "Z"}
_CATEGORIES |= {"Uppercase_Letter": "Lu", "Lowercase_Letter": "Ll", "Decimal_Number": "Nd"}

_Validator = Callable[[Any, str], Sequence[Any]]
"""Takes a value and its name, and returns the library's errors."""

_MOST_PROBLEMS = 100
_LONGEST_PROBLEM = 1000  # characters; each problem with an enum lists all its values, and the model is sent them all
_BRANCH = "<choice>"
_FORMATS = {"uuid": r"^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\Z"}

_NAIVE_DATETIME = r"^\d{4}-\d{2}-\d{2}[T ]\d{2}:\d{2}(:\d{2}(\.\d+)?)?$"


class Rewrite:
    """`root` is the rewritten schema, and `definitions` what it refers to. Raises ValueError for a bad schema.

    `branches` are those of every anyOf and oneOf, whose `$comment` lists the keys of its own. `patterns` gives each
    rewritten pattern's original. With `partly`, a keyword that cannot be enforced is left out instead of refused.
    """

    def __init__(self, source: dict[str, Any], partly: bool = False) -> None:
        self._source, self._partly = source, partly
        self.patterns: dict[str, str] = {}
        self._defining: dict[int, Any] = {}
        self.definitions: dict[str, Any] = {}
        self.branches: dict[str, Any] = {}
        self._waiting: list[tuple[Any, str]] = []
        self._depth = 0
        self.root = self._schema(source, "#")
        while self._waiting:  # not by recursion, which a long chain of references would exhaust
            node, at = self._waiting.pop()
            self.definitions[f"d{id(node)}"] = self._schema(node, at)

    def _schema(self, node: Any, at: str) -> Any:
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict):
            raise ValueError(f"{at} must be a schema, which is an object or a boolean")
        if node is not self._source and "$id" in node and b'"$ref"' in msgspec.json.encode(node):
            raise ValueError(f"$ref under the nested $id at {at} is not supported; remove that $id")
        if self._depth == _DEEPEST:
            return self._defined(node, at)
        out: dict[str, Any] = {}
        self._depth += 1
        for key, value in node.items():
            try:
                self._keyword(out, key, value, f"{at}/{key}")
            except (msgspec.ValidationError, re.error) as error:
                if not self._partly:
                    raise ValueError(f"{at}/{key} is not valid: {error}") from None
            except ValueError:
                if not self._partly:
                    raise
        if "patternProperties" in node and "patternProperties" not in out:
            out.pop("additionalProperties", None)  # it would refuse the keys that the patterns allow
        self._depth -= 1
        if "prefixItems" in out:
            if isinstance(out.get("items"), list):
                raise ValueError(f"{at}/items must be one schema beside prefixItems")
            out["additionalItems"], out["items"] = out.get("items", True), out.pop("prefixItems")
        for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            # In draft 4 these are flags on the plain bound.
            if isinstance(out.get(exclusive), bool) and out.pop(exclusive) and bound in out:
                out[exclusive] = out.pop(bound)
        return out or True

    def _keyword(self, out: dict[str, Any], key: str, value: Any, at: str) -> None:
        def also(*schemas: Any) -> None:
            out.setdefault("allOf", []).extend(schemas)

        if key in _VALUES:
            whole = key.startswith(("min", "max")) and isinstance(value, float) and value.is_integer()
            out[key] = msgspec.convert(int(value) if whole else value, _VALUES[key])
        elif key in _ONE_SCHEMA or (key == "items" and not isinstance(value, list)):
            out[key] = self._schema(value, at)
        elif key in ("items", "prefixItems"):
            out[key] = self._each(value, at)
        elif key == "allOf":
            also(*self._each(value, at))
        elif key in ("anyOf", "oneOf"):
            schemas = self._each(value, at)
            branches = {f"b{n}": schema for n, schema in enumerate(schemas, len(self.branches))}
            also({key: schemas, "$comment": list(branches)})
            self.branches |= branches
        elif key == "pattern":
            out[key] = _pattern(msgspec.convert(value, str))
            self.patterns[out[key]] = value
        elif key in ("properties", "patternProperties"):
            members = msgspec.convert(value, dict[str, Any]).items()
            named = _pattern if key == "patternProperties" else str
            out[key] = {named(name): self._schema(item, f"{at}/{name}") for name, item in members}
        elif key in _DEPENDENCIES:
            for name, needs in msgspec.convert(value, dict[str, list[str] | dict[str, Any] | bool]).items():
                also({"dependencies": {name: needs if isinstance(needs, list) else self._schema(needs, at)}})
        elif key == "$ref":
            also(self._reference(msgspec.convert(value, str), at))
        elif key in _UNSUPPORTED and value != _UNSUPPORTED[key]:
            raise ValueError(f"{key} (at {at}) is not supported; say it with other keywords")

    def _each(self, schemas: Any, at: str) -> list[Any]:
        return [self._schema(item, f"{at}/{i}") for i, item in enumerate(msgspec.convert(schemas, _Schemas))]

    def _reference(self, ref: str, at: str) -> dict[str, str]:
        document, _, pointer = ref.partition("#")
        if document not in ("", self._source.get("$id")) or pointer[:1] not in ("", "/"):
            raise ValueError(f"$ref {ref!r} (at {at}) is not followed; put its target in $defs, as '#/$defs/NAME'")
        target: Any = self._source
        try:
            for part in unquote(pointer).split("/")[1:]:
                target = target[int(part) if isinstance(target, list) else part.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"$ref {ref!r} (at {at}) points to nothing") from None
        return self._defined(target, f"#{pointer}")

    def _defined(self, node: Any, at: str) -> dict[str, str]:
        """A reference to `node`, which is rewritten later, and only once."""
        if id(node) not in self._defining:
            self._defining[id(node)] = node  # held, so that no other takes its id
            self._waiting.append((node, at))
        return {"$ref": f"#/definitions/d{id(node)}"}


def _pattern(pattern: str) -> str:
    """A schema's regular expression in Python's syntax. Raises `re.error` if it has none."""
    translated = _PATTERN_PART.sub(_translated, pattern)
    re.compile(translated)
    return translated


def _translated(found: re.Match[str]) -> str:
    part = found[0]
    if part in _RESPELT:
        return _RESPELT[part]
    if part.startswith("["):
        return _SET_PART.sub(lambda inner: _in_set(inner[0]), part)
    if part.startswith(r"\k<"):
        return f"(?P={part[3:-1]})"
    return f"[{_in_set(part)}]" if part.startswith((r"\p", r"\P", r"\u{")) else part


def _in_set(part: str) -> str:
    if part.startswith(r"\u{"):
        return rf"\U{part[3:-1]:0>8}"
    if part.startswith((r"\p", r"\P")):
        return _category_ranges(part)
    return r"\$" if part == "$" else part  # the library takes every bare $ for an anchor, even in a character set


def _category_ranges(escape: str) -> str:
    r"""The inside of a character set for one of Unicode's general categories, such as \p{L}."""
    name = escape[2:].strip("{}").removeprefix("General_Category=").removeprefix("gc=")
    name, runs = _CATEGORIES.get(name, name), _category_runs()
    if not any(name in (category, category[0]) for category, _ in runs):
        raise re.error(rf"{escape} is not supported; use a general category such as \p{{L}}, or list the characters")
    return "".join(span for category, span in runs if category.startswith(name) == (escape[1] == "p"))


@cache
def _category_runs() -> list[tuple[str, str]]:
    """Each run of code points in one category, as a range of a character set."""
    runs, first = [], 0
    for category, members in groupby(map(unicodedata.category, map(chr, range(sys.maxunicode + 1)))):
        last = first + len(list(members)) - 1
        runs.append((category, rf"\U{first:08x}-\U{last:08x}"))
        first = last + 1
    return runs


class MismatchError(Exception):
    """A value is not what was asked for."""

    def __init__(self, *problems: str) -> None:
        self.problems = list(problems)


def parse_json(text: str, subject: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        raise MismatchError(f"{subject} must be valid JSON ({error})") from None


class _NoFetch(dict[str, Any]):
    """Claims every URL scheme, as the library fetches those that no handler claims, even from inside an enum."""

    def __contains__(self, scheme: object) -> bool:
        return True

    def __missing__(self, scheme: str) -> Any:
        raise ValueError("a $ref to another document is not followed")


class Schema:
    """A private copy of a JSON Schema, compiled when made. It can be pickled.

    `owner` names the schema if it is refused, and `subject` names the value in its problems. A keyword that cannot be
    enforced is refused, unless the schema need only be checked `partly`.
    """

    def __init__(self, source: Mapping[str, Any], owner: str, subject: str, *, partly: bool = False) -> None:
        self._subject = subject
        try:
            self.json: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(dict(source)))
            self._rewrite = Rewrite(self.json, partly)
            self.compile()
        except RecursionError:
            raise ConfigError(f"{owner} is nested too deeply; move its inner parts to $defs") from None
        except (ValueError, TypeError, SyntaxError) as error:
            raise ConfigError(f"{owner} cannot be used: {error}") from None

    def __getstate__(self) -> dict[str, Any]:
        generated_code = ("_validate", "_validate_branch")
        return {name: value for name, value in vars(self).items() if name not in generated_code}

    @property
    def passes_anything(self) -> bool:
        return self._rewrite.root is True

    def compile(self) -> None:
        """Do now what would otherwise be done by the first check after pickling."""
        _ = self._validate

    def check(self, value: Any) -> None:
        """Raise a `MismatchError` with all that is wrong with `value`."""
        try:
            if not (errors := self._validate(value, self._subject)):
                return
            problems = [_shortened(self._explain(error)) for error in errors[:_MOST_PROBLEMS]]
        except RecursionError:
            raise MismatchError(f"{self._subject} must be nested less deeply") from None
        if more := len(errors) - len(problems):
            problems.append(f"and {more} more problems")
        raise MismatchError(*problems)

    @cached_property
    def _validate(self) -> _Validator:
        return _compiled({"allOf": [self._rewrite.root], "definitions": self._rewrite.definitions})

    @cached_property
    def _validate_branch(self) -> _Validator:
        """Checks `{key: value}` against the branch with that key. One for each would compile all definitions again."""
        return _compiled({"properties": self._rewrite.branches, "definitions": self._rewrite.definitions})

    def _explain(self, error: Any, depth: int = 3) -> str:
        """The library says only that no branch of a choice fits, which gives a model nothing to mend."""
        if depth and error.rule in ("anyOf", "oneOf"):
            reasons = [self._why_not(branch, error, depth - 1) for branch in error.definition["$comment"]]
            if all(reasons):
                return ", or else ".join(reasons)
        if error.rule == "pattern":  # as it was written, since its translation may be thousands of characters
            return f"{error.name} must match pattern {self._rewrite.patterns[error.rule_definition]}"
        return str(error.message)

    def _why_not(self, branch: str, error: Any, depth: int) -> str:
        errors = self._validate_branch({branch: error.value}, _BRANCH)[:_MOST_PROBLEMS]
        return " and ".join(self._explain(inner, depth) for inner in errors).replace(f"{_BRANCH}.{branch}", error.name)


def _compiled(schema: dict[str, Any]) -> _Validator:
    return _compiled_text(msgspec.json.encode(schema))


@lru_cache(maxsize=256)  # compiling takes milliseconds, and a side call in each row brings the same schema
def _compiled_text(text: bytes) -> _Validator:
    import fastjsonschema

    schema = msgspec.json.decode(text)
    check = fastjsonschema.compile(schema, handlers=_NoFetch(), formats=_FORMATS, use_default=False, fast_fail=False)

    def validate(value: Any, name: str) -> Sequence[Any]:
        try:
            check(value, name_prefix=name)
        except fastjsonschema.JsonSchemaValuesException as invalid:
            return list(invalid.errors)
        return ()

    return validate


def _shortened(problem: str) -> str:
    return problem if len(problem) <= _LONGEST_PROBLEM else problem[:_LONGEST_PROBLEM] + "..."


def _reduce_meta(meta: msgspec.Meta) -> tuple[Any, ...]:
    """msgspec cannot pickle the constraints in an `Annotated` type, which a tool or a schema takes to Ray's workers."""
    return partial(msgspec.Meta, **{name: getattr(meta, name) for name in signature(msgspec.Meta).parameters}), ()


copyreg.pickle(msgspec.Meta, _reduce_meta)


class PythonType:
    """A type that msgspec or pydantic knows: its JSON Schema, and its values made from JSON. It can be pickled."""

    def __init__(self, annotation: Any, subject: str) -> None:
        self._annotation, self._subject = annotation, subject

    def __reduce__(self) -> tuple[Any, ...]:
        return PythonType, (self._annotation, self._subject)

    @cached_property
    def _pydantic(self) -> Any:
        if "pydantic" in sys.modules and _uses_pydantic(self._annotation):
            return sys.modules["pydantic"].TypeAdapter(self._annotation)
        return None

    def json_schema(self, owner: str) -> dict[str, Any]:
        try:
            schema: dict[str, Any] = (
                self._pydantic.json_schema(schema_generator=_pydantic_generator())
                if self._pydantic
                else msgspec.json.schema(self._annotation)
            )
        except (TypeError, NameError, RuntimeError) as error:
            raise ConfigError(f"{owner} has a type that JSON cannot hold, {self._annotation!r}: {error}") from None
        if ref := schema.pop("$ref", None):
            # Providers want an object's properties at the top, not behind a reference.
            name = ref.rpartition("/")[2]
            schema = schema["$defs"][name] | schema
            if msgspec.json.encode(ref) not in msgspec.json.encode(schema):
                del schema["$defs"][name]
            if not schema["$defs"]:
                del schema["$defs"]
        return schema

    def convert(self, value: Any) -> Any:
        """`value`, which meets the JSON Schema, as this type. The type's own checks may raise `MismatchError`."""
        if self._pydantic is None:
            try:
                return msgspec.convert(value, self._annotation, strict=False, str_keys=True)
            except msgspec.ValidationError as error:
                raise MismatchError(f"{self._subject}: {error}") from None
        try:
            return self._pydantic.validate_json(msgspec.json.encode(value))
        except sys.modules["pydantic"].ValidationError as error:
            places = ((".".join(map(str, (self._subject, *e["loc"]))), e["msg"]) for e in error.errors())
            raise MismatchError(*(f"{place}: {problem}" for place, problem in places)) from None


def _pydantic_generator() -> type:
    """Pydantic calls a `NaiveDatetime` a date-time, a format that must have the very time zone which it refuses."""
    from pydantic.json_schema import GenerateJsonSchema

    class Generator(GenerateJsonSchema):
        def datetime_schema(self, schema: Any) -> dict[str, Any]:
            if schema.get("tz_constraint") == "naive":
                return {"type": "string", "pattern": _NAIVE_DATETIME}
            return super().datetime_schema(schema)

    return Generator


def _uses_pydantic(annotation: Any) -> bool:
    return (
        hasattr(annotation, "__get_pydantic_core_schema__")
        or hasattr(annotation, "__pydantic_core_schema__")
        or type(annotation).__module__.startswith(("pydantic", "annotated_types"))
        or any(map(_uses_pydantic, get_args(annotation)))
    )
