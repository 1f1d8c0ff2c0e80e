from typing import Annotated, Any, Literal

import pytest
from cyclopts import App

from streamflow.cli.command import command
from streamflow.cli.config import read_document
from streamflow.errors import ConfigError
from streamflow.options import Count, Options, about


class Settings(Options, frozen=True, kw_only=True):
    system: Annotated[str | None, about("")] = None
    stream: Annotated[bool, about("")] = False
    budget: Annotated[float | None, about("")] = None
    max_rows: Annotated[Count | Literal["auto"], about("")] = "auto"
    param: Annotated[dict[str, Any], about("")] = {}  # noqa: RUF012
    tools: Annotated[str | None, about("", path=True)] = None


@command
def chosen(*, settings: Settings):
    return settings


@pytest.fixture
def configured(tmp_path):
    def configured(name, text, *flags):
        (tmp_path / name).write_text(text)
        app = App(default_command=chosen)
        _, bound, _ = app.parse_args(["--config", str(tmp_path / name), *flags], exit_on_error=False)
        return chosen(**bound.kwargs)

    return configured


def test_yaml_is_read_as_it_looks(tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        "enum: [yes, no, NO, 1:30, 007, 2024-01-01]\non: [1e-3, -2, .5, True, false, null]\n"
        "base: &base {a: 1, b: 2}\nmore: {<<: *base, b: 3}\nempty:\n"
    )
    assert read_document(path) == {
        "enum": ["yes", "no", "NO", "1:30", "007", "2024-01-01"],
        "on": [0.001, -2, 0.5, True, False, None],
        "base": {"a": 1, "b": 2},
        "more": {"a": 1, "b": 3},
        "empty": None,
    }


def test_a_value_may_be_written_as_its_flag_is_typed(configured):
    settings = configured("a.toml", 'max-rows = "8"\nparam = ["top_p=0.5", "stop=END"]\nsystem = "8"')
    assert settings == Settings(max_rows=8, param={"top_p": 0.5, "stop": "END"}, system="8")
    assert configured("a.yaml", "stream: yes\nbudget: 1e1\nsystem: no") == Settings(stream=True, budget=10, system="no")


def test_a_parameter_that_is_no_json_stays_text(configured):
    flags = [word for pair in ("a=007", "b=infinity", "c=1_000", "d=.5") for word in ("--param", pair)]
    assert configured("a.toml", "", *flags).param == {"a": "007", "b": "infinity", "c": "1_000", "d": 0.5}


def test_a_flag_turns_off_what_the_file_turns_on(configured):
    assert not configured("a.toml", "stream = true", "--no-stream").stream


def test_a_tilde_that_is_no_home_stays_a_name(configured, tmp_path):
    assert configured("a.toml", 'tools = "~old tools.py"').tools == str(tmp_path / "~old tools.py")


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.yaml", "system: a\nbudget: 1\nsystem: b", "a.yaml:3: 'system' is given twice"),
        ("a.json", '{"param": {"seed": 1, "seed": 2}}', "a.json: 'seed' is given twice"),
        ("a.toml", "max-rows = 1\nmax_rows = 2", "a.toml: 'max_rows' is given twice"),
        ("a.json", '{"budget": 1,\n"system": }', "a.json: .*line 2"),
        ("a.yaml", "budget: 1\nsystem: a: b", "a.yaml:2: mapping values"),
        ("a.json", '{"param": {"top_p": NaN}}', "a.json: NaN"),
        ("a.yaml", "param: &a {x: *a}", "a.yaml may hold at most"),
        ("a.yaml", f"a: &a [{'x,' * 200}]\nb: &b [{'*a,' * 100}]\nc: [{'*b,' * 100}]", "a.yaml may hold at most"),
        ("a.yaml", "", "a.yaml must hold keys"),
        ("a.toml", "budget = true", "a.toml: budget: Expected"),
    ],
    ids=lambda text: text[:30],
)
def test_a_fault_names_the_file(configured, name, text, words):
    with pytest.raises(ConfigError, match=words):
        configured(name, text)
