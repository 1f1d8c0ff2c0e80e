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


@pytest.mark.parametrize(
    "expression",
    [
        "'a' ~ nothing",
        "nothing | trim",
        "'a' | replace('a', nothing)",
        "['a', nothing] | join(', ')",
        "[row] | join(attribute='nothing')",
        "'%s' % nothing",
        "'%s %s' % (1, nothing)",
        "'%(nothing)s' % row",
        "'%s' | format(nothing)",
        "'%(a)s' | format(a=nothing)",
        "'{}'.format(nothing)",
        "'{0[nothing]}'.format(row)",
        "'{nothing}'.format_map(row)",
    ],
)
def test_a_null_is_never_written_as_a_word(expression):
    with pytest.raises(TemplateError, match="null"):
        compile_template("{{" + expression + "}}")({"nothing": None, "row": {"nothing": None}})


def test_formatting_writes_values_as_plain_output_does_and_stays_in_the_sandbox():
    text = "{{ '%(n)03d' % row }} {{ '%s' % row }} {{ '%.1f' | format(2) }} {{ '{n:>2}'.format(**row) }} {{ 7 % 4 }}"
    assert compile_template(text)({"row": {"n": 5, "unused": None}}) == '005 {"n": 5, "unused": null} 2.0  5 3'
    with pytest.raises(TemplateError, match="unsafe"):
        compile_template("{{ '{0.__class__}'.format(1) }}")({})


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


def test_one_template_can_both_call_range_and_read_a_column_named_range():
    text = "{% for _ in range(2) %}{{ range }}{% endfor %}"
    assert (compile_template(text)({"range": "1-5"}), template_fields(text)) == ("1-51-5", {"range"})


def test_a_name_with_spaces_is_told_how_to_be_written():
    with pytest.raises(ConfigError, match=r'write a name with spaces as {{ row\["First Name"\] }}'):
        compile_template("Hello, {{ First Name }}")
