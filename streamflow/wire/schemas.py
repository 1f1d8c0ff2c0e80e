"""Fits a user's JSON Schema to what each provider takes. The loop checks answers against the original."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

Schema = dict[str, Any]

_DEFINITIONS = ("$defs", "definitions")
_NAMED = ("properties", "patternProperties", *_DEFINITIONS)
_CHOICES = ("anyOf", "oneOf", "allOf")
_INNER = (*_CHOICES, "items", "prefixItems", "additionalProperties", "not", "if", "then", "else", "contains")
_SHAPE = {"properties", *_DEFINITIONS, "$ref", "additionalProperties", "anyOf", "const", "enum", "items", "required"}
_CLOSED_KEYWORDS = _SHAPE | {"type", "title", "description"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minItems", "maxItems"}
_STRICT_KEYWORDS = _CLOSED_KEYWORDS | _BOUNDS | {"pattern", "format"}
_STRICT_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_MOST_PROPERTIES, _MOST_ENUM_VALUES, _DEEPEST = 5000, 1000, 10
_TYPED = {"type", "$ref", "anyOf", "enum", "const"}
# Without one of these a schema would describe another shape, whereas without a bound it is only looser.
_RESHAPING = {"oneOf", "allOf", "prefixItems", "patternProperties", "if"}
_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_WRAPPER = "value"
_INSTRUCTION = "JSON alone, matching this JSON Schema: "


def copied(schema: Schema) -> Schema:
    return msgspec.json.decode(msgspec.json.encode(schema), type=Schema)


def instruction(schema: Schema, may_call: bool) -> str:
    """Asks for the schema in words."""
    opening = "Call tools as you need them. Then give your final answer as " if may_call else "Answer with "
    return f"{opening}{_INSTRUCTION}{_json(schema)}"


def instructed(text: str) -> Schema | None:
    """The schema that an `instruction` at the end of `text` asks for, as a mock model reads it."""
    _, found, schema = text.rpartition(_INSTRUCTION)
    return msgspec.json.decode(schema, type=Schema) if found and schema.endswith("}") else None


def is_described(schema: Schema) -> bool:
    return any(node.get("description") for node in _objects_in(schema))


def has_object_root(schema: Schema) -> bool:
    return schema.get("type") == "object" or ("properties" in schema and "type" not in schema)


def wrapped(schema: Schema) -> Schema:
    """An object with `schema` as its one property, since hosted APIs take no other root."""
    inner = copied(schema)
    for node in _objects_in(inner):
        if isinstance(ref := node.get("$ref"), str) and not re.match(r"#/(\$defs|definitions)/|[^#]", ref):
            node["$ref"] = f"#/properties/{_WRAPPER}{ref[1:]}"
    outer = {key: inner.pop(key) for key in (*_DEFINITIONS, "$schema", "$id") if key in inner}
    properties = {_WRAPPER: inner}
    return {"type": "object", "properties": properties, "required": [_WRAPPER], "additionalProperties": False, **outer}


def unwrapped(text: str) -> str:
    """The value in an answer to a `wrapped` schema. Any other text stays as it is, for the loop to judge."""
    try:
        members = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):
        return text
    return bytes(members[_WRAPPER]).decode() if members.keys() == {_WRAPPER} else text


def tool_parameters(schema: Schema) -> Schema:
    """A tool's schema as every vendor takes it: one object with `properties`, and no choice at the top."""
    schema = _completed(copied(schema))
    refused = {key: schema.pop(key) for key in (*_CHOICES, "not", "enum", "const", "$ref") if key in schema}
    properties = schema.setdefault("properties", {})
    for branch in (refused, *(branch for key in _CHOICES for branch in refused.get(key, ()))):
        if isinstance(branch, dict):
            target = _definitions(schema).get(branch.get("$ref", ""), branch)
            properties |= {name: node for name, node in target.get("properties", {}).items() if name not in properties}
    _describe(schema, refused)
    return {**schema, "type": "object"}


def openai_format(schema: Schema) -> Schema:
    """The name, schema and strictness that both OpenAI formats take. Strict mode refuses schemas outside its subset."""
    if (strict := _strict(copied(schema))) is not None:
        return {"name": "output", "schema": strict, "strict": True}
    if has_object_root(schema):
        schema["type"] = "object"
        if "properties" not in schema:  # a grammar would take an object with none for a closed one
            schema = {"additionalProperties": True, **schema, "properties": {}}
    return {"name": "output", "schema": _completed(schema), "strict": False}


def closed(schema: Schema) -> Schema | None:
    """`schema` as Anthropic takes it, with closed objects and its bounds moved into descriptions, if it can be so."""
    if not all(map(_can_close, _walk(schema))) or _is_recursive(schema):
        return None
    for node in _objects_in(schema):
        _describe(node, {key: node.pop(key) for key in list(node) if key not in _CLOSED_KEYWORDS})
        if _is_object(node):
            node["additionalProperties"] = False
    return schema


def _walk(node: Any) -> Iterator[Any]:
    """Every schema in `node`, outermost first. Each is entered only after the caller has seen it."""
    yield node
    if isinstance(node, dict):
        for key in _NAMED:
            for child in node[key].values() if isinstance(node.get(key), dict) else ():
                yield from _walk(child)
        for key in _INNER:
            if key in node and not (key == "additionalProperties" and isinstance(node[key], bool)):
                for child in node[key] if isinstance(node[key], list) else [node[key]]:
                    yield from _walk(child)


