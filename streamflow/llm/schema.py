"""Users' schemas: a JSON Schema or a Python type, checked with no fetch, no mutation and every error reported."""

import copyreg
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from inspect import signature
from typing import Any, get_args

import msgspec

from streamflow.errors import ConfigError
from streamflow.llm.draft7 import Rewrite

_Validator = Callable[[Any, str], Sequence[Any]]
"""Takes a value and its name, and returns the library's errors."""

_MOST_PROBLEMS = 100
_LONGEST_PROBLEM = 1000  # characters; each problem with an enum lists all its values, and the model is sent them all
_BRANCH = "<choice>"
_FORMATS = {"uuid": r"^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\Z"}

_NAIVE_DATETIME = r"^\d{4}-\d{2}-\d{2}[T ]\d{2}:\d{2}(:\d{2}(\.\d+)?)?$"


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
