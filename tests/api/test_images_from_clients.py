"""Images from the official clients, to a real daemon whose model sees."""

import io
import json

import anthropic
import ollama
import openai
import pytest
from PIL import ExifTags, Image

from sdcpd.api.body_reader import MAX_BODY_BYTES
from tests.support.daemon import Daemon
from tests.support.pictures import data_url, file_of, in_base64, plain
from tests.support.seeing_models import image_part, picture, write_seeing_model

PICTURE = picture()
CUT = PICTURE[: len(PICTURE) // 2]
GREEDY = {"temperature": 0, "logprobs": True}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images-from-clients")
    model, _ = write_seeing_model(folder / "model", "qwen3vl", alphabet="abcdefgh")
    with Daemon(folder, model, "none", models_dir=folder / "store") as running:
        running.claude = anthropic.Anthropic(base_url=running.url, api_key="none", max_retries=0)
        running.ollama = ollama.Client(running.url)
        yield running


def question(*files):
    return {"role": "user", "content": [*map(image_part, files), {"type": "text", "text": "What?"}]}


def block(data):
    source = {"type": "base64", "media_type": "image/png", "data": in_base64(data)}
    return {"type": "image", "source": source}


# Each of these asks the same about a file, and returns the answer and the length of the prompt.


def by_chat(daemon, data):
    reply = daemon.chat([question(data)], max_tokens=12, temperature=0)
    return reply.choices[0].message.content, reply.usage.prompt_tokens


def by_responses(daemon, data):
    content = [
        {"type": "input_image", "image_url": data_url(data)},
        {"type": "input_text", "text": "What?"},
    ]
    reply = daemon.client.responses.create(
        model="local",
        input=[{"role": "user", "content": content}],
        max_output_tokens=12,
        temperature=0,
    )
    return reply.output_text, reply.usage.input_tokens


def by_messages(daemon, data):
    reply = daemon.claude.messages.create(
        model="local",
        messages=[{"role": "user", "content": [block(data), {"type": "text", "text": "What?"}]}],
        max_tokens=12,
        extra_body={"temperature": 0},
    )
    return reply.content[0].text, reply.usage.input_tokens + reply.usage.cache_read_input_tokens


def by_ollama_chat(daemon, data):
    message = {"role": "user", "content": "What?", "images": [data]}
    reply = daemon.ollama.chat("local", [message], options={"temperature": 0, "num_predict": 12})
    return reply.message.content, reply.prompt_eval_count


def by_ollama_generate(daemon, data):
    options = {"temperature": 0, "num_predict": 12}
    reply = daemon.ollama.generate("local", "What?", images=[data], options=options)
    return reply.response, reply.prompt_eval_count


WAYS = [by_chat, by_responses, by_messages, by_ollama_chat, by_ollama_generate]
REFUSALS = (openai.BadRequestError, anthropic.BadRequestError, ollama.ResponseError)


def impression(daemon, messages):
    """Returns the first token's logprob, which shows the least change in the model's input."""
    return daemon.chat(messages, max_tokens=1, **GREEDY).choices[0].logprobs.content[0].logprob


def test_every_api_gives_the_same_answer_about_a_picture(daemon):
    assert len({ask(daemon, PICTURE) for ask in WAYS}) == 1
    assert by_chat(daemon, picture(192, 128))[1] > by_chat(daemon, PICTURE)[1]


@pytest.mark.parametrize("ask", WAYS)
def test_every_api_names_what_is_wrong_with_a_file(daemon, ask):
    for data, cause in [(CUT, "PNG file is cut short"), (plain(format="BMP"), "format is BMP")]:
        with pytest.raises(REFUSALS, match=f"The image cannot be used.*{cause}") as refusal:
            ask(daemon, data)
        assert refusal.value.status_code == 400


def test_the_model_sees_the_same_pixels_whatever_file_they_came_in(daemon):
    upright = Image.open(io.BytesIO(PICTURE))
    lying = upright.transpose(Image.Transpose.ROTATE_90)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    expected = impression(daemon, [question(PICTURE)])
    for data in (
        file_of(lying, "WEBP", lossless=True, exif=exif),
        file_of(upright, "GIF"),
        PICTURE + bytes(MAX_BODY_BYTES),
    ):
        assert impression(daemon, [question(data)]) == expected
    assert impression(daemon, [question(file_of(lying))]) != expected


def test_an_agent_reads_a_screenshot_and_goes_on_after_a_bad_one(daemon):
    def after(data):
        call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": "1", "content": [image_part(data)]}
        return impression(daemon, [question(), {"role": "assistant", "tool_calls": [call]}, result])

    assert len({after(PICTURE), after(picture(seed=1)), after(CUT)}) == 3
    assert "Left out of a request: image 1. The PNG file is cut short" in daemon.log.read_text()


def test_the_prompt_can_be_shown_with_its_images_places(daemon):
    with daemon.send("/apply-template", {"messages": [question(PICTURE, PICTURE)]}) as response:
        assert "<|user|><__media__><__media__>What?" in json.load(response)["prompt"]
