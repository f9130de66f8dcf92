import json

import pytest
from gguf import GGUFWriter

from sdcpd.api.dialects.anthropic.messages import MessagesCall
from sdcpd.api.dialects.llama_server.completion import NativeCompletion, NativeInfill
from sdcpd.api.dialects.ollama.generating import OllamaChat, OllamaGenerate
from sdcpd.api.dialects.openai.chat import ChatCompletion
from sdcpd.api.dialects.openai.completions import TextCompletion
from sdcpd.api.dialects.openai.responses.call import ResponsesCall
from sdcpd.config.catalogue import Catalogue
from sdcpd.config.model_defaults import defaults_of
from sdcpd.config.reading import load_config
from sdcpd.config.settings import ModelSettings
from sdcpd.errors import ConfigurationError
from sdcpd.protocol.messages import LogitOptions, Sampling
from tests.support.daemon import Daemon, user_says
from tests.support.encoders import finish

TEMPLATE = "{% for m in messages %}\n«{{ m.content }}»\n{% endfor %}\n"
OLLAMAS = [OllamaChat, OllamaGenerate]
OTHERS = [
    ChatCompletion,
    TextCompletion,
    ResponsesCall,
    MessagesCall,
    NativeCompletion,
    NativeInfill,
]
# Each adapter reads its own prompt from this, and ignores the rest.
PROMPTS = {"model": "m", "messages": user_says("Hi")}
PROMPTS |= dict.fromkeys(("prompt", "input_prefix", "input_suffix"), "Hi")


@pytest.fixture
def defaults(tmp_path):
    writer = GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_sampling_temp(0.6)
    writer.add_sampling_top_k(20)
    writer.add_sampling_top_p(9.5)
    writer.add_sampling_min_p(0.05)
    writer.add_sampling_penalty_repeat(1.1)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()

    def defaults(settings, name=None, flags=None, **environment):
        (tmp_path / "sdcpd.toml").write_text(settings)
        config = load_config(tmp_path / "sdcpd.toml", flags or {}, environment)
        catalogue = Catalogue(config)
        entry = catalogue.find(name).entry if name else catalogue.default.entry
        return defaults_of(entry, tmp_path / "model.gguf")

    return defaults


def as_sent(adapter, **members):
    prompts = {"input": "Hi"} if adapter is ResponsesCall else PROMPTS
    return adapter(json.dumps(prompts | members | {"options": members}).encode()).requests[0]


def request(defaults, adapter=ChatCompletion, **members):
    return defaults.applied_to(as_sent(adapter, **members))


@pytest.mark.parametrize("adapter", OTHERS)
def test_sampling_set_to_api_leaves_a_request_unchanged(defaults, adapter):
    assert request(defaults('sampling = "api"'), adapter) == as_sent(adapter)


@pytest.mark.parametrize("adapter", OLLAMAS + OTHERS)
@pytest.mark.parametrize("source", ["", 'sampling = "recommended"'])
def test_sampling_is_the_requests_then_the_settings_then_the_files_then_the_apis(
    defaults, adapter, source, caplog
):
    chosen = defaults(f"{source}\ntop_k = 5", SDCPD_PRESENCE_PENALTY="1.5")
    assert "'general.sampling.top_p' = 9.5, which is not used" in caplog.text
    top_p = 900 if adapter in OLLAMAS else None
    plain = request(chosen, adapter)
    assert plain.sampling == Sampling(temperature_milli=600, top_k=5, top_p_milli=top_p)
    assert plain.logit_options == LogitOptions(min_p=0.05, repeat_penalty=1.1, presence_penalty=1.5)
    stated = request(chosen, adapter, temperature=0, top_k=0, min_p=0, repeat_penalty=1)
    assert stated.sampling == Sampling(temperature_milli=0, top_k=0, top_p_milli=top_p)
    assert stated.logit_options == LogitOptions(presence_penalty=1.5)


