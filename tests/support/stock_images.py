"""Chats with images, and what llama.cpp's own way, or a wrong one, makes of them."""

import contextlib
import ctypes
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType

from sdcpd.engine.library import llama
from sdcpd.engine.projector import mtmd
from sdcpd.probe.stock_images import CONTEXT, StockReader
from tests.support.plain_llama import log_softmax
from tests.support.seeing_models import image_part, picture, write_seeing_model
from tests.support.tiny_checkpoint import tokenizer_definition

# The models write only these, so a reply's top logprobs are its whole distribution.
ALPHABET = "abcdefghijklmnop"
ASKED = {"max_tokens": 8, "temperature": 0, "logprobs": True, "top_logprobs": len(ALPHABET)}
# A chat is a list of turns, the user's first, and each of those a list of texts and files. Where
# an image keeps its shape, the first here is a wide one of 320 rows, more than a pass usually has.
CHATS = {
    "one image": [[picture(320, 256, seed=1), "Who?"]],
    "two images": [["See", picture(48, 112, seed=2)], ["Yes."], ["And", picture(seed=3), "?"]],
}
# For a logprob, in nats. Rounding moves one by up to 0.01, and each mistake here by 0.25 or more.
TOLERANCE = 0.05
ROLES = ("user", "assistant")


def write_pair(folder, family, **options):
    """In float16, since rounding activations to 8 bits would hide a small fault."""

    def sharpen(name, values):
        # Few of the hybrid's layers attend, and few of their features turn with the position.
        if "attn_q_norm" in name or "attn_output" in name:
            values *= 2.5

    if family == "qwen35":
        options["damage"] = sharpen
    options = {"alphabet": ALPHABET, "kind": GGMLQuantizationType.F16} | options
    return write_seeing_model(folder, family, **options)


def messages_of(chat):
    def part_of(each):
        return image_part(each) if isinstance(each, bytes) else {"type": "text", "text": each}

    return [{"role": ROLES[n % 2], "content": [*map(part_of, turn)]} for n, turn in enumerate(chat)]


def prompt_of(chat):
    """The chat as the generated models' template has it."""
    turns = ([f"<|{ROLES[n % 2]}|>", *turn, "</s>"] for n, turn in enumerate(chat))
    return [*(part for turn in turns for part in turn), "<|assistant|>"]


@dataclass(frozen=True)
class Reading:
    prompt_tokens: int
    text: str
    # For each letter of the text, those of the alphabet in its place.
    logprobs: np.ndarray

    @classmethod
    def of(cls, reply):
        """Takes the JSON of a reply of Chat Completions."""
        places = reply["choices"][0]["logprobs"]["content"]
        tops = [{top["token"]: top["logprob"] for top in each["top_logprobs"]} for each in places]
        logprobs = np.array([[top[letter] for letter in ALPHABET] for top in tops])
        return cls(reply["usage"]["prompt_tokens"], "".join(p["token"] for p in places), logprobs)

    def distance(self, other):
        """The largest difference of a logprob, up to where a near tie has parted the texts."""
        assert self.prompt_tokens == other.prompt_tokens
        shared = [self.text[:n] == other.text[:n] for n in range(ASKED["max_tokens"])]
        return np.abs(self.logprobs - other.logprobs)[shared].max()


def reading_by(daemon, chat):
    return Reading.of(daemon.chat(messages_of(chat), **ASKED).model_dump())


class MistakenReader(StockReader):
    """Places an image's rows itself, and makes one mistake at that, unless it is "none"."""

    def __init__(self, model, projector, mistake):
        super().__init__(model, projector)
        self._mistake = mistake

    def read(self, chunks):
        position, count = llama.llama_pos(0), mtmd.mtmd_input_chunks_size(chunks)
        for index in range(count):
            chunk = mtmd.mtmd_input_chunks_get(chunks, index)
            if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE:
                position.value += self._read_image(chunk, position.value)
            else:
                place = (position.value, 0, CONTEXT, index == count - 1, ctypes.byref(position))
                assert not mtmd.mtmd_helper_eval_chunk_single(
                    self.projector, self.context, chunk, *place
                )

    def _read_image(self, chunk, start):
        """Returns how many positions the image takes."""
        num_rows = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        assert not mtmd.mtmd_encode_chunk(self.projector, chunk)
        shape = num_rows, llama.llama_model_n_embd_inp(self.model)
        rows = np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self.projector), shape).copy()
        tokens = mtmd.mtmd_input_chunk_get_tokens_image(chunk)
        places = [mtmd.mtmd_image_tokens_get_decoder_pos(tokens, start, n) for n in range(num_rows)]
        positions = np.array([[getattr(p, axis) for p in places] for axis in "tyxz"], np.int32)
        length = mtmd.mtmd_input_chunk_get_n_pos(chunk)
        is_causal = not mtmd.mtmd_decode_use_non_causal(self.projector, chunk)
        match self._mistake:
            case "a position for each row":
                positions[:3], length = start + np.arange(num_rows), num_rows
            case "rows for columns":
                positions[[1, 2]] = positions[[2, 1]]
            case "text one position late":
                length += 1
            case "rows in reverse":
                rows = rows[::-1].copy()
            case "no deepstack":
                rows[:, llama.llama_model_n_embd(self.model) :] = 0
            case "the other mask":
                is_causal = not is_causal
            case mistake:
                assert mistake == "none"
        batch = llama.llama_batch(
            n_tokens=num_rows,
            embd=np.ctypeslib.as_ctypes(rows.ravel()),
            pos=np.ctypeslib.as_ctypes(positions.ravel()),
        )
        llama.llama_set_causal_attn(self.context, is_causal)
        assert not llama.llama_decode(self.context, batch)
        llama.llama_set_causal_attn(self.context, True)
        return length


def stock_reading(pair, chat, text, mistake=None):
    """Has the model answer with `text`. Call it in a `fresh_process`."""
    ids = tokenizer_definition()["model"]["vocab"]
    reader = MistakenReader(*pair, mistake) if mistake else StockReader(*pair)
    with contextlib.closing(reader):
        prompt_tokens, logits = reader.logits(prompt_of(chat), [ids[letter] for letter in text])
    return Reading(prompt_tokens, text, log_softmax(logits)[:, [ids[each] for each in ALPHABET]])


def fresh_process():
    """One in which no test has attached our kernels, or opened a GPU."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
