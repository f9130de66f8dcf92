import pytest

from sdcpd.api_errors import ApiError
from sdcpd.preparer.template import ChatTemplate
from tests.support.daemon import user_says


def render(source, turns=()):
    return ChatTemplate(source, "", "").render(turns)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{% include 'file' %}", "no loader"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
        (
            "{% for _ in range(40) %}{{ messages | length | string * 10**6 }}{% endfor %}",
            "too large",
        ),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_template_is_sandboxed_and_its_failure_is_the_requests(source, message):
    with pytest.raises(ApiError, match=message):
        render(source)


def test_a_template_may_change_lists_but_not_the_callers():
    turns = user_says("Hi")
    source = "{% set seen = [] %}{% set _ = seen.append(messages[0].pop('content')) %}{{ seen }}"
    assert render(source, turns) == "['Hi']"
    assert turns == user_says("Hi")


def test_json_is_read_and_written_as_real_templates_expect():
    source = "{{ messages | map(attribute='content') | map('from_json') | tojson }}"
    assert render(source, user_says('{"a":"<é>"}')) == '[{"a": "<é>"}]'
