"""What each adapter makes of the images in a body, with no model running."""

import base64
import hashlib
import json
from dataclasses import replace

import pytest

from sdcpd.api.dialects.anthropic.messages import MessagesCall
from sdcpd.api.dialects.common import image_sources
from sdcpd.api.dialects.common.transcript import MAX_IMAGES
from sdcpd.api.dialects.ollama.generating import OllamaChat, OllamaGenerate
from sdcpd.api.dialects.openai.chat import ChatCompletion
from sdcpd.api.dialects.openai.responses.call import ResponsesCall
from sdcpd.api_errors import ApiError
from sdcpd.prompting.images import images_in, with_images, without_faulty_images, without_images
from tests.support.pictures import data_url, in_base64

# Its base64 begins with a slash, as a JPEG's does, and has a plus and padding.
FILE = b"\xff\xd8\xff" + bytes(range(256))
NOTE = "[Content of type image_url was left out here, since you can read only text.]"
ANSWER = {"role": "assistant", "content": "Hm."}


def read(adapter, **body):
    return adapter(json.dumps({"model": "any"} | body).encode()).requests[0]


def text(words):
    return {"type": "text", "text": words}


def by_url(url):
    return {"type": "image_url", "image_url": {"url": url}}


def part(data):
    return by_url(data_url(data))


def block(data):
    source = {"type": "base64", "media_type": "image/png", "data": in_base64(data)}
    return {"type": "image", "source": source}


def item(data):
    return {"type": "input_image", "image_url": data_url(data), "detail": "auto"}


def user(*content):
    return {"role": "user", "content": list(content)}


def outline(request):
    """Gives each message's text, with each image's file between braces in its place."""
    texts = []
    for message in request.prompt.messages:
        content = message.content
        for image in reversed(message.images):
            content = f"{content[: image.offset]}{{{image.data.decode()}}}{content[image.offset :]}"
        texts.append(content)
    return texts


@pytest.mark.parametrize(
    ("adapter", "field", "image"),
    [
        (ChatCompletion, "messages", part),
        (MessagesCall, "messages", block),
        (ResponsesCall, "input", item),
    ],
)
def test_images_keep_their_places_with_no_line_break_beside_them(adapter, field, image):
    first = user(text("a"), text("b"), image(b"1"), image(b"2"), text("c"), text("d"))
    request = read(adapter, **{field: [first, ANSWER, user(image(b"3") | {"text": ""})]})
    assert outline(request) == ["a\nb{1}{2}c\nd", "Hm.", "{3}"]
    assert [each.is_in_newest_turn for each in images_in(request)] == [False, False, True]
    assert {each.param for each in images_in(request)} == {field}


def test_a_tools_result_holds_images_on_every_api():
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text("a"), block(b"1")]}
    outputs = [
        {"type": f"{kind}_call_output", "call_id": "1", "output": [text("a"), item(b"1")]}
        for kind in ("function", "custom_tool")
    ]
    from_ollama = {"role": "tool", "content": "a[img]", "images": [in_base64(b"1")]}
    for request in (
        read(ChatCompletion, messages=[{"role": "tool", "content": [text("a"), part(b"1")]}]),
        read(MessagesCall, messages=[user(result)]),
        *(read(ResponsesCall, input=[output]) for output in outputs),
        read(OllamaChat, messages=[from_ollama]),
    ):
        assert (request.prompt.messages[0].role, outline(request)) == ("tool", ["a{1}"])
        assert not images_in(request)[0].is_in_newest_turn
    failed = read(MessagesCall, messages=[user(result | {"is_error": True})])
    assert outline(failed) == ["Error: a{1}"]


def test_a_document_holds_images():
    source = {"type": "content", "content": [text("a"), block(b"1")]}
    document = {"type": "document", "title": "T", "source": source}
    assert outline(read(MessagesCall, messages=[user(document, text("b"))])) == ["T\na{1}b"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a", "{1}{2}a"),
        ("", "{1}{2}"),
        ("a[img]b", "{2}a{1}b"),
        ("[img]a[img][img]", "{1}a{2}[img]"),
    ],
)
def test_ollamas_images_go_where_ollama_puts_them(content, expected):
    images = [in_base64(b"1"), in_base64(b"2")]
    message = {"role": "user", "content": content, "images": images}
    assert outline(read(OllamaChat, messages=[message])) == [expected]
    assert outline(read(OllamaGenerate, system="S", prompt=content, images=images)) == [
        "S",
        expected,
    ]


