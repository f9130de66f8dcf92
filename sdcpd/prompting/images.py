"""Finds, changes and leaves out the images in a request.

An image that the model cannot be shown is refused in the user's newest turn, since the answer would
be about something unseen. In a tool's result or an earlier turn a note takes its place, since a
client resends those for ever and could never get past a refusal.
"""

import logging
from collections.abc import Callable
from dataclasses import replace

from sdcpd.api_errors import ApiError, unsupported
from sdcpd.prompting.request import Chat, ChatMessage, GenerationRequest, Image

BAD_IMAGE = "invalid_image"

log = logging.getLogger(__name__)


def images_in(request: GenerationRequest) -> list[Image]:
    """Lists the images in the order of the messages, with any that have a `fault`."""
    messages = request.prompt.messages if isinstance(request.prompt, Chat) else ()
    return [image for message in messages for image in message.images]


def with_images(request: GenerationRequest, change: Callable[[Image], Image]) -> GenerationRequest:
    return _with_messages(request, lambda m: replace(m, images=tuple(map(change, m.images))))


def without_images(request: GenerationRequest, why_blind: str | None = None) -> GenerationRequest:
    """Returns the request for a model that does not see. Raises ApiError for the newest turn."""
    images = images_in(request)
    if refused := [image for image in images if image.is_in_newest_turn]:
        kind, param = refused[-1].kind, refused[-1].param
        error = unsupported("`images`" if param == "images" else f"Content of type {kind!r}", param)
        raise ApiError(f"{error} {why_blind}", param, code=error.code) if why_blind else error
    if kinds := dict.fromkeys(f"content of type {image.kind!r}" for image in images):
        log.info("Left out of a request: %s", "; ".join(kinds))
    return _with_messages(request, as_text)


def without_faulty_images(request: GenerationRequest) -> GenerationRequest:
    """Leaves out the images that have a `fault`. Raises ApiError for one in the newest turn."""
    images = images_in(request)
    faulty = [(number, image) for number, image in enumerate(images, 1) if image.fault]
    for number, image in faulty:
        if image.is_in_newest_turn:
            which = f"Image {number} of {len(images)}" if len(images) > 1 else "The image"
            raise ApiError(f"{which} cannot be used. {image.fault}", image.param, code=BAD_IMAGE)
    if faulty:
        log.info("Left out of a request: image %d. %s", faulty[-1][0], faulty[-1][1].fault)
    return _with_messages(request, lambda message: _with_notes(message, _note_on_fault))


def as_text(message: ChatMessage) -> ChatMessage:
    """Puts a note in the place of each image."""
    return _with_notes(message, _note_on_unseen)


def _note_on_unseen(image: Image) -> str:
    return f"[Content of type {image.kind} was left out here, since you can read only text.]"


def _note_on_fault(image: Image) -> str:
    return image.fault and f"[An image was left out here. {image.fault}]"


def _with_notes(message: ChatMessage, note_on: Callable[[Image], str]) -> ChatMessage:
    """Replaces each image that has a note with that note, on a line of its own."""
    pieces: list[str] = []
    kept: list[Image] = []
    position = growth = 0
    ends = [*(image.offset for image in message.images[1:]), len(message.content)]
    for image, end in zip(message.images, ends, strict=False):
        if note := note_on(image):
            line = "\n" * bool(image.offset + growth) + note + "\n" * (end > image.offset)
            pieces += [message.content[position : image.offset], line]
            position = image.offset
            growth += len(line)
        else:
            kept.append(replace(image, offset=image.offset + growth))
    return replace(
        message, content="".join([*pieces, message.content[position:]]), images=tuple(kept)
    )


def _with_messages(
    request: GenerationRequest, change: Callable[[ChatMessage], ChatMessage]
) -> GenerationRequest:
    """Applies `change` to the messages that have images."""
    if not isinstance(chat := request.prompt, Chat):
        return request
    messages = tuple(change(message) if message.images else message for message in chat.messages)
    return replace(request, prompt=replace(chat, messages=messages))
