"""A JSON Schema of any draft, rewritten as the plain draft 7 that fastjsonschema enforces faithfully.

The rewrite holds constraints only, and its references are resolved here, so the library has nothing to ignore or fetch.
"""

import re
import sys
import unicodedata
from functools import cache
from itertools import groupby
from typing import Annotated, Any
from urllib.parse import unquote

import msgspec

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
