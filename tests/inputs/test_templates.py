import pytest

from streamflow.llm.templates import TemplateError, compile_template, template_fields


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{{ text }}", "<b>{{ 1 + 1 }}</b>"),
        ("{{ order }}", '{"items": ["é", null]}'),
        ("{{ order.items[0] }}", "é"),
        ("{{ nothing or '-' }}{{ absent | default('-') }}", "--"),
        ("{% for n in range(2) %}{{ n }}{% endfor %}", "01"),
    ],
)
def test_values_are_written_as_they_are(text, expected):
    values = {"text": "<b>{{ 1 + 1 }}</b>", "order": {"items": ["é", None]}, "nothing": None}
    assert compile_template(text)(values) == expected


@pytest.mark.parametrize(
    "text",
    ["{{ absent }}", "{{ nothing }}", "{{ range }}", "{{ row.keys }}", "{{ row.__class__ }}", "{{ row.clear() }}"],
)
def test_what_is_missing_or_out_of_bounds_is_an_error(text):
    with pytest.raises(TemplateError):
        compile_template(text)({"nothing": None, "row": {}})


def test_the_fields_that_a_template_reads():
    assert template_fields("{% set x = a %}{{ x }} {{ row['b c'] }}") == {"a", "row", "b c"}


def test_a_column_may_be_named_as_an_attribute_of_the_row():
    assert template_fields("{{ row.topic }}") == {"row", "topic"}
