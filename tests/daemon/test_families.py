"""Hybrids, mixtures of experts and windowed models in the real daemon."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from sdcpd.engine.kernels.binary import supported_variants
from sdcpd.models.identity import identify
from sdcpd.models.memory_needs import WINDOW_PERIODS
from tests.support.daemon import BY_LOOKUP, BY_MODEL, Daemon, sdcpd, user_says
from tests.support.held_stream import HeldStream
from tests.support.texts import STORY
from tests.support.tiny_gguf import write_gguf

pytestmark = pytest.mark.skipif(not supported_variants(), reason="our kernels need AVX2")

ALPHABET = "abcdefghijklm"
PLAINLY = {"speculative": False, "cache_prompt": False}
SYSTEM = [{"role": "system", "content": STORY[:500]}]


def ask(daemon, messages, max_tokens=40, **extra):
    reply = daemon.chat(messages, max_tokens=max_tokens, extra=extra)
    return reply.choices[0].message.content, reply.timings


def keeps_only_windows(daemon, model, folder):
    full_bytes = 2048 * identify(model, "model", folder).kv_bytes_per_token
    return daemon.instances("verifier")[0]["kv_bytes"] < full_bytes


def with_mistakes(text, period):
    """A prediction whose drafts are partly accepted and partly rejected."""
    wrong = "".join("#" if n % period == period - 1 else c for n, c in enumerate(text))
    return {"type": "content", "content": wrong}


@pytest.mark.parametrize(
    "family", ["qwen35", "qwen35moe", "qwen3moe", "gemma4", "gpt-oss", "lfm2", "mamba"]
)
def test_the_text_is_the_same_drafted_together_cached_and_across_a_failover(tmp_path, family):
    chats = [SYSTEM + user_says(f"Question {number}, please.") for number in range(4)]
    model = write_gguf(tmp_path / "model.gguf", family, alphabet=ALPHABET)
    with Daemon(tmp_path, model) as daemon:
        (verifier,) = daemon.instances("verifier")
        assert verifier["speculates"] and verifier["caches"] and verifier["identical_output"]
        assert keeps_only_windows(daemon, model, tmp_path) == (family in WINDOW_PERIODS)
        expected = [ask(daemon, chat, 60, **PLAINLY)[0] for chat in chats]

        def drafted(number):
            prediction = with_mistakes(expected[number], 7 + 2 * number)
            return ask(daemon, chats[number], 60, prediction=prediction, **BY_LOOKUP)

        with ThreadPoolExecutor(4) as pool:
            texts, timings = zip(*pool.map(drafted, range(4)), strict=True)
        assert list(texts) == expected
        accepted, proposed = (sum(t[n] for t in timings) for n in ("draft_n_accepted", "draft_n"))
        assert 0 < accepted < proposed

        text, timings = ask(daemon, chats[0], 400, speculative=False)
        # The shorter answer may have ended inside a character.
        assert text.startswith(expected[0].rstrip("\N{REPLACEMENT CHARACTER}"))
        assert timings["cache_n"] > 300
        stream = HeldStream(daemon, chats[0], text, max_tokens=400)
        stream.verifier.kill()
        stream.assert_ends_unchanged()
        assert daemon.status()["sessions"]["failovers"] == 1


@pytest.mark.parametrize("family", ["qwen35", "gemma3"])
def test_a_next_turn_edit_retry_and_restart_start_from_checkpoints(tmp_path, family):
    model = write_gguf(tmp_path / "model.gguf", family, alphabet=ALPHABET)
    first = SYSTEM + user_says(STORY[500:700])

    def computed(daemon, messages):
        text, timings = ask(daemon, messages)
        assert text == ask(daemon, messages, **PLAINLY)[0]
        return timings["prompt_n"]

    with Daemon(tmp_path, model) as daemon:
        assert keeps_only_windows(daemon, model, tmp_path) == (family in WINDOW_PERIODS)
        history = [*first, {"role": "assistant", "content": ask(daemon, first)[0]}]
        second = history + user_says(STORY[:150])
        assert computed(daemon, first) < 30  # a retry
        assert computed(daemon, second) < 220
        assert computed(daemon, history + user_says("No, this.")) < 60  # an edit
        assert computed(daemon, SYSTEM + user_says("A new chat.")) < 60
        ask(daemon, second)  # the edit may have replaced it before it was saved
    with Daemon(tmp_path, model) as daemon:
        assert computed(daemon, second) < 30
        assert computed(daemon, SYSTEM + user_says("Another.")) < 60
        assert daemon.status()["cache"]["disk"]["hits"]


def test_a_hybrid_drafts(tmp_path):
    target = write_gguf(tmp_path / "target.gguf", "qwen35", num_layers=8, alphabet="ab")
    drafter = write_gguf(tmp_path / "drafter.gguf", "qwen35", num_layers=4, alphabet="ab")
    with Daemon(tmp_path, target, drafter) as daemon:
        assert daemon.instances("drafter")[0]["model"] == "drafter"
        text, timings = ask(daemon, "Hello", 100, **BY_MODEL)
        assert text == ask(daemon, "Hello", 100, **PLAINLY)[0]
        assert 0 < timings["draft_n_accepted"] < timings["draft_n"]


def test_the_doctor_and_the_status_say_what_a_model_gets_and_why_not(tmp_path):
    model = write_gguf(tmp_path / "model.gguf", "lfm2")
    report = json.loads(sdcpd("doctor", model, "--json", state_dir=tmp_path).stdout)
    details = {finding["subject"]: finding["detail"] for finding in report}
    assert "checkpoints" in details["cache"] and "is identical" in details["output"]
    with Daemon(tmp_path, model, kv_type="q8_0") as daemon:
        (verifier,) = daemon.instances("verifier")
        assert verifier["recurrent_bytes"] > 0 and verifier["caches"]
        assert list(verifier["why_not"]) == ["identical_output"]
        assert "type of KV" in verifier["why_not"]["identical_output"]
