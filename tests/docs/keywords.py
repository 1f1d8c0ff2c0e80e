"""Writes streamflow/keywords.py from the option structs. Run it with `make docs`."""

from pathlib import Path
from typing import NamedTuple

from msgspec import inspect as types

from streamflow.bench.options import FileOptions, LoadOptions, TargetOptions, WorkOptions
from streamflow.datasets.options import ExportOptions, MergeOptions
from streamflow.jobs.environments.base import EnvironmentOptions
from streamflow.jobs.inputs.options import InputOptions
from streamflow.jobs.options import JobOptions
from streamflow.jobs.pipelines.pi.install import TraceOptions
from streamflow.llm.options import LoopOptions
from streamflow.providers.options import ModelOptions
from streamflow.server.mock.options import MockOptions

FILE = Path(__file__).parents[2] / "streamflow" / "keywords.py"


class Keywords(NamedTuple):
    """A TypedDict of the structs' fields, less those that its `bases` have and those that its calls take `by_name`."""

    structs: tuple[type, ...] = ()
    bases: tuple[str, ...] = ()
    by_name: tuple[str, ...] = ()


KEYWORDS = {
    "ModelKeywords": Keywords((ModelOptions,)),
    "ChatKeywords": Keywords((LoopOptions,), by_name=("system",)),
    "LoopKeywords": Keywords((LoopOptions,), bases=("ChatKeywords",)),
    "TraceKeywords": Keywords((TraceOptions,), bases=("LoopKeywords",)),
    "InputKeywords": Keywords((InputOptions,)),
    "EnvironmentKeywords": Keywords((EnvironmentOptions,)),
    "JobKeywords": Keywords((JobOptions,), bases=("EnvironmentKeywords",)),
    "RunJobKeywords": Keywords(bases=("InputKeywords", "JobKeywords")),
    "ExportKeywords": Keywords((ExportOptions,), by_name=("output",)),
    "MergeKeywords": Keywords((MergeOptions,), by_name=("output",)),
    "BenchKeywords": Keywords(
        (TargetOptions, WorkOptions, LoadOptions, FileOptions), ("ModelKeywords", "InputKeywords"), by_name=("model",)
    ),
    "MockKeywords": Keywords((MockOptions,)),
}

_HEAD = '''"""The options as keywords, for editors and type checkers: a call takes `**options: Unpack[JobKeywords]`.

`make docs` writes this file from the option structs, where each option is declared. Do not edit it.
"""

# ruff: noqa: E501, RUF100
# fmt: off

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypedDict

if TYPE_CHECKING:
    from streamflow.jobs.budget import Budget
    from streamflow.jobs.environments import Environment
    from streamflow.providers.credentials import KeyFunction
'''
_OBJECTS = {
    ("EnvironmentKeywords", "environment"): "Environment",
    ("JobKeywords", "budget"): "Budget",
    ("ModelKeywords", "api_key"): "KeyFunction | str | None",
}
"""The options that, as keywords, also take an object of this type."""
_PLAIN = {
    types.AnyType: "Any",
    types.BoolType: "bool",
    types.FloatType: "float",
    types.IntType: "int",
    types.NoneType: "None",
    types.StrType: "str",
}


def annotation(kind, path=False):
    """What a caller may pass for a field of this type: any sequence for a tuple, and any mapping for a dict."""
    match kind:
        case types.Metadata():
            return annotation(kind.type, path or (kind.extra or {}).get("path", False))
        case types.UnionType():
            return " | ".join(sorted((annotation(each, path) for each in kind.types), key="None".__eq__))
        case types.LiteralType():
            return f"Literal[{', '.join(sorted(map(repr, kind.values)))}]".replace("'", '"')
        case types.VarTupleType() | types.ListType():
            return f"Sequence[{annotation(kind.item_type, path)}]"
        case types.TupleType():
            return f"tuple[{', '.join(map(annotation, kind.item_types))}]"
        case types.DictType():
            return f"Mapping[{annotation(kind.key_type)}, {annotation(kind.value_type)}]"
        case types.StrType() if path:
            return "str | PathLike[str]"
    return _PLAIN[type(kind)]


def annotation_of(name, field):
    plain = annotation(field.type)
    return " | ".join(filter(None, (_OBJECTS.get((name, field.name)), plain != "Any" and plain))) or plain


def own_fields(name):
    """The fields that a TypedDict has besides those of its bases."""
    structs, bases, by_name = KEYWORDS[name]
    taken = {*by_name, *(field.name for base in bases for field in all_fields(base))}
    return [field for struct in structs for field in types.type_info(struct).fields if field.name not in taken]


def all_fields(name):
    return [*(field for base in KEYWORDS[name].bases for field in all_fields(base)), *own_fields(name)]


def source():
    lines = [_HEAD]
    for name, keywords in KEYWORDS.items():
        lines.append(f"\nclass {name}({', '.join(keywords.bases) or 'TypedDict'}, total=False):")
        for field in own_fields(name):
            written = annotation_of(name, field)
            lines.append(f"    {field.name}: {repr(written) if (name, field.name) in _OBJECTS else written}")
            lines.append(f'    """{field.type.extra_json_schema["description"]}"""')
        lines.append("" if own_fields(name) else "    pass\n")
    return "\n".join(lines)


if __name__ == "__main__":
    FILE.write_text(source())
