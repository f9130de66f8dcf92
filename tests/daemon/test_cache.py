"""The KV cache in the real daemon, for each kind of model."""

import json
import random
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.daemon import BY_LOOKUP, Daemon, sdcpd, wait_for
from tests.support.texts import STORY
from tests.support.tiny_gguf import write_gguf

PLAINLY = {"speculative": False, "cache_prompt": False}


def complete(daemon, prompt, **fields):
    request = {"prompt": prompt, "temperature": 0, "max_tokens": 30} | fields
    response = daemon.send("/v1/completions", request)
    reply = json.load(response)
    assert response.status == 200, reply
    return reply["choices"][0]["text"], reply["timings"]


def wait_until_saved(daemon, num_tokens=1):
    """On a busy machine saving can pause for long, so a quiet disk alone proves nothing."""

    def unchanged_for_a_while():
        readings.append(daemon.status()["cache"]["disk"]["bytes"])
        return readings[-1] >= least_bytes and readings[-20:] == readings[-1:] * 20

    token_bytes = daemon.instances("verifier")[0]["kv_bytes"] // daemon.status()["context"]
    least_bytes = num_tokens * token_bytes
    readings = []
    wait_for(unchanged_for_a_while)


@pytest.mark.parametrize("architecture", ["qwen3", "llama", "gemma3"])
def test_other_families_give_the_same_text_drafted_cached_and_restarted(tmp_path, architecture):
    model = write_gguf(tmp_path / "model.gguf", architecture)
    edited = STORY[:400] + "And then?"
    # For so many sessions Gemma keeps all of its KV, and so can go on from any token.
    with Daemon(tmp_path, model, sessions=16) as daemon:
        expected = [complete(daemon, prompt, **PLAINLY)[0] for prompt in (STORY, edited)]
        (verifier,) = daemon.instances("verifier")
        assert verifier["speculates"] and verifier["caches"]
        assert complete(daemon, STORY)[0] == expected[0]
        text, timings = complete(daemon, STORY, **BY_LOOKUP)  # drafted from the answer before
        assert text == expected[0] and timings["draft_n_accepted"] > 0
        wait_until_saved(daemon, timings["cache_n"])
        daemon.process.kill()
    with Daemon(tmp_path, model, sessions=16) as daemon:
        text, timings = complete(daemon, edited)
        assert text == expected[1] and timings["cache_n"] > 250
        assert complete(daemon, STORY)[0] == expected[0]


def test_real_kv_is_loaded_after_other_conversations_and_a_restart_until_cleared(
    tmp_path, model_135m
):
    def hits(tier):
        return json.loads(sdcpd("cache", "stats", "--json", **where).stdout)[tier]["hits"]

    where = {"state_dir": tmp_path / "state"}
    with Daemon(tmp_path, model_135m, context=256) as daemon:
        cold, timings = complete(daemon, STORY, max_tokens=12)
        length = timings["prompt_n"]
        wait_until_saved(daemon, length)
        complete(daemon, "7" * 100, max_tokens=1)
        text, timings = complete(daemon, STORY, max_tokens=12)
        assert (text, timings["cache_n"]) == (cold, length - 1) and hits("memory")
    with Daemon(tmp_path, model_135m, context=256) as daemon:
        text, timings = complete(daemon, STORY, max_tokens=12)
        assert (text, timings["cache_n"]) == (cold, length - 1) and hits("disk")
        sdcpd("cache", "clear", **where)
        assert not list(daemon.state.glob("cache/blocks/*"))
        timings = complete(daemon, STORY[:100], max_tokens=1)[1]
        assert timings["cache_n"] == 0
        wait_until_saved(daemon, timings["prompt_n"])
    with Daemon(tmp_path, model_135m, context=256, kernels="off") as daemon:
        assert complete(daemon, STORY[:100], max_tokens=1)[1]["cache_n"] == 0
        assert "Paris" in daemon.say("What is the capital of France?", max_tokens=20)
    assert "disk" in sdcpd("cache", "stats", **where).stdout
    sdcpd("cache", "clear", **where)
    assert not list(daemon.state.glob("cache/blocks/*"))


def test_hundreds_of_varied_requests_leave_everything_flat(tmp_path, tiny_model):
    budgets = {"cache_memory": "1 MiB", "cache_disk": "2 MiB", "sessions": 3}
    randomness = random.Random(0)

    def some_request():
        start = random.Random(randomness.randrange(30)).choices(range(4, 260), k=300)
        prompt = start[: randomness.randint(1, 300)] + randomness.choices(range(4, 260), k=5)
        sampling = randomness.choice(
            [{}, {"temperature": 1}, {"temperature": 1, "seed": 1}, {"stop": "e"}]
        )
        return {"prompt": prompt, "max_tokens": randomness.randint(1, 4), **sampling}

    def usage_after(count):
        with ThreadPoolExecutor(3) as pool:
            list(
                pool.map(
                    lambda fields: complete(daemon, **fields),
                    [some_request() for _ in range(count)],
                )
            )
        wait_until_saved(daemon)
        # Forked children are left out, since spare ones come and go with the timing of requests.
        serve = daemon.processes()[0]
        tiers, processes = daemon.status()["cache"], [serve, *serve.children()]
        assert all(tier["bytes"] <= tier["budget_bytes"] for tier in tiers.values())
        assert tiers["memory"]["leases"] == daemon.status()["sessions"]["active"] == 0
        assert sum(p.stat().st_size for p in daemon.state.glob("cache/*/*")) < 3 << 20
        # For each of those, `serve` holds two descriptors and the fork server one.
        num_forked = len(daemon.processes()) - len(processes)
        descriptors = sum(p.num_fds() for p in processes) - 3 * num_forked
        return sum(p.memory_info().rss for p in processes), descriptors

    with Daemon(tmp_path, tiny_model, **budgets) as daemon:
        memory, descriptors = usage_after(100)
        shutil.rmtree(daemon.state / "cache")
        later_memory, later_descriptors = usage_after(200)
        assert later_memory < 1.03 * memory and later_descriptors <= descriptors + 2
        assert all(tier["hits"] for tier in daemon.status()["cache"].values())
        assert daemon.log.read_text().count("WARNING") <= 1


def test_when_the_commit_log_cannot_be_written_requests_fail_and_then_recover(
    tmp_path, capitals_model
):
    with Daemon(tmp_path, capitals_model, cache_disk=0) as daemon:
        before = daemon.say("Hi", max_tokens=40)
        serve, text = daemon.processes()[0], ""
        with pytest.raises(openai.APIError, match="commit log cannot be written"):
            for chunk in daemon.chat("Hi", max_tokens=2000, stream=True, extra=PLAINLY):
                text += chunk.choices[0].delta.content or ""
                # Every page of LMDB's but its first two now fails, as on a broken disk.
                serve.rlimit(resource.RLIMIT_FSIZE, (8192, resource.RLIM_INFINITY))
        serve.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        wait_for(
            lambda: daemon.send("/v1/completions", {"prompt": "a", "max_tokens": 1}).status == 200
        )
        after = daemon.say("Hi", max_tokens=len(text) + 40)
        assert after.startswith(text) and after.startswith(before)
        assert not (daemon.state / "cache").exists()
