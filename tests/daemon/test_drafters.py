"""Which drafters a daemon starts, and one of another vocabulary on another host."""

import re

import pytest
from msgspec.structs import replace

from sdcpd.config.settings import Config, ModelSettings
from sdcpd.engine.text.tokenizer import Tokenizer
from sdcpd.errors import UserError
from sdcpd.models.drafters import GENERAL_DRAFTER, advice_to_pull, stored_drafters
from sdcpd.models.gguf_header import without_weights
from sdcpd.models.identity import ModelFile, identify
from sdcpd.models.store import ModelStore
from sdcpd.planning.layout import lay_out
from tests.support.daemon import BY_MODEL, Daemon, free_port, joined
from tests.support.tiny_gguf import write_gguf

GIB = 1 << 30
GENERAL = "SmolLM2-135M-Instruct-Q8_0"
# With so many layers a tiny model is large enough for one of the usual six to draft for it.
DEEP = 36


def store_with(folder, **models):
    store = ModelStore(folder / "store")
    for name, options in models.items():
        path = write_gguf(folder / f"{name}.gguf", **options)
        with path.open("rb") as file:
            store.add({path.name: file})
    return store


def test_auto_prefers_a_small_sibling_then_the_general_drafter_and_takes_nothing_else(tmp_path):
    store = store_with(
        tmp_path,
        sibling={},
        smallest={"num_layers": 2},
        too_large={"num_layers": 12},
        recurrent={"architecture": "qwen35", "num_layers": 4},
        stranger={"runs": "-", "num_layers": 1},
        damaged={"num_layers": 1},
        **{GENERAL: {"runs": ".", "num_layers": 1}},
    )
    next(tmp_path.glob("store/**/damaged.gguf")).write_bytes(b"GGUF")

    def drafters_for(**options):
        target = identify(write_gguf(tmp_path / "target.gguf", **options), "target", tmp_path)
        return [file.name for file in stored_drafters(store, target)]

    assert drafters_for(num_layers=DEEP) == ["smallest", "recurrent", "sibling", GENERAL]
    assert drafters_for(num_layers=DEEP, runs="=") == [GENERAL]
    assert drafters_for(num_layers=3) == []
    assert drafters_for(num_layers=DEEP, architecture="qwen35")[0] == "smallest"


def test_only_a_model_that_would_gain_is_told_what_to_pull():
    big = ModelFile("big", "", b"", b"", 8192, 32, 4 * GIB, 1 << 10, pass_bytes=4 * GIB)
    assert f"sdcpd pull {GENERAL_DRAFTER}" in advice_to_pull(big)
    assert advice_to_pull(replace(big, pass_bytes=GIB // 4)) is None
    assert advice_to_pull(replace(big, kind="embedding")) is None


def test_a_drafter_that_nobody_named_gives_way_when_memory_is_short():
    big = ModelFile("big", "", b"", b"", 2048, 32, 4 * GIB, 0)
    files, memory_bytes = [big, replace(big, file_bytes=GIB)], 4 * GIB + GIB // 2
    assert lay_out(Config(), ModelSettings(model="big"), files, memory_bytes).drafters == ()
    with pytest.raises(UserError, match="fewer drafters"):
        lay_out(Config(), ModelSettings(model="big", drafts=("small",)), files, memory_bytes)


def test_the_default_models_drafters_give_way_one_by_one():
    big = ModelFile("big", "", b"", b"", 2048, 32, 4 * GIB, 0)
    files = [big, replace(big, name="first", file_bytes=0), replace(big, file_bytes=GIB)]
    (drafter,) = lay_out(Config(), Config().default_model, files, 4 * GIB + GIB // 2).drafters
    assert drafter.file.name == "first" and drafter.is_optional


def test_the_vocabulary_of_a_split_model_stands_alone(tmp_path):
    write_gguf(tmp_path / "model.gguf", tensors_per_part=30)
    first = min(tmp_path.glob("model-*.gguf"))
    (tmp_path / "words.gguf").write_bytes(without_weights(first))
    text = "the thing</s>"
    assert Tokenizer(tmp_path / "words.gguf").encode(text, True) == Tokenizer(first).encode(
        text, True
    )


def text_and_origins(daemon):
    """Has the draft model draft an answer. Returns its text, and where its tokens came from."""
    chunks = daemon.chat(
        "Hello", max_tokens=60, stream=True, extra=BY_MODEL | {"token_origins": True}
    )
    tokens = [token for chunk in chunks for token in chunk.choices[0].token_origins["tokens"]]
    return "".join(token["text"] for token in tokens), {token["origin"] for token in tokens}


def test_the_general_drafter_is_found_in_the_store(tmp_path):
    store_with(tmp_path, **{GENERAL: {"runs": ".", "num_layers": 1, "alphabet": "x"}})
    target = write_gguf(tmp_path / "target.gguf", num_layers=DEEP, alphabet="x")
    with Daemon(tmp_path, target, models_dir=tmp_path / "store") as daemon:
        (own,) = daemon.instances("drafter")
        assert (own["model"], own["kind"]) == (GENERAL, "general")
        assert text_and_origins(daemon) == ("x" * 60, {"draft", "verifier"})


@pytest.mark.parametrize(
    ("sound", "damaged"),
    [(b"blk.0.attn_q.", b"blk.0.attn_x."), (b"block_count\4\0\0\0\1", b"block_count\4\0\0\0\0")],
    ids=["refused", "aborts"],
)
def test_a_stored_drafter_that_does_not_load_gives_way_to_lookup(tmp_path, sound, damaged):
    store_with(tmp_path, **{GENERAL: {"runs": ".", "num_layers": 1, "alphabet": "x"}})
    # Its header stays well formed, so only llama.cpp notices.
    stored = next(tmp_path.glob(f"store/**/{GENERAL}.gguf"))
    stored.write_bytes(stored.read_bytes().replace(sound, damaged))
    target = write_gguf(tmp_path / "target.gguf", num_layers=DEEP, alphabet="x")
    with Daemon(tmp_path, target, models_dir=tmp_path / "store") as daemon:
        daemon.wait_until_whole()
        assert [own["kind"] for own in daemon.instances("drafter")] == ["lookup"]
        assert daemon.say("Hello", max_tokens=30) == "x" * 30
    assert re.search(f"Drafts come from lookup alone.*{GENERAL}", daemon.log.read_text())


def test_a_drafter_of_another_vocabulary_joins_without_the_targets_file(tmp_path):
    target = write_gguf(tmp_path / "target.gguf", alphabet="xy")
    model = write_gguf(tmp_path / "other.gguf", runs=".", num_layers=1, alphabet="xy")
    uri = f"https://127.0.0.1:{free_port()}/"
    with (
        Daemon(tmp_path, target, own_drafters=False) as daemon,
        joined(daemon, "drafter", model, tmp_path, uri),
    ):
        expected = daemon.say("Hello", max_tokens=60, extra={"speculative": False})
        # It would have refused the session, had it not got the vocabulary.
        assert text_and_origins(daemon) == (expected, {"draft", "verifier"})
        assert daemon.instances("drafter")[0]["kind"] == "general"
