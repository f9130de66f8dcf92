"""Images keep their places in a prompt, whatever the template and the text around them."""

import pytest

from sdcpd.prompting.request import Chat, ChatMessage, Image
from tests.support.chat_models import ChatModel, Vocabulary, write_vocabulary
from tests.support.templates import HERMES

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