def _objects_in(schema: Schema) -> Iterator[Schema]:
    return (node for node in _walk(schema) if isinstance(node, dict))


def _has_type(node: Schema, name: str) -> bool:
    kind = node.get("type")
    return kind == name or (isinstance(kind, list) and name in kind)


def _is_object(node: Schema) -> bool:
    return "properties" in node or _has_type(node, "object")


def _definitions(schema: Schema) -> dict[str, Any]:
    return {f"#/{key}/{name}": node for key in _DEFINITIONS for name, node in schema.get(key, {}).items()}


def _describe(node: Schema, keywords: Schema) -> None:
    """Tell the model, in the description, of keywords that the provider would refuse."""
    if said := {key: value for key, value in keywords.items() if not key.startswith("$")}:
        node["description"] = f"{node.get('description', '')} {_json(said)}".lstrip()


def _completed(schema: Schema) -> Schema:
    for node in _objects_in(schema):
        if _has_type(node, "array"):
            node.setdefault("items", {})
    return schema


def _strict(schema: Schema) -> Schema | None:
    """`schema` in OpenAI's strict subset, if it can say the same there."""
    for node in _objects_in(schema):
        _make_strict(node)
    nodes = list(_walk(schema))
    if schema.get("type") != "object" or "anyOf" in schema or not all(map(_is_strict, nodes)):
        return None
    targets = {"#", *_definitions(schema)}
    fits = (
        sum(len(node.get("properties", ())) for node in nodes) <= _MOST_PROPERTIES
        and sum(len(node.get("enum", ())) for node in nodes) <= _MOST_ENUM_VALUES
        and all(node.get("$ref", "#") in targets for node in nodes)
        and _depth(schema) <= _DEEPEST
    )
    return schema if fits else None


def _make_strict(node: Schema) -> None:
    # An object with a title was made from a class, which has no use for other keys, and fills in its defaults.
    if "title" in node and "properties" in node and node.setdefault("additionalProperties", False) is False:
        required = node.get("required", ())
        node["required"] = [name for name, field in node["properties"].items() if name in required or _is_filled(field)]
    if node.pop("discriminator", None) and "oneOf" in node:  # no value can fit two branches
        node["anyOf"] = node.pop("oneOf")
    values = [node["const"]] if "const" in node else node.get("enum", ())
    if len(kinds := {_JSON_TYPES.get(type(value)) for value in values}) == 1 and None not in kinds:
        node.setdefault("type", kinds.pop())
    refused = [key for key in node if key not in _STRICT_KEYWORDS and key not in _RESHAPING]
    if node.get("format", "date") not in _STRICT_FORMATS:
        refused.append("format")
    if re.search(r"\(\?<?[=!]|\\[1-9kpP]", node.get("pattern", "")):  # no look-around, back-reference or category
        refused.append("pattern")
    _describe(node, {key: node.pop(key) for key in refused})
    if "$ref" in node and len(node) > 1 and node.keys() <= {"$ref", "title", "description"}:
        node["anyOf"] = [{"$ref": node.pop("$ref")}]


def _is_filled(field: Any) -> bool:
    """Whether writing a field can mean the same as leaving it out. Pydantic shows no default for a list's factory."""
    return isinstance(field, dict) and ("default" in field or (_has_type(field, "array") and not field.get("minItems")))


def _is_strict(node: Any) -> bool:
    if not isinstance(node, dict) or not node.keys() <= _STRICT_KEYWORDS:
        return False
    if "$ref" in node:
        return len(node) == 1
    if _is_object(node):
        all_required = "properties" in node and set(node.get("required", ())) == set(node["properties"])
        return all_required and node.get("additionalProperties") is False
    return "anyOf" in node or ("type" in node and (not _has_type(node, "array") or isinstance(node.get("items"), dict)))


def _depth(node: Schema) -> int:
    inner = [*node.get("properties", {}).values(), *node.get("anyOf", ()), *filter(None, [node.get("items")])]
    return ("properties" in node) + max(map(_depth, inner), default=0)


def _can_close(node: Any) -> bool:
    if not isinstance(node, dict) or node.keys() & _RESHAPING or not node.keys() & _TYPED:
        return False
    if "anyOf" in node:
        return not node.keys() & {"type", "properties"}
    if any(isinstance(value, dict | list) for value in (node.get("const"), *node.get("enum", ()))):
        return False
    if not _is_object(node):
        return not _has_type(node, "array") or isinstance(node.get("items"), dict)
    declared = node.get("properties", {})
    return node.get("additionalProperties", not declared) is False and set(node.get("required", ())) <= set(declared)


def _is_recursive(schema: Schema) -> bool:
    named = {"#": schema, **_definitions(schema)}
    uses = {name: {inner["$ref"] for inner in _objects_in(node) if "$ref" in inner} for name, node in named.items()}
    # Peel off the definitions that use no other. Whatever stays is in a cycle, or points somewhere else.
    while leaves := {name for name, used in uses.items() if not used}:
        uses = {name: used - leaves for name, used in uses.items() if used}
    return bool(uses)


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
