"""A machine whose memory limits the context."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from gguf import GGUFReader, PoolingType

from tests.support import daemon as daemons
from tests.support.encoders import write_qwen3_encoder
from tests.support.tiny_gguf import write_gguf

TRAINED_CONTEXT = 32_768


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small-box")
    chat = write_gguf(folder / "chat.gguf", num_layers=24)
    field = GGUFReader(chat, "r+").fields["llama.context_length"]
    field.parts[field.data[0]][0] = TRAINED_CONTEXT
    other = write_gguf(folder / "other.gguf", num_layers=1)
    embedder = write_qwen3_encoder(folder / "embedder.gguf", PoolingType.LAST)
    tables = "".join(f'[[models]]\nmodel = "{path}"\n' for path in (chat, other, embedder))
    (folder / "sdcpd.toml").write_text(f"own_drafters = false\n{tables}context = 256\n")
    settings = {"BOX_BYTES": 400 << 20, "PYTHONPATH": Path(__file__).parents[2]}
    flags = ("--config", folder / "sdcpd.toml")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(daemons, "COMMAND", (sys.executable, "-m", "tests.support.small_box"))
        with daemons.Daemon(folder, None, flags=flags, models_dir=folder, **settings) as running:
            patch.undo()
            yield running


def contexts(daemon):
    return {model["name"]: model["context"] for model in daemon.status()["models"]}


def complete(daemon, model):
    daemon.client.completions.create(model=model, prompt="Hi", max_tokens=1)


def test_chat_and_embeddings_stay_loaded_together_and_a_swap_keeps_the_context(daemon):
    context = contexts(daemon)["chat"]
    assert 2048 < context < TRAINED_CONTEXT
    for _ in range(2):
        daemon.client.embeddings.create(model="embedder", input="Hi")
        complete(daemon, "chat")
    assert "Unloading" not in daemon.log.read_text()
    complete(daemon, "other")
    assert contexts(daemon).keys() == {"embedder", "other"}
    complete(daemon, "chat")
    assert contexts(daemon)["chat"] >= context and "embedder" in contexts(daemon)


def test_texts_that_need_more_memory_than_is_left_are_refused_and_cost_no_model(daemon):
    def tokenize(text):
        with daemon.send("/tokenize", {"content": text}) as response:
            return response.status, json.load(response)

    with ThreadPoolExecutor() as pool:
        *large, small = pool.map(tokenize, ["a b c d " * 1_000_000] * 2 + ["a b c d " * 1000])
    assert small[0] == 200
    for status, body in large:
        assert status == 400 and "of memory that the models leave" in body["error"]["message"]
    assert not any(each.get("restarts") for each in daemon.status()["instances"])
