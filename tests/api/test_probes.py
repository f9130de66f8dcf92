"""What a client gets when it looks for the server, or has its address slightly wrong."""

import json

import pytest

CHROMES = "text/html,application/xhtml+xml,application/xml;q=0.9,image/webp,*/*;q=0.8"


@pytest.mark.parametrize(
    ("accept", "gets_page"),
    [
        (None, False),
        ("*/*", False),
        ("application/json, text/plain, */*", False),
        ("text/*, text/html; q=0.0", False),
        (CHROMES, True),
        ("application/json, Text/HTML;q=0.5", True),
    ],
)
def test_a_browser_gets_the_page_and_a_program_the_greeting(tiny_daemon, accept, gets_page):
    with tiny_daemon.send("/", headers=accept and {"Accept": accept}) as response:
        text = response.read().decode()
    assert response.status == 200 and response.headers["Vary"] == "Accept"
    assert response.headers.get_content_type() == ("text/html" if gets_page else "text/plain")
    assert "<title>" in text if gets_page else text == "Ollama is running"


def test_a_doubled_slash_is_named_in_each_apis_shape(tiny_daemon):
    def refusal(path):
        with tiny_daemon.send(path, {}) as response:
            assert response.status == 404
            return json.load(response)

    assert "doubled slash" in refusal("/v1//chat/completions")["error"]["message"]
    assert "doubled slash" in refusal("//api/chat")["error"]
    anthropics = refusal("//v1/messages")
    assert anthropics["type"] == "error" and "doubled slash" in anthropics["error"]["message"]
    assert "slash" not in refusal("/v1/nowhere")["error"]["message"]