def test_ollamas_generate_refuses_images_that_no_model_or_not_this_one_would_see():
    body = {"prompt": "a", "images": [in_base64(FILE)]}
    for members in ({"raw": True}, {"suffix": "b"}):
        with pytest.raises(ApiError, match="`images` with `raw` or `suffix` is not supported"):
            read(OllamaGenerate, **body, **members)
    with pytest.raises(ApiError, match="`images` is not supported"):
        without_images(read(OllamaGenerate, **body))


@pytest.mark.parametrize(
    "url",
    [
        data_url(FILE),
        data_url(FILE).rstrip("="),
        in_base64(FILE),
        base64.encodebytes(FILE).decode().replace("\n", "\r\n"),
        f"data:;base64,{base64.urlsafe_b64encode(FILE).decode()}",
        f" DATA:application/octet-stream;name=a.jpg;BASE64, {in_base64(FILE)}\n",
    ],
    ids=["usual", "no padding", "bare", "lines", "URL-safe", "odd header"],
)
def test_base64_is_read_as_clients_send_it(url):
    for given in (by_url(url), {"type": "image_url", "image_url": url}):
        (image,) = images_in(read(ChatCompletion, messages=[user(given)]))
        assert (image.data, image.digest, image.fault) == (FILE, hashlib.sha256(FILE).digest(), "")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (by_url("https://example.invalid/cat"), "send the file's own bytes"),
        (by_url("/home/me/my cat.jpeg"), "a URL or a path"),
        (by_url("C:\\cat"), "a URL or a path"),
        ({"type": "image", "source": {"type": "url", "url": "file:///cat"}}, "a URL or a path"),
        ({"type": "image", "source": {"type": "file", "file_id": "f"}}, "a file's id"),
        ({"type": "input_image", "file_id": "f"}, "a file's id"),
        (by_url("data:image/svg+xml,<svg/>"), "not in base64"),
        (by_url("data:image/png;base64,b'AAAA'"), "not valid base64"),
        (by_url("AAAA\N{HORIZONTAL ELLIPSIS}"), "not valid base64"),
        (by_url("AAAAA"), "not valid base64"),
        (by_url(""), "empty"),
        (part(FILE * 2), "larger than"),
    ],
)
def test_a_bad_image_is_refused_by_its_number_and_only_in_the_newest_turn(
    monkeypatch, given, cause
):
    monkeypatch.setattr(image_sources, "MAX_FILE_BYTES", len(FILE))
    turn = user(part(b"1"), given, text("a"), part(b"3"))
    with pytest.raises(ApiError, match=f"Image 2 of 3 cannot be used.*{cause}"):
        without_faulty_images(read(ChatCompletion, messages=[turn]))

    later = read(ChatCompletion, messages=[turn, ANSWER, user(text("b"))])
    fault = images_in(later)[1].fault
    noted = outline(without_faulty_images(later))[0]
    assert noted == f"{{1}}[An image was left out here. {fault}]\na{{3}}"
    assert outline(without_images(later))[0].count("since you can read only text") == 3


def test_a_fault_that_is_found_later_is_refused_alike():
    request = read(ChatCompletion, messages=[user(part(FILE))])
    assert without_faulty_images(request) == request
    with pytest.raises(ApiError, match=r"^The image cannot be used\. It is cut\.$"):
        without_faulty_images(with_images(request, lambda each: replace(each, fault="It is cut.")))


def test_for_a_model_that_does_not_see_each_note_has_its_own_line():
    turn = user(part(b"1"), text("a"), part(b"2"), part(b"3"), text("b"), part(b"4"))
    request = without_images(read(ChatCompletion, messages=[turn, ANSWER, user(text("c"))]))
    assert outline(request)[0].split("\n") == [NOTE, "a", NOTE, NOTE, "b", NOTE]


def test_an_image_where_only_text_can_be_becomes_a_note():
    thought = {"role": "thinking", "content": [part(b"1")]}
    begun = {"role": "assistant", "content": [part(b"2")]}
    messages = [user(text("a")), thought, ANSWER, user(text("b")), begun]
    chat = read(ChatCompletion, messages=messages, continue_final_message=True).prompt
    assert chat.messages[1].reasoning == chat.answer_start == NOTE


def test_half_characters_in_a_text_cannot_stand_for_an_image():
    request = read(ChatCompletion, messages=[user(part(b"1"), text("\ud8000\ud800"))])
    assert outline(request) == ["{1}\ufffd0\ufffd"]


def test_the_number_of_images_has_a_limit():
    images = [part(b"1")] * MAX_IMAGES
    assert len(images_in(read(ChatCompletion, messages=[user(*images)]))) == MAX_IMAGES
    with pytest.raises(ApiError, match="more than 1,000 images"):
        read(ChatCompletion, messages=[user(*images, part(b"1"))])
