"""Fits a user's JSON Schema to each provider's structured-output mode, on copies. The loop does the checking."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, TypeVar

import msgspec

Schema = dict[str, Any]
T = TypeVar("T")

_NAMED = ("properties", "$defs", "definitions")
_SHAPE = {*_NAMED, "$ref", "additionalProperties", "anyOf", "const", "enum", "items", "required", "type"}
_NOTES = {"title", "description"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minItems", "maxItems"}
_STRICT_KEYWORDS = _SHAPE | _NOTES | _BOUNDS | {"pattern"}
_CLOSED_KEYWORDS = _SHAPE | _NOTES
_TYPED = {"type", "$ref", "anyOf", "enum", "const"}
# Without one of these a schema would describe another shape, whereas without a bound it is only looser.
_RESHAPING = {"oneOf", "allOf", "prefixItems", "patternProperties", "if"}


def _remembered(fit: Callable[[Schema], T]) -> Callable[[Schema], T]:
    """Give `fit` a copy, and only once for each schema, since a job sends the same one with every row."""
    by_text = lru_cache(maxsize=64)(lambda text: fit(msgspec.json.decode(text)))
    return lambda schema: by_text(msgspec.json.encode(schema))


@_remembered
def openai_format(schema: Schema) -> Schema:
    """The name, schema and strictness that both OpenAI formats take. Strict mode refuses schemas outside its subset."""
    strict = schema.get("type") == "object" and "anyOf" not in schema and all(map(_is_strict, _walk(schema)))
    return {"name": "output", "schema": schema, "strict": strict}


@_remembered
def closed(schema: Schema) -> Schema | None:
    """`schema` as Anthropic takes it, with closed objects and its bounds moved into descriptions, if it can be so."""
    if not all(map(_can_close, _walk(schema))) or _is_recursive(schema):
        return None
    for node in _walk(schema):
        extra = {key: node.pop(key) for key in list(node) if key not in _CLOSED_KEYWORDS}
        if bounds := {key: value for key, value in extra.items() if not key.startswith("$")}:
            node["description"] = f"{node.get('description', '')} {msgspec.json.encode(bounds).decode()}".lstrip()
        if _is_object(node):
            node["additionalProperties"] = False
    return schema


def instruction(schema: Schema) -> str:
    """Asks in words, for a provider that cannot be given the schema itself."""
    return f"Answer with JSON alone, matching this JSON Schema: {msgspec.json.encode(schema).decode()}"


def _walk(node: Any) -> Iterator[Any]:
    yield node
    if isinstance(node, dict):
        for key in _NAMED:
            for child in node.get(key, {}).values():
                yield from _walk(child)
        for child in node.get("anyOf", ()):
            yield from _walk(child)
        if "items" in node:
            yield from _walk(node["items"])


def _is_object(node: Schema) -> bool:
    kind = node.get("type")
    return "properties" in node or kind == "object" or (isinstance(kind, list) and "object" in kind)


def _is_strict(node: Any) -> bool:
    if not isinstance(node, dict) or not node.keys() <= _STRICT_KEYWORDS:
        return False
    if "$ref" in node:
        return len(node) == 1
    if _is_object(node):
        all_required = set(node.get("required", ())) == set(node.get("properties", ()))
        return all_required and node.get("additionalProperties") is False
    return "anyOf" in node or ("type" in node and (node["type"] != "array" or "items" in node))


def _can_close(node: Any) -> bool:
    if not isinstance(node, dict) or node.keys() & _RESHAPING or not node.keys() & _TYPED:
        return False
    if "anyOf" in node:
        return not node.keys() & {"type", "properties"}
    if any(isinstance(value, dict | list) for value in (node.get("const"), *node.get("enum", ()))):
        return False
    if not _is_object(node):
        return True
    declared = node.get("properties", {})
    return node.get("additionalProperties", not declared) is False and set(node.get("required", ())) <= set(declared)


def _is_recursive(schema: Schema) -> bool:
    named = {f"#/{key}/{name}": node for key in _NAMED[1:] for name, node in schema.get(key, {}).items()}
    uses = {name: {n["$ref"] for n in _walk(node) if "$ref" in n} for name, node in {"#": schema, **named}.items()}
    # Peel off the definitions that use no other. Whatever stays is in a cycle, or points somewhere else.
    while leaves := {name for name, used in uses.items() if not used}:
        uses = {name: used - leaves for name, used in uses.items() if used}
    return bool(uses)