@pytest.mark.parametrize("adapter", [OllamaChat, ChatCompletion])
def test_typical_p_has_a_setting_that_a_request_can_turn_off(defaults, adapter):
    chosen = defaults("typical_p = 0.5")
    assert request(chosen, adapter).logit_options.typical_p == 0.5
    assert request(chosen, adapter, typical_p=1).logit_options.typical_p == 1


def test_a_file_may_recommend_nothing_or_no_top_k(capitals_model, tmp_path, caplog):
    entry = ModelSettings(model="m")
    assert request(defaults_of(entry, capitals_model)).sampling == Sampling()
    writer = GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_sampling_top_k(-1)
    path = finish(writer, tmp_path / "model.gguf")
    assert request(defaults_of(entry, path), OllamaChat).sampling.top_k == 0
    assert not caplog.text


def test_a_template_file_is_read_however_it_was_saved(defaults, tmp_path):
    named = [{"name": "rag", "template": "no"}, {"name": "default", "template": TEMPLATE}]
    for name, data in {
        "plain.jinja": TEMPLATE.encode(),
        "notepad.txt": TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"),
        "powershell.j2": TEMPLATE.replace("\n", "\r\n").encode("utf-16"),
        "tokenizer_config.json": json.dumps({"chat_template": TEMPLATE}).encode(),
        "several.JSON": json.dumps({"chat_template": named}).encode("utf-8-sig"),
    }.items():
        (tmp_path / name).write_bytes(data)
        assert defaults(f"chat_template = '{tmp_path / name}'").chat_template == TEMPLATE


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("missing.jinja", None, "No such file"),
        ("empty.jinja", b"\n", "it is empty"),
        ("latin.jinja", b"a\n\xe9", "line 2 is not UTF-8"),
        ("config.json", b"{}", "no `chat_template`"),
    ],
)
def test_a_bad_template_file_is_named(defaults, tmp_path, name, data, words):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(ConfigurationError, match=f"{name}.*{words}"):
        defaults(f"chat_template = '{tmp_path / name}'")


def test_further_models_share_all_but_the_template(defaults, tmp_path):
    path = tmp_path / "own.jinja"
    path.write_text(TEMPLATE)
    top = f"model = 'a/b'\nchat_template = '{path}'\nsystem = 'Be brief.'\n"
    other = defaults(top + "[[models]]\nmodel = 'a/c'\nname = 'c'\nthinking = false", "c")
    assert (other.chat_template, other.system, other.thinking) == (None, "Be brief.", False)
    assert defaults(top, flags={"model": "a/c"}).chat_template is None
    assert defaults(top, flags={"model": "a/c"}, SDCPD_CHAT_TEMPLATE=str(path)).chat_template


def test_a_daemon_serves_with_the_operators_template_and_defaults(tmp_path, capitals_model):
    source = TEMPLATE + "{{ 'think' if enable_thinking else 'answer' }}:\n"
    (tmp_path / "own.jinja").write_bytes(source.replace("\n", "\r\n").encode("utf-8-sig"))
    settings = {"system": "Be brief.", "thinking": "true", "temperature": 0}
    with Daemon(tmp_path, capitals_model, chat_template=tmp_path / "own.jinja", **settings) as own:

        def post(path, **body):
            return json.load(own.send(path, body))

        prompt = post("/apply-template", messages=user_says("Hi"))["prompt"]
        assert prompt.removeprefix("<s>") == "«Be brief.»\n«Hi»\nthink:"
        assert post("/apply-template", messages=user_says("Hi"), think=False)["prompt"].endswith(
            "answer:"
        )
        reply = post("/v1/responses", input="Hi", max_output_tokens=20)
        greedy = post("/v1/completions", prompt=prompt, max_tokens=20, temperature=0)
        assert reply["temperature"] == 0
        assert reply["output"][0]["content"][0]["text"] == greedy["choices"][0]["text"]
