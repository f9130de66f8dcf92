"""Checks that a daemon reads an image as llama.cpp's own helpers do on the CPU."""

import asyncio
import base64
from pathlib import Path
from typing import Any

import numpy as np

from sdcpd.cli.self_test.reference import PROBE_LIMIT_S, CheckFailed, token_ids
from sdcpd.cli.self_test.sandbox import Sandbox
from sdcpd.generated.pictures import picture
from sdcpd.planning.probing import ask_probe
from sdcpd.protocol.sampling import Logits

PICTURE_SIZE = (144, 80)
ANSWER_TOKENS, TOP_LOGPROBS = 4, 20
# For the likeliest tokens' logits, as a share of the deviation of all. Rounding moves them by
# about 0.1%, and 16 lost inputs of one of the projector's matrices by 20%.
TOLERANCE = 0.05


async def check_images(sandbox: Sandbox) -> str:
    model, projector = await asyncio.to_thread(sandbox.seeing_model)
    file = picture(*PICTURE_SIZE)
    url = f"data:image/png;base64,{base64.b64encode(file).decode()}"
    body = {
        "messages": [
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
        ],
        "max_tokens": ANSWER_TOKENS,
        "temperature": 0,
        "logprobs": True,
        "top_logprobs": TOP_LOGPROBS,
    }
    # Other checks cover the type of KV, whose rounding would hide a fault in the encoder.
    async with sandbox.daemon(model, model, kv_type="f16") as daemon:
        reply = await daemon.server.api.ask("POST", "/v1/chat/completions", body)
        instances = (await daemon.ready())["instances"]
    kernels = next(each["kernels"] for each in instances if each["role"] == "image encoder")
    places = reply["choices"][0]["logprobs"]["content"]
    if len(places) != ANSWER_TOKENS:
        raise CheckFailed(f"The answer had {len(places)} of {ANSWER_TOKENS} tokens.")
    answer = _ids_of(places)
    expected = await asyncio.to_thread(reference_logits, model, projector, file, answer)
    errors = [_error(p["top_logprobs"], row) for p, row in zip(places, expected, strict=True)]
    if not (worst := np.max(errors)) <= TOLERANCE:  # NaN too
        raise CheckFailed(
            f"With the encoder on {kernels}, the logits after a picture differ from the "
            f"reference by {worst:.1%}, which is over {TOLERANCE:.0%}."
        )
    return (
        f"encoder on {kernels}; the logits after a picture are within {worst:.2%} of the reference"
    )


def reference_logits(model: Path, projector: Path, file: bytes, answer: list[int]) -> Logits:
    question, prompt = "probe.stock_images:stock_logits", ("<|user|>", file, "</s><|assistant|>")
    logits: Logits = ask_probe(question, model, projector, prompt, answer, limit_s=PROBE_LIMIT_S)
    return logits


def _ids_of(entries: Any) -> list[int]:
    ids = token_ids()
    if any(each["token"] not in ids for each in entries):
        raise CheckFailed("One of the likeliest tokens is one that the model never writes.")
    return [ids[each["token"]] for each in entries]


def _error(likeliest: Any, expected: Logits) -> float:
    # A row's logprobs and its logits differ by a constant, which a deviation ignores.
    differences = [each["logprob"] for each in likeliest] - expected[_ids_of(likeliest)]
    return float(differences.std() / expected.std())
