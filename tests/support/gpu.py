"""A daemon with several generated models, and a judge of what they write on a GPU."""

import json
import re
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import PoolingType

from sdcpd.engine.llama import LlamaModel
from tests.support.commit_logs import NextLog
from tests.support.daemon import DaemonOfModels, user_says
from tests.support.encoders import write_qwen3_encoder
from tests.support.held_stream import HeldStream
from tests.support.real_engine import attach, feed
from tests.support.texts import STORY
from tests.support.tiny_gguf import write_gguf

ALPHABET = "abcdefghijklm"
# It is longer than a block of saved KV, and than the generated models' windows.
PROMPT = STORY[:180]
# A GPU rounds otherwise than the CPU, and otherwise for each size of pass. So where two tokens are
# nearly tied it may take either, and a mixture may pick another expert now and then.
NEAR_TIE = 0.1
MIN_SHARE_AGREED = 0.9
GPU_CODE = re.compile(r"libggml-(cuda|hip|vulkan)|libvulkan|libcuda")


def write_model(folder, name, family="llama", **options):
    """A model in float16, since rounding activations to 8 bits would magnify every difference."""

    def against_repeating(tensor, values):
        # Or a model whose embedding is its output matrix too would only echo its last token.
        if tensor == "output_norm.weight":
            values[1::2] *= -1

    usual = {"alphabet": ALPHABET, "num_layers": 2, "kind": Type.F16, "damage": against_repeating}
    return write_gguf(folder / f"{name}.gguf", family, **usual | options)


def write_encoder(folder):
    return write_qwen3_encoder(folder / "encoder.gguf", PoolingType.LAST, kind=Type.F16)


class GpuDaemon(DaemonOfModels):
    def gpu_bytes(self):
        """What each loaded model says that it has on the GPU."""
        return {each["name"]: each["gpu_bytes"] for each in self.status()["models"]}

    def pids_on_gpu(self):
        """The processes that have loaded a GPU's back end or driver."""
        pids = [each.pid for each in self.processes()]
        return {pid for pid in pids if GPU_CODE.search(Path(f"/proc/{pid}/maps").read_text())}

    def pids(self, *roles):
        return {each["pid"] for role in roles for each in self.instances(role)}

    def ask(self, prompt, max_tokens=16, **extra):
        """Asks for a greedy answer, checks it, and returns it with its timings."""
        log = NextLog(self)
        reply = self.chat(prompt, max_tokens=max_tokens, extra={"ignore_eos": True} | extra)
        self.assert_is_greedy(prompt, log, max_tokens)
        return reply.choices[0].message.content, reply.timings

    def ask_and_kill_verifier(self, prompt, start, max_tokens):
        """Checks an answer whose verifier is killed once it has accepted a draft of `start`."""
        stream = HeldStream(self, prompt, start, max_tokens=max_tokens, extra={"ignore_eos": True})
        stream.verifier.kill()
        stream.read_to_end()
        self.assert_is_greedy(prompt, stream.log, max_tokens)

    def embed(self, texts):
        reply = self.client.embeddings.create(model=self.current, input=texts)
        return [each.embedding for each in reply.data]

    def assert_is_greedy(self, prompt, log, length):
        answer = tokens_of(log)
        assert len(answer) == length
        assert self.share_agreed(prompt, answer) >= MIN_SHARE_AGREED

    def share_agreed(self, prompt, answer):
        """The share of an answer's tokens that plain llama.cpp on the CPU might have chosen."""
        body = {"model": self.current, "messages": user_says(prompt)}
        with self.send("/tokenize", body) as response:
            before = json.load(response)["tokens"]
        model = LlamaModel(self.paths[self.current], attach("off"), 1024, 1, 1)
        logits = feed(model, before + answer[:-1], 128)[len(before) - 1 :]
        model.close()
        chosen = logits[np.arange(len(answer)), answer]
        return np.mean(logits.max(axis=1) - chosen <= NEAR_TIE)


def tokens_of(log):
    return [token for record in log.records() for token in record.get("emitted", ())]
