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
        ("{{ missing() }}", "'missing' is undefined"),
        ("{{ messages.attr('__class__').mro() }}", "unsafe"),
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


# Each result is what llama-server's /apply-template gives. Plain Jinja raises or escapes HTML.
LENIENCIES = {
    "{{ 'a' + 1 }} {{ 1.5 + 'a' }} {{ 'a' + true }} {{ 'a' + [1] }}": "a1 1.5a aTrue a[1]",
    "{{ 'a' + none }} {{ missing + 'a' }} {{ 1 + 2 }} {{ ([1] + [2]) | length }}": "a a 3 2",
    "{{ missing.a[0].b is defined }} {{ missing.a | default('b') }}": "False b",
    "{{ missing.strip() }}{{ missing.items() | length }} {{ [missing] | tojson }}": "0 [null]",
    "{{ none | items | length }} {{ none | unique | length }}": "0 0",
    "{{ [1, 0, 2] | select | length }} {{ messages | map(attribute='role') | last }}": "2 user",
    "{{ ({'a': 1}.keys())[0] }} {{ ([1, 2] | reverse)[0] }}": "a 2",
    "{{ ' a b ' | strip | split(' ') | last }} {{ {'a': 1} | get('a') }}": "b 1",
    "{{ 'abc'.length() }} {{ [1].tojson() }}": "3 [1]",
    "{% set m = {'a': 1} %}{% set m.a = 2 %}{{ m.a }}": "2",
    "{% macro m(a) %}{{ a }}{% endmacro %}{{ m(1, 2) }}": "1",
    "{{ 'a' | safe + '<b>' }}": "a<b>",
}


@pytest.mark.parametrize("source", LENIENCIES)
def test_a_template_may_do_what_llama_servers_engine_takes(source):
    assert render(source, user_says("Hi")) == LENIENCIES[source]
