"""A made-up value that fits a JSON Schema, for the mock model's tool calls and structured answers."""

import math
from random import Random
from typing import Any

# Deeper than this, only what the schema requires is made, so that a recursive schema ends.
_FULL_DEPTH = 4
_CHOICES = 5
_FORMATS = {
    "date": "2024-01-01",
    "date-time": "2024-01-01T00:00:00Z",
    "email": "mock@example.com",
    "ipv4": "192.0.2.1",
    "ipv6": "2001:db8::1",
    "time": "00:00:00Z",
    "uri": "https://example.com/",
    "uuid": "00000000-0000-4000-8000-000000000000",
}


def example_of(schema: dict[str, Any], dice: Random | None = None) -> Any:
    """A value that heeds types, choices, bounds and formats; for a `pattern`, give `examples`.

    It is the same each time, unless it is drawn with `dice`.
    """
    return _example(schema, schema, 0, 0, dice)


def nonsense(dice: Random) -> str:
    """Eight made-up words, and a number from 1 to 5."""
    words = ("".join(dice.choice("bdklmnprstv") + dice.choice("aeiou") for _ in range(2)) for _ in range(8))
    return f"{' '.join(words)} {dice.randint(1, _CHOICES)}"


def _example(schema: Any, root: dict[str, Any], depth: int, nth: int, dice: Random | None) -> Any:
    """`nth` is the value's place in its array, which keeps the items distinct."""
    if not isinstance(schema, dict):
        return None
    schema = _flatten(schema, root, depth)
    if dice is not None:
        nth = dice.randrange(_CHOICES)
    if "const" in schema:
        return schema["const"]
    if choices := schema.get("enum") or schema.get("examples"):
        return choices[nth % len(choices)]
    kind = schema.get("type") or ("object" if "properties" in schema else "array" if "items" in schema else "string")
    if isinstance(kind, list):
        kind = min(kind, key=lambda name: (name == "null") == (depth < _FULL_DEPTH))
    match kind:
        case "object":
            properties = schema.get("properties", {})
            names = [*(properties if depth < _FULL_DEPTH else ()), *schema.get("required", ())]
            other = schema.get("additionalProperties")
            fields = {name: properties.get(name, other) for name in names}
            return {name: _example(field, root, depth + 1, nth, dice) for name, field in fields.items()}
        case "array":
            first = schema.get("prefixItems", ())
            usual = len(first) or (0 if depth >= _FULL_DEPTH else 1 + nth if dice else 1)
            count = min(max(usual, schema.get("minItems", 0)), schema.get("maxItems", math.inf))
            items = [first[i] if i < len(first) else schema.get("items", {}) for i in range(count)]
            return [_example(item, root, depth + 1, i, dice) for i, item in enumerate(items)]
        case "string":
            text = nonsense(dice) if dice else f"{nth or ''}mock"
            text = text.ljust(schema.get("minLength", 0), "k")[: schema.get("maxLength")]
            return _FORMATS.get(schema.get("format"), text)
        case "integer" | "number":
            return _number(schema, kind == "integer", nth)
        case "boolean":
            return nth % 2 == 0
    return None


def _flatten(schema: dict[str, Any], root: dict[str, Any], depth: int) -> Any:
    """Merge into `schema` its reference, all of its `allOf`, and one branch of each choice."""
    parts = list(schema.get("allOf", ()))
    if reference := schema.get("$ref"):
        target = root
        for step in reference.split("/")[1:]:
            target = target.get(step, {})
        parts.append(target)
    for keyword in ("anyOf", "oneOf"):
        if branches := [branch for branch in schema.get(keyword, ()) if isinstance(branch, dict)]:
            parts.append(branches[0] if depth < _FULL_DEPTH else min(branches, key=lambda branch: len(str(branch))))
    for part in parts:
        merged = {**(flat := _flatten(part, root, depth)), **schema}
        if "properties" in merged:
            merged["properties"] = {**flat.get("properties", {}), **schema.get("properties", {})}
            merged["required"] = [*flat.get("required", ()), *schema.get("required", ())]
        schema = merged
    return schema


def _number(schema: dict[str, Any], whole: bool, nth: int) -> Any:
    step = schema.get("multipleOf", 1)
    low, high = schema.get("minimum", -math.inf), schema.get("maximum", math.inf)
    above, below = schema.get("exclusiveMinimum", -math.inf), schema.get("exclusiveMaximum", math.inf)
    floor, ceiling = max(low, above), min(high, below)
    start = math.floor(min(max(1, floor), ceiling) / step)
    for offset in (nth, nth + 1, -nth, -nth - 1, 0, 1):
        value = (start + offset) * step
        if low <= value <= high and above < value < below:
            return int(value) if whole else value
    return (floor + ceiling) / 2
