import pytest

from streamflow.errors import ConfigError
from streamflow.llm.templates import TemplateError, compile_template, template_fields


@pytest.mark.parametrize("name", ["range", "dict", "namespace", "cycler", "joiner", "lipsum"])
def test_a_field_may_be_named_like_a_function_of_jinja(name):
    text = "{{ NAME | upper }}".replace("NAME", name)
    assert (template_fields(text), compile_template(text)({name: "wide"})) == ({name}, "WIDE")
    with pytest.raises(TemplateError, match="undefined"):
        compile_template(text)({})


def test_a_function_that_is_called_is_no_field_and_no_field_hides_it():
    text = "{% for _ in range(n) %}{{ row.range }}{% endfor %}"
    assert compile_template(text)({"n": 2, "range": "a", "row": {"range": "a"}}) == "aa"
    assert template_fields("{{ range(n) | list }}") == {"n"}
    with pytest.raises(TemplateError, match="too big"):
        compile_template("{{ range(10 ** 9) | list }}")({})


@pytest.mark.parametrize("text", ["{{ 'a' ~ nothing }}", "{{ nothing | trim }}", "{{ ['a', nothing] | join(', ') }}"])
def test_a_null_is_never_written_as_a_word(text):
    with pytest.raises(TemplateError, match="null"):
        compile_template(text)({"nothing": None})


def test_expressions_write_values_as_plain_output_does():
    text = "{{ 1 ~ tags }} {{ tags | join }} {{ orders | join('-', 'id') }} {% filter upper %}a{% endfilter %}"
    assert compile_template(text)({"tags": ["a", 2], "orders": [{"id": 1}, {"id": 2}]}) == '1["a", 2] a2 1-2 A'


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("{{ self }}", r"row\['self'\]"),
        ("{{" + "(" * 500 + "a" + ")" * 500 + "}}", "too deeply"),
        ("{% for a in b %}" * 25 + "{% endfor %}" * 25, "too deeply"),
    ],
    ids=["self", "brackets", "loops"],
)
def test_a_template_that_cannot_work_is_refused(text, advice):
    with pytest.raises(ConfigError, match=advice):
        compile_template(text)
