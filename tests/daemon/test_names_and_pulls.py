"""The model that was asked for answers, or none does, while models come, change and go."""

import json
import threading

import ollama
import pytest
from gguf import PoolingType

from sdcpd.serve.state import DaemonAddress
from tests.support.daemon import Daemon, sdcpd, user_says, wait_for
from tests.support.encoders import write_qwen3_encoder
from tests.support.stand_in_hub import StandInHub
from tests.support.tiny_gguf import write_gguf

DEFAULT = "Own/Main-GGUF:Q8_0"


def writing(folder, letter, name=None):
    """A model that writes nothing but this letter, so that its text tells which one answered."""
    return write_gguf(folder / f"{name or letter}.gguf", alphabet=letter, num_layers=1)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    """Its default model names no quantisation, and the hub lacks the usual one."""
    folder = tmp_path_factory.mktemp("names")
    with StandInHub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        hub.repositories["Own/Main-GGUF"] = {"Main-Q8_0.gguf": writing(folder, "m").read_bytes()}
        settings = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": folder / "hf",
            "models_dir": folder / "store",
        }
        with Daemon(folder, "Own/Main-GGUF", "none", own_drafters=False, **settings) as running:
            running.hub, running.settings = hub, settings
            running.ollama = ollama.Client(running.url)
            yield running
        hub.shutdown()


def text_of(daemon, model):
    return daemon.ollama.generate(model, "Hi", raw=True, options={"num_predict": 3}).response


def digests(daemon):
    return {model.model: model.digest for model in daemon.ollama.ps().models}


ROUTES = {
    "/v1/chat/completions": {"messages": user_says("Hi"), "max_tokens": 1},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
    "/v1/messages": {"messages": user_says("Hi"), "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": user_says("Hi")},
    "/completion": {"prompt": "Hi", "n_predict": 1},
    "/tokenize": {"content": "Hi"},
    "/api/chat": {"messages": user_says("Hi"), "options": {"num_predict": 1}},
    "/api/show": {},
}


@pytest.mark.parametrize("route", [*ROUTES, "/v1/embeddings", "/v1/models/"])
def test_a_particular_name_gets_a_404_with_the_nearest_and_a_placeholder_the_default(daemon, route):
    def ask(name):
        is_listing = route == "/v1/models/"
        body = None if is_listing else ROUTES.get(route, {"input": "Hi"}) | {"model": name}
        with daemon.send(route + name * is_listing, body) as response:
            return response.status, response.read().decode()

    for name in ("Own/Main-GGUF:Q4_0", "hf.co/Other/Main-GGUF:Q8_0", "nomic-embed-text"):
        status, body = ask(name)
        assert status == 404 and DEFAULT in body
    if route != "/v1/embeddings":
        assert ask("local")[0] == 200
        assert ask("openai/gpt-4o")[0] == (404 if route.startswith("/api/") else 200)


def test_the_command_line_never_falls_back(daemon):
    chat = ("chat", "--state-dir", daemon.state, "--max-tokens", 3, "Hi", "-m")
    assert DEFAULT in sdcpd(*chat, "gpt-4o", input="", status=1).stderr
    assert sdcpd(*chat, "own/main-gguf", input="").stdout == "mmm\n"


def test_a_pull_brings_a_changed_file_and_the_next_request_gets_it(daemon, tmp_path):
    name = "hf.co/Own/Changing:Q4_0"
    files = daemon.hub.repositories["Own/Changing"] = {}
    files["C-Q4_0.gguf"] = writing(tmp_path, "a").read_bytes()
    daemon.ollama.pull(name)
    assert name in [model.model for model in daemon.ollama.list().models]
    assert name in [model.id for model in daemon.client.models.list()]
    with daemon.client.completions.create(
        model=name, prompt="Hi", max_tokens=1500, stream=True
    ) as running:
        text = next(running).choices[0].text
        before = digests(daemon)[name]
        files["C-Q4_0.gguf"] = writing(tmp_path, "b").read_bytes()
        daemon.ollama.pull(name)
        assert text_of(daemon, name) == "bbb"
        assert text + "".join(chunk.choices[0].text for chunk in running) == "a" * 1500
    listed = {model.model: model.digest for model in daemon.ollama.list().models}
    wait_for(
        lambda: [m.digest for m in daemon.ollama.ps().models if m.model == name] == [listed[name]]
    )
    assert listed[name] != before
    daemon.ollama.delete(name)
    assert name not in digests(daemon)


def test_another_quantisation_takes_no_name_over(daemon, tmp_path):
    daemon.hub.repositories["own/embedder"] = {
        f"E-{tag}.gguf": write_qwen3_encoder(
            tmp_path / tag, PoolingType.LAST, seed=seed
        ).read_bytes()
        for seed, tag in enumerate(("Q8_0", "Q4_K_M"))
    }

    def vectors():
        names = ("own/embedder", "embedder", "text-embedding-3-small")
        return [
            daemon.client.embeddings.create(model=n, input="Hi").data[0].embedding for n in names
        ]

    daemon.ollama.pull("own/embedder:Q8_0")
    before = vectors()
    daemon.ollama.pull("own/embedder")
    assert "E-Q4_K_M.gguf" not in daemon.hub.downloads
    daemon.ollama.pull("own/embedder:Q4_K_M")
    assert vectors() == before
    assert daemon.ollama.embed("embedder:q4_k_m", "Hi").embeddings[0] != pytest.approx(before[0])


def test_an_import_replaces_a_removed_model_and_only_the_administrator_deletes_it(daemon, tmp_path):
    for letter in "xy":
        if letter == "y":
            sdcpd("models", "remove", "mine", **daemon.settings)
        sdcpd("models", "import", writing(tmp_path, letter, "mine"), **daemon.settings)
        assert text_of(daemon, "mine") == letter * 3

    def delete(name, **headers):
        with daemon.send("/api/delete", {"model": name}, headers, "DELETE") as response:
            return response.status

    assert delete("mine") == delete(DEFAULT) == 403
    assert text_of(daemon, "mine") == "yyy"
    key = DaemonAddress.read(daemon.state).key
    assert delete("mine", Authorization=f"Bearer {key}") == 200
    assert daemon.send("/tokenize", {"model": "mine", "content": "Hi"}).status == 404


def test_a_damaged_model_is_not_listed_and_is_refused_with_the_cause(daemon, tmp_path):
    whole = write_qwen3_encoder(tmp_path / "e.gguf", PoolingType.LAST).read_bytes()
    half = whole[: len(whole) // 2]
    cases = {"cut": (half, "is truncated"), "holed": (half.ljust(len(whole), b"\0"), "only zeros")}
    for name, (data, cause) in cases.items():
        path = daemon.settings["models_dir"] / f"v1/own/{name}/F16/{name}.gguf"
        path.parent.mkdir(parents=True)
        path.write_bytes(data)
        with daemon.send("/v1/embeddings", {"model": f"own/{name}", "input": "Hi"}) as response:
            assert response.status == 422 and cause in json.load(response)["error"]["message"]
        assert not any(name in model.id for model in daemon.client.models.list())
