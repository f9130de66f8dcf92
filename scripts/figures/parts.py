"""The measurements behind the figures, the most important first, and the prompts of each."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from scripts.figures.servers import (
    IK_EDITS,
    IK_FLASH,
    IK_FOUR,
    IK_FOUR_FLASH,
    IK_PLAIN,
    IK_SUFFIX,
    LLAMA_EDITS,
    LLAMA_EMBEDDINGS,
    LLAMA_FOUR,
    LLAMA_LONG,
    LLAMA_NGRAM,
    LLAMA_PLAIN,
    OURS,
    OURS_EMBEDDINGS,
    OURS_UNDRAFTED,
    Way,
)
from sdcpd.bench.prompts import REWRITE_PROMPTS, Prompt, read_prompts

Q4_0 = "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_0"
Q4_K_M = "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B:Q4_K_M"
SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct:Q4_0"
# By the name of the part. The suite makes its own prompts, and starts its own servers.
SEEING = {
    f"images-{tag.lower()}": f"HuggingFaceTB/SmolVLM-256M-Instruct:{tag}" for tag in ("Q8_0", "F16")
}
ENCODER = "sentence-transformers/all-MiniLM-L6-v2:F16"
# The suite makes its own model, and starts its own servers.
GENERATED = "generated"
# The models of scripts/random_model.py, with llama.cpp's file for the vocabulary of each.
VOCABULARIES = {
    "qwen3.5-2b": "ggml-vocab-qwen35.gguf",
    "gemma4-e2b": "ggml-vocab-gemma-4.gguf",
    "qwen3-moe": "ggml-vocab-qwen2.gguf",
}
# The name under which the daemon is asked not to speculate.
PLAIN = "plain"
CUT_CHARACTERS = 1000
SHORT_CHARACTERS = 400


def whole(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Orders the prompts so that each task has one before any has another."""
    counts: Counter[str] = Counter()

    def place_in_task(prompt: Prompt) -> int:
        counts[prompt.task] += 1
        return counts[prompt.task]

    return sorted(prompts, key=place_in_task)


def cut(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Takes the middle out of long prompts, whose prefill would use up most of a part's time."""
    half = CUT_CHARACTERS // 2
    return [
        Prompt(p.task, f"{p.text[:half]} ... {p.text[-half:]}") if len(p.text) > 2 * half else p
        for p in whole(prompts)
    ]


def short(prompts: Sequence[Prompt]) -> list[Prompt]:
    return [prompt for prompt in whole(prompts) if len(prompt.text) <= SHORT_CHARACTERS]


def short_then_long(prompts: Sequence[Prompt]) -> list[Prompt]:
    return sorted(whole(prompts), key=lambda prompt: len(prompt.text) > SHORT_CHARACTERS)


def rewrites(prompts: Sequence[Prompt]) -> list[Prompt]:
    return read_prompts(REWRITE_PROMPTS)


@dataclass(frozen=True)
class Part:
    """One run of `sdcpd bench`, or of scripts/time_embeddings.py for the encoder."""

    name: str
    model: str
    ways: tuple[Way, ...]
    prompts: Callable[[Sequence[Prompt]], list[Prompt]]
    flags: str
    # What it takes on two slow cores: for its steps, which is also their limit, and for the rest.
    steps_s: int
    rest_s: int
    # Added to every request.
    extra: dict[str, Any] = field(default_factory=dict)
    # Whether the daemon is also asked under the name PLAIN.
    has_plain: bool = False


_ALL_WAYS = (LLAMA_NGRAM, IK_PLAIN, IK_SUFFIX, OURS)
# Over whole prompts ik_llama.cpp's speculation pays, and its flash attention may too.
_GREEDY_WAYS = (LLAMA_NGRAM, IK_SUFFIX, IK_FLASH, OURS)
_UNDRAFTED_WAYS = (LLAMA_PLAIN, IK_PLAIN, OURS_UNDRAFTED)
_SIX = "--first 6 --max-tokens 64"
_FAMILY = "--first 5 --max-tokens 16"
# Without top-k, ik_llama.cpp sorts the whole vocabulary for each token.
_USUAL_CUTS = {"top_k": 40, "top_p": 0.95, "min_p": 0.05}
_NO_DRAFTS = {"speculative": False}
_NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}

PARTS = (
    Part("greedy", Q4_0, _GREEDY_WAYS, whole, "--first 12 --max-tokens 96", 480, 15),
    Part("sampled", Q4_0, _ALL_WAYS, cut, f"{_SIX} --temperature 0.8", 150, 15, _USUAL_CUTS),
    Part(
        "edits",
        Q4_0,
        (LLAMA_EDITS, IK_PLAIN, IK_EDITS, OURS),
        rewrites,
        "--max-tokens 128",
        160,
        5,
    ),
    Part("tasks", Q4_0, (OURS,), cut, "--first 24 --max-tokens 48", 180, 0, has_plain=True),
    Part(
        "clients",
        Q4_0,
        (LLAMA_FOUR, IK_FOUR, IK_FOUR_FLASH, OURS),
        short,
        "--first 16 --clients 4 --max-tokens 64",
        200,
        10,
    ),
    Part(
        "long",
        Q4_0,
        (LLAMA_LONG, IK_SUFFIX, IK_FLASH, OURS),
        short_then_long,
        "--first 6 --shared-tokens 2000 --max-tokens 48",
        130,
        170,
    ),
    Part("k-quants", Q4_K_M, _ALL_WAYS, cut, _SIX, 160, 20),
    Part("smollm3", SMOLLM3, _ALL_WAYS, cut, _SIX, 300, 30, _NO_THINKING),
    Part("passes", Q4_0, (), whole, "--suite passes", 40, 5),
    Part("overhead", Q4_0, (), cut, "--suite overhead --first 6 --max-tokens 96", 35, 12),
    Part("short", GENERATED, (), whole, "--suite short", 75, 25),
    Part("core", SMALL, (LLAMA_PLAIN,), short, "--suite core --max-tokens 48", 100, 20),
    Part("disk", Q4_0, (LLAMA_PLAIN,), short, "--suite disk --max-tokens 24", 90, 15),
    # ik_llama.cpp aborts while it answers with this model.
    Part(
        "qwen3.5-2b",
        "qwen3.5-2b",
        (LLAMA_PLAIN, OURS_UNDRAFTED),
        short,
        _FAMILY,
        25,
        20,
        _NO_DRAFTS,
    ),
    Part("gemma4-e2b", "gemma4-e2b", _UNDRAFTED_WAYS, short, _FAMILY, 40, 25, _NO_DRAFTS),
    Part("qwen3-moe", "qwen3-moe", _UNDRAFTED_WAYS, short, _FAMILY, 25, 25, _NO_DRAFTS),
    Part("cache", SMALL, (), short_then_long, "--suite cache --first 3 --max-tokens 32", 50, 14),
    *(
        Part(name, model, (), whole, "--suite images --first 3", 400, 140)
        for name, model in SEEING.items()
    ),
    Part("embeddings", ENCODER, (LLAMA_EMBEDDINGS, OURS_EMBEDDINGS), whole, "", 15, 5),
)
