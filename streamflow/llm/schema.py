"""Users' schemas: a JSON Schema or a Python type, checked with no fetch, no mutation and every error reported."""

import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, get_args

import msgspec

from streamflow.errors import ConfigError
from streamflow.llm.dialect import Rewrite

_Validator = Callable[..., Any]

_MOST_PROBLEMS = 100
_FORMATS = {"uuid": r"^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\Z"}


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

    `owner` names the schema if it is refused, and `subject` names the value in its problems.
    """

    def __init__(self, source: Mapping[str, Any], owner: str, subject: str) -> None:
        self._subject = subject
        self._validators: dict[int | None, list[_Validator]] = {}
        try:
            self.json: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(dict(source)))
            self._rewrite = Rewrite(self.json)
            self.compile()
        except (ValueError, TypeError, SyntaxError, RecursionError) as error:
            raise ConfigError(f"{owner} cannot be used: {error}") from None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_validators": {}}  # they are generated code

    @property
    def passes_anything(self) -> bool:
        return self._rewrite.root is True

    def compile(self, choice: int | None = None) -> list[_Validator]:
        """The validator of the whole schema, or those of the branches of one anyOf or oneOf."""
        if choice not in self._validators:
            import fastjsonschema

            self._invalid = fastjsonschema.JsonSchemaValuesException
            build = partial(
                fastjsonschema.compile, handlers=_NoFetch(), formats=_FORMATS, use_default=False, fast_fail=False
            )
            self._validators[choice] = [
                build({"allOf": [node], "definitions": self._rewrite.definitions})
                for node in ([self._rewrite.root] if choice is None else self._rewrite.choices[choice])
            ]
        return self._validators[choice]

    def check(self, value: Any) -> None:
        """Raise a `MismatchError` with all that is wrong with `value`."""
        try:
            self.compile()[0](value, name_prefix=self._subject)
        except self._invalid as invalid:
            problems = [self._explain(error) for error in invalid.errors[:_MOST_PROBLEMS]]
            if more := len(invalid.errors) - len(problems):
                problems.append(f"and {more} more problems")
            raise MismatchError(*problems) from None
        except RecursionError:
            raise MismatchError(f"{self._subject} must be nested less deeply") from None

    def _explain(self, error: Any, depth: int = 3) -> str:
        """The library says only that no branch of a choice fits, which gives a model nothing to mend."""
        if depth and error.rule in ("anyOf", "oneOf"):
            branches = self.compile(error.definition["$comment"])
            reasons = list(self._reasons(branches, error, depth - 1))
            if len(reasons) == len(branches):
                return ", or else ".join(reasons)
        return str(error.message)

    def _reasons(self, branches: list[_Validator], error: Any, depth: int) -> Iterator[str]:
        for validate in branches:
            try:
                validate(error.value, name_prefix=error.name)
            except self._invalid as invalid:
                yield " and ".join(self._explain(inner, depth) for inner in invalid.errors[:_MOST_PROBLEMS])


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
                self._pydantic.json_schema() if self._pydantic else msgspec.json.schema(self._annotation)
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


def _uses_pydantic(annotation: Any) -> bool:
    return (
        hasattr(annotation, "__get_pydantic_core_schema__")
        or hasattr(annotation, "__pydantic_core_schema__")
        or type(annotation).__module__.startswith(("pydantic", "annotated_types"))
        or any(map(_uses_pydantic, get_args(annotation)))
    )
