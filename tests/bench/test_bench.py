import json

import pytest

from sdcpd.bench import measure
from sdcpd.bench.measure import Sample, Workload, describe_servers, run_benchmark
from sdcpd.bench.prompts import OWN_PROMPTS, read_prompts
from sdcpd.bench.report import compare, summarise
from sdcpd.errors import UserError
from tests.support.daemon import BY_LOOKUP, free_port, sdcpd
from tests.support.texts import STORY


@pytest.fixture
def prompts(tmp_path):
    lines = [
        {"category": "copy", "turns": [f"Repeat this text exactly:\n\n{STORY[:200]}", "No"]},
        {"category": "qa", "turns": ["Why is the sky blue?"]},
    ]
    path = tmp_path / "prompts.jsonl"
    path.write_text("\r\n".join(map(json.dumps, lines)) + "\r\n\r\n", encoding="utf-8-sig")
    return path


def test_two_servers_are_compared_task_by_task(tiny_daemon, prompts):
    answer = tiny_daemon.say(read_prompts(prompts)[0].text, max_tokens=30)
    predicted = json.dumps({"prediction": {"type": "content", "content": answer}} | BY_LOOKUP)
    servers = (f"plain={tiny_daemon.url}", f"drafted={tiny_daemon.url}/v1")
    flags = ("--prompts", prompts, "--max-tokens", 30, "--extra", 'plain={"speculative": false}')
    flags += ("--extra", f"drafted={predicted}")
    result = json.loads(sdcpd("bench", *servers, *flags, "--json").stdout)
    rows = {(row["task"], row["server"]): row for row in result["summary"]}
    assert list(dict.fromkeys(task for task, _ in rows)) == ["copy", "qa", "all"]
    assert rows["all", "plain"]["decode_ratio"] == rows["all", "plain"]["tokens_per_round"] == 1
    assert rows["copy", "drafted"]["tokens_per_round"] > 1
    order = [sample["server"] for sample in result["samples"]]
    assert order == ["plain", "drafted", "drafted", "plain"]
    assert len({sample["text"] for sample in result["samples"]}) == 2
    drafted, (comparison,) = rows["all", "drafted"], result["comparisons"]
    low, high = drafted["decode_interval"]
    assert low < drafted["decode_ratio"] == comparison["decode"]["value"] < high
    assert rows["copy", "drafted"]["decode_interval"] is None
    assert result["machine"]["processor"]


def test_with_no_server_named_the_running_daemon_is_compared_with_itself(tiny_daemon, tmp_path):
    (prompts := tmp_path / "prompts").write_text(json.dumps({"category": "猫", "turns": ["Hi"]}))
    flags = ("bench", "--prompts", prompts, "--max-tokens", 4, "--state-dir")
    table = sdcpd(*flags, tiny_daemon.state, PYTHONIOENCODING="latin-1").stdout
    assert "\\u732b" in table
    assert "tokens a round" in table and table.index("plain") < table.index("sdcpd")
    assert "sdcpd against" in table and "(no interval)" in table and "stolen" in table
    assert "No sdcpd is running" in sdcpd(*flags, tmp_path, status=1).stderr


def test_prompts_can_be_lengthened_and_sent_at_once(tiny_daemon, prompts):
    flags = ("--prompts", prompts, "--max-tokens", 4, "--prompt-tokens", 400, "--clients", 2)
    done = sdcpd("bench", f"a={tiny_daemon.url}", *flags, "--json")
    (sample,) = json.loads(done.stdout)["samples"]
    assert (sample["task"], sample["num_timed_tokens"]) == ("2 clients", 8)
    assert 380 < sample["prompt_tokens"] < 480


async def test_a_shared_context_stands_before_every_prompt_and_is_cached(tiny_daemon, monkeypatch):
    cached, add = [], measure._Recording.add

    def note_cached(recording, chunk):
        add(recording, chunk)
        if usage := chunk.get("usage"):
            cached.append(usage["prompt_tokens_details"]["cached_tokens"])

    monkeypatch.setattr(measure._Recording, "add", note_cached)
    workload = Workload(read_prompts(OWN_PROMPTS), 4, num_prompts=3, shared_tokens=400, limit_s=0)
    servers = describe_servers({"a": tiny_daemon.url, "b": f"{tiny_daemon.url}/v1"}, {}, {})
    samples = await run_benchmark(servers[:1], workload)
    assert len(samples) == 2  # The limit leaves the fewest that give an interval.
    assert all(400 < sample.prompt_tokens < 600 for sample in samples)
    assert min(cached[1:]) > 350
    with pytest.raises(UserError, match="would remember"):
        await run_benchmark(servers, workload)


def test_a_suite_measures_a_daemon_of_its_own(tiny_model):
    flags = ("--suite", "overhead", "--model", tiny_model, "--first", 1, "--json")
    figures = json.loads(sdcpd("bench", *flags).stdout)
    assert figures["model files, MB"] == tiny_model.stat().st_size / 1e6
    assert figures["outside the models, ms a round"] > 0
    assert figures["pairs"]["outside the models, ms a round"] == 1
    assert figures["machine"]["processor"]


def test_rates_are_totals_over_totals():
    def sample(server, tokens, seconds):
        return Sample(server, "qa", "", tokens + 1, tokens, None, seconds / 10, seconds)

    samples = [sample("a", 10, 1), sample("a", 10, 4), sample("b", 10, 1), sample("b", 10, 1)]
    _, second = summarise(samples, ["a", "b"])[-2:]
    assert (second.tokens_per_second, second.decode_ratio, second.first_token_ratio) == (
        10,
        2.5,
        2.5,
    )


def test_the_last_server_is_set_against_the_fastest_first_and_its_worst_task_is_named():
    seconds = {"slow": (4, 4), "fast": (1, 4), "ours": (2, 1)}
    samples = [
        Sample(server, task, "", 11, 10, None, 1, each[index])
        for index, task in enumerate(("qa", "code"))
        for server, each in seconds.items()
    ]
    fastest, slowest = compare(samples, list(seconds))
    assert (fastest.against, slowest.against) == ("fast", "slow")
    assert fastest.decode.value == pytest.approx(5 / 3)
    assert (fastest.worst_task, fastest.worst_task_decode.value) == ("qa", 0.5)


def test_a_prompt_that_comes_again_is_left_out(prompts):
    prompts.write_bytes(prompts.read_bytes() + b'{"turns": ["Why is the sky blue?"]}')
    assert [prompt.task for prompt in read_prompts(prompts)] == ["copy", "qa"]


def test_a_server_that_is_not_there_is_named():
    assert "gone lists no model" in sdcpd("bench", f"gone=127.0.0.1:{free_port()}", status=1).stderr


def test_categories_that_look_alike_are_one_task(prompts):
    names = ["caf\u00e9", "cafe\u0301", " caf\u00e9\u00a0"]
    prompts.write_text("\n".join(json.dumps({"category": n, "turns": [n]}) for n in names))
    assert [(p.task, p.text) for p in read_prompts(prompts)] == [(names[0], n) for n in names]


def test_a_bad_line_of_prompts_is_named(prompts):
    assert len(read_prompts(OWN_PROMPTS)) == 12
    prompts.write_bytes(prompts.read_bytes() + b'{"turns": []}')
    with pytest.raises(UserError, match="line 4"):
        read_prompts(prompts)
