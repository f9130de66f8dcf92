"""Which model a name stands for, and which settings it gets."""

import json
import logging

import msgspec
import pytest

from sdcpd.config.catalogue import Catalogue
from sdcpd.config.settings import ModelSettings, SamplingSettings, load_config

STORED = ("own/chat-gguf/Q8_0/Chat-Q8_0", "own/chat-gguf/Q4_K_M/Chat-Q4_K_M", "own/main/Q4_0/Main")


@pytest.fixture
def catalogue(tmp_path):
    for place in STORED:
        path = tmp_path / "store" / "v1" / f"{place}.gguf"
        path.parent.mkdir(parents=True)
        path.touch()

    def catalogue(text='model = "Own/Main:Q4_0"\nname = "mine"\n'):
        (tmp_path / "sdcpd.toml").write_text(text)
        flags = {"models_dir": str(tmp_path / "store")}
        return Catalogue(load_config(tmp_path / "sdcpd.toml", flags, {}))

    return catalogue


def test_every_stored_model_is_listed_once(catalogue):
    names = [model.name for model in catalogue().listed()]
    assert names == ["mine", "own/chat-gguf:Q4_K_M", "own/chat-gguf:Q8_0"]


def test_a_name_matches_however_a_client_spells_it(catalogue):
    spellings = {
        "mine": ["MINE", "mine:latest", "openai/mine", "Own/Main:Q4_0", "main.gguf"],
        "own/chat-gguf:Q4_K_M": ["Own/Chat-GGUF", "hf.co/own/chat-gguf:latest", "chat-gguf"],
        "own/chat-gguf:Q8_0": [
            "ollama_chat/hf.co/own/chat-gguf:q8_0",
            "Chat-Q8_0",
            "chat-gguf:Q8_0",
        ],
        None: ["", None, "gpt-4o", "own/chat-gguf:F16", "own", "/" * 10**6],
    }
    find = catalogue().find
    for name, alike in spellings.items():
        assert [getattr(find(each), "name", None) for each in alike] == [name] * len(alike)


def test_a_stored_model_inherits_from_the_top_and_not_from_the_first_table(catalogue):
    text = (
        'context = 500\ntop_k = 5\n[[models]]\nmodel = "own/main:Q4_0"\ntop_k = 9\nsystem = "Hi"\n'
    )
    entry = catalogue(text).find("chat-gguf").entry
    assert (entry.context, entry.top_k, entry.system) == (500, 5, "")


def test_a_table_inherits_every_setting_but_those_that_fit_one_model(catalogue):
    top = {"model": "a/b", "name": "top", "drafts": ["a/c"], "context": 9, "chat_template": "t"}
    own = set(top)
    top |= {"gpu_layers": 1, "draft_gpu_layers": 2, "kv_type": "q8_0", "system": "Hi"}
    top |= {"thinking": "low", "sampling": "recommended"}
    top |= dict.fromkeys(SamplingSettings.__struct_fields__, 1)
    assert top.keys() == set(ModelSettings.__struct_fields__)
    text = "".join(f"{key} = {json.dumps(value)}\n" for key, value in top.items())
    found = catalogue(text + '[[models]]\nmodel = "a/d"\n').find
    for name in ("a/d", "chat-gguf"):
        settings = json.loads(msgspec.json.encode(found(name).entry))
        assert {key for key in top if settings[key] != top[key]} == own


def test_the_start_names_what_only_the_default_model_gets(catalogue, caplog):
    caplog.set_level(logging.INFO)
    top = 'model = "own/main:Q4_0"\ncontext = 500\n'
    with_table = catalogue(top + '[[models]]\nmodel = "*"\ncontext = 500\n')
    with_table.say_what_is_not_inherited()
    assert with_table.find("chat-gguf").entry.context == 500 and not caplog.text
    catalogue(top).say_what_is_not_inherited()
    assert "Only own/main:Q4_0 gets the setting of context" in caplog.text
