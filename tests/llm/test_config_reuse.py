"""A call in each row names the same tools and schema, which are then read only once."""

import gc
import weakref

from streamflow.llm.config import LoopConfig


def add(a: int, b: int) -> int:
    """Add."""
    return a + b


def test_a_function_is_made_a_tool_again_only_if_it_is_described_anew(monkeypatch):
    assert LoopConfig(tools=[add]).tools[0] is LoopConfig(tools=[add]).tools[0]
    monkeypatch.setattr(add, "__doc__", "Sum.")
    assert LoopConfig(tools=[add]).specs[0].description == "Sum."


def test_a_local_function_is_not_kept():
    def local() -> None: ...

    LoopConfig(tools=[local])
    kept = weakref.ref(local)
    del local
    gc.collect()
    assert kept() is None


def test_a_union_is_read_once_and_keeps_its_order():
    assert LoopConfig(output_schema=int | str).output is LoopConfig(output_schema=int | str).output
    assert LoopConfig(output_schema=str | int).output_schema == {"anyOf": [{"type": "string"}, {"type": "integer"}]}


def test_a_json_schema_is_read_again_only_if_it_has_changed():
    schema = {"type": "object", "required": ["a"]}
    assert LoopConfig(output_schema=schema).output is LoopConfig(output_schema=dict(schema)).output
    schema["required"].append("b")
    assert LoopConfig(output_schema=schema).output_schema["required"] == ["a", "b"]
