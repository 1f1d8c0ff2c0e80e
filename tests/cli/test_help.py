import re
import shlex

import pytest

from streamflow.cli.app import COMMANDS, make_app, run
from streamflow.cli.display import USUAL


@pytest.fixture
def shown(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")

    def shown(*words):
        assert run(list(words)) == 0
        return capsys.readouterr().out

    return shown


def flags(text):
    return set(re.findall(r"(?m)^  (?:-\w, )?(--[\w\[\]-]+)", text))


@pytest.mark.parametrize("name", COMMANDS)
def test_help_is_short_and_has_an_example_that_can_be_pasted(shown, name):
    text = shown(name, "--help")
    assert len(text.splitlines()) <= 64
    example = re.search(r"For example:\n((?:.*\\\n)*.*)", text)[1]
    program, *words = shlex.split(example.replace("\\\n", ""))
    assert (program, words[0]) == ("streamflow", name)
    make_app(words).parse_args(words, exit_on_error=False)
    if name in USUAL:
        assert flags(text) == set(USUAL[name].split())


def test_the_full_help_has_the_rest_with_choices_and_defaults(shown):
    text = shown("generate", "--help-all")
    assert flags(text) > {*USUAL["generate"].split(), "--stream", "--[no-]progress", "--ephemeral-key-hours"}
    assert "[finish, skip or stop; default: finish]" in " ".join(text.split())
    assert "--api-key " not in text
