"""Several models in one daemon, and what decides whether one fits."""

import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from msgspec.structs import replace

from sdcpd.config.settings import Config
from sdcpd.errors import UserError
from sdcpd.models.identity import ModelFile
from sdcpd.planning import hardware, layout
from sdcpd.planning.layout import lay_out
from tests.support.daemon import Daemon, is_gone, sdcpd, user_says, wait_for
from tests.support.templates import FAMILIES
from tests.support.tiny_gguf import write_gguf

GIB = 1 << 30
SWITCH = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    paths = {
        n: write_gguf(folder / f"{n}.gguf", **FAMILIES[n]) for n in ("hermes", "mistral", "llama3")
    }
    (folder / "broken.gguf").write_bytes(paths["hermes"].read_bytes().replace(b"ffn_up", b"ffn_xx"))
    tables = [
        f'[[models]]\nmodel = "{path}"\n' for path in (*paths.values(), folder / "broken.gguf")
    ]
    tables[1] += 'context = 900\nkv_type = "q8_0"\n'
    (folder / "sdcpd.toml").write_text("max_loaded_models = 1\n" + "".join(tables))
    flags = ("--config", folder / "sdcpd.toml")
    with Daemon(folder, None, flags=flags, models_dir=folder / "store") as running:
        running.store = folder / "store"
        yield running


def ask(daemon, model, **fields):
    response = daemon.send(
        "/v1/chat/completions",
        {"model": model, "messages": user_says("Hi"), "max_tokens": 5} | fields,
    )
    return json.load(response)


def test_models_are_listed_with_their_context_and_an_unknown_name_gets_the_default(daemon):
    listed = {model.id: model.context_length for model in daemon.client.models.list()}
    assert listed == {"hermes": 2048, "mistral": 900, "llama3": 2048, "broken": 2048}
    assert ask(daemon, "gpt-4o")["model"] == "hermes"


def test_a_swap_waits_for_running_answers_and_a_failed_one_keeps_the_old_model(daemon):
    ask(daemon, "hermes")
    workers = daemon.processes()[1:]
    with ThreadPoolExecutor() as pool:
        long = pool.submit(ask, daemon, "hermes", max_tokens=1000, ignore_eos=True)
        wait_for(lambda: daemon.status()["sessions"]["active"])
        assert ask(daemon, "MISTRAL")["model"] == "mistral"
        assert long.result()["usage"]["completion_tokens"] == 1000
    assert all(map(is_gone, workers))
    assert daemon.instances("verifier")[0]["identical_output"] is False  # its KV is quantised
    assert "broken could not be loaded" in ask(daemon, "broken")["error"]["message"]
    assert daemon.health() == 200
    wait_for(
        lambda: (
            [(m["name"], m["state"]) for m in daemon.status()["models"]] == [("mistral", "ready")]
        )
    )


@pytest.mark.parametrize("model", ["mistral", "llama3", "hermes"])
def test_tool_calls_in_each_models_own_format(daemon, model):
    tools = [{"type": "function", "function": {"name": "switch", "parameters": SWITCH}}]
    # Discouraging the end makes a model that can call twice do so.
    options = {"max_tokens": 160, "logit_bias": {"1": -100}, "reasoning_effort": "none"}
    choice = ask(daemon, model, tools=tools, tool_choice="required", **options)["choices"][0]
    calls = choice["message"]["tool_calls"]
    assert (len(calls) > 1) == (model != "llama3") and choice["message"]["content"] is None
    assert len({call["id"] for call in calls}) == len(calls)
    assert calls[0]["function"]["name"] == "switch"
    assert json.loads(calls[0]["function"]["arguments"]).keys() == {"on"}


def test_reasoning_comes_apart_in_every_api(daemon):
    request = {
        "model": "hermes",
        "temperature": 0,
        "chat_template_kwargs": {"enable_thinking": True},
    }
    message = ask(daemon, **request)["choices"][0]["message"]
    assert message["reasoning_content"] and message["content"] == ""
    response = json.load(
        daemon.send("/v1/responses", request | {"input": "Hi", "max_output_tokens": 5})
    )
    assert response["output"][0]["content"] == [
        {"type": "reasoning_text", "text": message["reasoning_content"]}
    ]
    reply = json.load(
        daemon.send("/v1/messages", request | {"messages": user_says("Hi"), "max_tokens": 5})
    )
    assert reply["content"][0]["thinking"] == message["reasoning_content"]


