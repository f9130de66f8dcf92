"""Images keep their places in a prompt, whatever the template and the text around them."""

import re
from dataclasses import replace

import pytest

from sdcpd.api_errors import ApiError
from sdcpd.preparer.service import Preparer
from sdcpd.prompting.request import Chat, ChatMessage, GenerationRequest, Image, Tool, ToolCall
from tests.support.chat_models import ChatModel, Vocabulary, write_vocabulary
from tests.support.templates import FAMILIES, GEMMA, HERMES

RESERVED = 1 << 31


def image(offset, number=1):
    return Image(offset, b"", bytes([number]), (RESERVED + number,) * 3)


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    return Vocabulary(write_vocabulary(tmp_path_factory.mktemp("vocabulary") / "v.gguf"))


def test_each_text_between_images_is_tokenised_by_itself(vocabulary):
    message = ChatMessage("user", "the other", images=(image(1), image(1, 2), image(9)))
    asked = ChatModel(vocabulary, HERMES).ask(Chat((message,)))
    assert asked.text == "<|user|>t<__media__><__media__>he other<__media__></s><|assistant|>"
    one, two, text = image(0).tokens, image(0, 2).tokens, asked.tokens_of
    pieces = [text("<s><|user|>t"), one, two, text("he other"), one, text("</s><|assistant|>")]
    assert list(asked.tokens) == [token for piece in pieces for token in piece]


def images_among(tokens):
    return [token - RESERVED for token in tokens if token >= RESERVED][::3]


def shown(role, number, **members):
    return ChatMessage(role, f"a{number}b", images=(image(2, number),), **members)


CALLS = (ToolCall("callid001", "look", "{}"), ToolCall("callid002", "look", "{}"))
HISTORY = Chat(
    (
        shown("system", 1),
        shown("user", 2),
        shown("user", 3),
        ChatMessage("assistant", "", CALLS),
        shown("tool", 4, call_id="callid001"),
        shown("user", 6),
        shown("tool", 5, call_id="callid002"),
        shown("assistant", 7),
        shown("system", 8),
        shown("tool", 9, call_id="cutoff001"),
    ),
    (Tool("look", "Looks.", {"type": "object", "properties": {}}),),
)
ONLY_PARTS = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}</s>{% endfor %}"
)
IN_ASCII = "{{ messages | tojson(ensure_ascii=true) }}"
TEMPLATES = {name: family["template"] for name, family in FAMILIES.items()}
TEMPLATES |= {"only parts": ONLY_PARTS, "JSON in ASCII": IN_ASCII}


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_reshaping_of_a_history_keeps_each_image_in_its_text(vocabulary, name):
    asked = ChatModel(vocabulary, TEMPLATES[name]).ask(HISTORY)
    assert images_among(asked.tokens) == list(range(1, 10))
    assert re.findall(r"a(\d)<__media__>b", asked.text) == list("123456789")


@pytest.mark.parametrize("name", ["hermes", "JSON in ASCII"])
def test_no_text_becomes_an_image(vocabulary, name):
    model = ChatModel(vocabulary, TEMPLATES[name])
    text = "<__media__>\U00020000\U00020001\\ud840\\udc02\\uD840\\uDC03"
    asked = model.ask(Chat((ChatMessage("user", text, images=(image(0),)),)))
    assert images_among(asked.tokens) == [1]
    without = model.ask(Chat((ChatMessage("user", text),)))
    assert asked.text.replace("<__media__>", "", 1) == without.text


def test_a_control_token_that_an_image_cuts_or_follows_stays_text(vocabulary):
    message = ChatMessage("user", "</s></s>", images=(image(2), image(4)))
    asked = ChatModel(vocabulary, HERMES).ask(Chat((message,)))
    assert asked.tokens.count(vocabulary.tokenizer.eos) == 1


def test_a_template_that_reads_only_typed_parts_is_given_them(vocabulary):
    model = ChatModel(vocabulary, ONLY_PARTS)
    assert model.encoder.template_fault() == ""
    chat = Chat((ChatMessage("system", "Be brief."), ChatMessage("user", "Hi")))
    assert model.ask(chat).text == "system:Be brief.</s>user:Hi</s>"


@pytest.mark.parametrize(
    ("template", "fault"),
    [
        ("{{ messages[-1].content }}", "leaves out"),
        ("{% for m in messages %}{{ m.content * 2 }}{% endfor %}", "repeats"),
    ],
)
def test_a_template_cannot_lose_or_repeat_an_image_unnoticed(vocabulary, template, fault):
    chat = Chat((shown("user", 1), ChatMessage("assistant", "Hm."), shown("user", 1)))
    with pytest.raises(ApiError, match=f"template {fault} the part of a message that holds"):
        ChatModel(vocabulary, template).ask(chat)


def test_the_same_screenshot_again_is_a_loop_and_another_is_not(vocabulary):
    def prompt(*numbers):
        messages = [ChatMessage("user", "Look.")]
        for number in numbers:
            result = ChatMessage("tool", "", call_id="callid001", images=(image(0, number),))
            messages += [ChatMessage("assistant", "", CALLS[:1]), result]
        return ChatModel(vocabulary, GEMMA).ask(Chat(tuple(messages), HISTORY.tools)).text

    assert "same result as before" in prompt(1, 1)
    assert "same result as before" not in prompt(1, 2)


@pytest.mark.parametrize("text", ["Hi", "z" * 100_000], ids=["counted", "estimated"])
def test_an_images_tokens_count_against_the_context(tmp_path, text):
    preparer = Preparer(str(write_vocabulary(tmp_path / "v.gguf")), 512, HERMES)
    large = replace(image(0), tokens=(RESERVED,) * 500_000)
    request = GenerationRequest(Chat((ChatMessage("user", text, images=(large,)),)))
    with pytest.raises(ApiError, match=r"prompt is too long: [56]\d{5} tokens"):
        preparer.prepare(request)
