"""YAML as it looks. PyYAML follows version 1.1, where `no` is false, `010` is 8 and `1e-3` is text."""

import re
from typing import Any

import yaml  # type: ignore[import-untyped]

# Any other plain scalar is text.
_SCALARS = {
    "null": r"null|Null|NULL|~|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}


class YAMLError(ValueError):
    def __init__(self, problem: str, line: int) -> None:
        super().__init__(problem)
        self.line = line


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(f"tag:yaml.org,2002:{tag}", re.compile(f"({pattern})$")) for tag, pattern in _SCALARS.items()]
    }

    def compose_mapping_node(self, anchor: str | None) -> Any:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise YAMLError(f"{key.value!r} is given twice", key.start_mark.line + 1)
                seen.add(key.value)
        return node


def decode(text: str) -> Any:
    """The document. No error quotes a line, which might hold a secret."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        raise YAMLError(error.problem, error.problem_mark.line + 1) from None
    except yaml.reader.ReaderError as error:
        raise YAMLError(error.reason, text.count("\n", 0, error.position) + 1) from None