def test_an_imported_file_is_served_at_once_and_can_be_removed(daemon, tmp_path):
    def models(*arguments, status=0):
        return sdcpd("models", *arguments, status=status, models_dir=daemon.store)

    file = write_gguf(tmp_path / "My own.gguf", "qwen3")
    models("import", file)
    assert "stored already" in models("import", file, status=1).stderr
    file.write_text("not a model")
    assert "not a GGUF file" in models("import", file.rename(tmp_path / "b.gguf"), status=1).stderr
    assert ask(daemon, "My own")["model"] == "My own"
    assert [model["name"] for model in json.loads(models("list", "--json").stdout)] == ["My own"]
    assert "Did you mean My own?" in models("remove", "My awn", status=1).stderr
    assert "Did you mean" not in models("remove", "../..", status=1).stderr
    models("remove", "my own")
    assert "No models" in models().stdout
    assert ask(daemon, "My own")["error"]["code"] == "model_not_found"
    wait_for(lambda: not daemon.status()["models"])


def test_an_idle_daemon_unloads_its_model_until_the_next_request(tmp_path, tiny_model):
    with Daemon(tmp_path, tiny_model, idle_minutes=0.02) as daemon:
        expected = daemon.say("Hi", max_tokens=9)
        wait_for(lambda: not psutil.Process(daemon.process.pid).children())
        assert (daemon.health(), daemon.status()["model"]) == (200, None)
        assert daemon.send("/metrics").status == 200
        assert daemon.say("Hi", max_tokens=9) == expected


BIG = ModelFile("big", "", b"", b"", 131_072, 32, 4 * GIB, 128 << 10)


def laid_out(memory_bytes, **settings):
    config = Config(**settings)
    return lay_out(
        config,
        config.default_model,
        [BIG, replace(BIG, file_bytes=0, kv_bytes_per_token=0)],
        memory_bytes,
    )


def test_context_and_sessions_follow_the_memory_and_what_cannot_fit_is_refused():
    roomy, tight = laid_out(64 * GIB), laid_out(5.2 * GIB)
    assert (roomy.context, roomy.sessions) == (32_768, 8)
    assert 2048 < tight.context < 4096 and tight.sessions < 8
    assert laid_out(5.2 * GIB, kv_type="q8_0").context > 1.7 * tight.context
    for settings in ({}, {"context": 100_000}):
        with pytest.raises(UserError, match=r"needs .* GiB is free"):
            laid_out((8 if settings else 4) * GIB, **settings)


def test_each_model_is_placed_and_a_missing_gpu_is_an_error(monkeypatch):
    monkeypatch.setattr(layout, "has_gpu", lambda: False)
    assert [model.gpu_layers for model in laid_out(64 * GIB).models] == [0, 0]
    for settings in ({"gpu_layers": "all"}, {"draft_gpu_layers": 3}, {"require_gpu": True}):
        with pytest.raises(UserError, match=f"^{next(iter(settings))} asks for a GPU"):
            laid_out(64 * GIB, **settings)
    monkeypatch.setattr(layout, "has_gpu", lambda: True)
    assert [model.gpu_layers for model in laid_out(GIB, draft_gpu_layers=0).models] == [-1, 0]


@pytest.mark.parametrize(
    "files",
    [
        {"own": "0::/a/b", "a/b/memory.max": "max", "a/memory.max": "12345", "cpu.max": "150 100"},
        {
            "own": "2:memory:/a\n1:cpu,cpuacct:/a",
            "memory/a/memory.limit_in_bytes": "12345",
            "cpu/a/cpu.cfs_quota_us": "150",
            "cpu/a/cpu.cfs_period_us": "100",
        },
    ],
    ids=["v2", "v1"],
)
def test_a_cgroups_limits_count(monkeypatch, tmp_path, files):
    monkeypatch.setattr(hardware, "CGROUPS", tmp_path)
    monkeypatch.setattr(hardware, "OWN_CGROUPS", tmp_path / "own")
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert (hardware.available_bytes(), hardware.default_threads()) == (12345, 1)
