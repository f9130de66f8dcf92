import contextlib
import json
import re
import shlex
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from sdcpd.cli import main
from sdcpd.config.reading import ConfigSource
from sdcpd.config.settings import Config, ModelSettings
from sdcpd.serve.hosting.model_finder import WORKER_SETTINGS
from sdcpd.serve.reloading import NEED_RESTART, TLS_FILES, _overridden
from tests.support.daemon import Daemon, is_gone, sdcpd, user_says, wait_for
from tests.support.held_stream import HeldStream, thaw
from tests.support.ollama_store import OllamaStore

ROOT = Path(__file__).parents[2]


class Reloadable(Daemon):
    def __init__(self, folder, model):
        self.file, self.model = folder / "sdcpd.toml", model
        self.write()
        super().__init__(folder, None, flags=("--config", self.file), models_dir=folder / "store")

    def write(self, *tables, **settings):
        def lines(table):
            return "".join(f"{k} = {json.dumps(v, default=str)}\n" for k, v in table.items())

        top = {"model": self.model, "name": "base", "drafts": [], "context": 1024} | settings
        self.file.write_text(lines(top) + "".join(f"[[models]]\n{lines(each)}" for each in tables))

    def reload(self, *tables, **settings):
        self.write(*tables, **settings)
        return json.loads(sdcpd("reload", "--json", "--state-dir", self.state).stdout)

    def prompt(self, model="local"):
        body = {"model": model, "messages": user_says("Hi")}
        return json.load(self.send("/apply-template", body))["prompt"]

    def verifiers(self):
        self.say("Hi", max_tokens=1)
        return [each["pid"] for each in self.instances("verifier")]


@pytest.fixture(scope="module")
def running(tmp_path_factory, capitals_model):
    with Reloadable(tmp_path_factory.mktemp("reload"), capitals_model) as daemon:
        yield daemon


@pytest.fixture
def daemon(running):
    yield running
    running.reload()
    wait_for(lambda: len(running.verifiers()) == 1)


@contextlib.contextmanager
def held_stream(daemon, expected):
    stream = HeldStream(daemon, "Hi", expected, max_tokens=300)
    try:
        yield stream
    finally:
        # On a slow machine, the daemon may have replaced the silent verifier by now.
        with contextlib.suppress(psutil.NoSuchProcess):
            thaw(stream.verifier)


def test_new_defaults_and_new_names_load_nothing(daemon):
    before = daemon.verifiers()
    mario = {"model": daemon.model, "name": "mario", "drafts": [], "context": 1024}
    outcome = daemon.reload(mario | {"system": "Be Mario.", "max_tokens": 3}, system="Be brief.")
    assert outcome["applied"] == ["system", "models"] and outcome["file"] == str(daemon.file)
    assert "Be brief." in daemon.prompt() and "Be brief." not in daemon.prompt("mario")
    assert "Be Mario." in daemon.prompt("mario")
    reply = daemon.client.chat.completions.create(model="mario", messages=user_says("Hi"))
    assert (reply.model, reply.usage.completion_tokens) == ("mario", 3)
    assert daemon.verifiers() == before


@pytest.mark.parametrize("change", [{"context": 512}, {"sessions": 1}])
def test_a_stream_ends_on_the_model_that_a_reload_replaces(daemon, change):
    expected = daemon.say("Hi", max_tokens=300)
    with held_stream(daemon, expected) as stream:
        assert daemon.reload(**change)["applied"] == list(change)
    assert daemon.say("Hi", max_tokens=300) == expected
    stream.assert_ends_unchanged()
    wait_for(lambda: is_gone(stream.verifier))
    (verifier,) = daemon.verifiers()
    assert psutil.Process(verifier).is_running()
    (listing,) = json.load(daemon.send("/v1/models"))["data"]
    assert listing["context_length"] == change.get("context", 1024)


def test_a_bad_file_is_refused_whole(daemon, tmp_path):
    (broken := tmp_path / "broken.jinja").write_text("{% for %}")
    (damaged := tmp_path / "damaged.gguf").write_bytes(daemon.model.read_bytes()[:-4096])
    unknown = tmp_path / "unknown.gguf"
    unknown.write_bytes(re.sub(rb"llama(?!-)", b"llamx", daemon.model.read_bytes()))
    before = daemon.verifiers()
    for tables, settings, cause in (
        ((), {"sytem": "x"}, "Did you mean 'system'"),
        ((), {"model": tmp_path / "absent.gguf"}, "does not exist"),
        ((), {"context": 1 << 20}, "context must be"),
        ((), {"chat_template": broken}, "template"),
        ((), {"host": "0.0.0.0"}, "anyone who can reach"),
        ((), {"tls_certificate": broken}, "tls_certificate"),
        (({"model": damaged},), {}, "damaged could not be loaded"),
        (({"model": unknown},), {}, "unknown model architecture"),
    ):
        daemon.write(*tables, system="Be brief.", **settings)
        error = sdcpd("reload", "--state-dir", daemon.state, status=1).stderr
        assert "Nothing was changed" in error and cause in error
        assert "Be brief." not in daemon.prompt()
    assert daemon.verifiers() == before


def test_a_default_model_that_fails_only_as_it_loads_is_taken_back(daemon, tmp_path):
    lacking = tmp_path / "lacking.gguf"
    lacking.write_bytes(daemon.model.read_bytes().replace(b"blk.2.attn_q", b"blk.2.attn_x"))
    table = {"model": lacking, "name": "lacking", "drafts": [], "context": 1024}
    expected = daemon.say("Hi", max_tokens=300)
    daemon.reload(table)
    with held_stream(daemon, expected) as stream:
        daemon.write(**table, api_keys=["new"])
        error = sdcpd("reload", "--state-dir", daemon.state, status=1).stderr
    assert "Nothing was changed. lacking could not be loaded" in error and "attn_q" in error
    stream.assert_ends_unchanged()
    assert daemon.say("Hi", max_tokens=300) == expected


def test_the_command_waits_however_long_a_reload_takes(daemon, monkeypatch):
    monkeypatch.setattr("sdcpd.cli.client.SILENCE_LIMIT_S", 0.001)
    daemon.write(context=512)
    done = CliRunner().invoke(main, ["reload", f"--state-dir={daemon.state}"])
    assert "Applied: context" in done.output


def test_the_first_starts_choice_comes_back_and_nothing_is_downloaded(tmp_path, capitals_model):
    ollama = OllamaStore(tmp_path / "ollama")
    ollama.add("chosen", capitals_model)
    (tmp_path / "sdcpd").mkdir()
    (file := tmp_path / "sdcpd" / "sdcpd.toml").write_text("")
    folders = {"models_dir": tmp_path / "store", "model_folders": ollama.root}
    with Daemon(tmp_path, None, **folders, XDG_CONFIG_HOME=tmp_path, HF_HUB_OFFLINE=1) as daemon:

        def default_after(text):
            file.write_text(text)
            sdcpd("reload", "--state-dir", daemon.state)
            return daemon.chat("Hi", max_tokens=1).model

        def refusal():
            return sdcpd("reload", "--state-dir", daemon.state, status=1).stderr

        assert default_after(f"model = '{capitals_model}'") == "capitals"
        assert default_after("api_keys = ['none']") == "chosen:latest"
        ollama.remove("chosen")
        assert "Set `model`" in refusal()
        file.unlink()
        assert f"{file} cannot be read" in refusal()
        assert daemon.send("/v1/models", headers={"Authorization": ""}).status == 401


def test_an_edit_that_a_flags_model_hides_is_named(tmp_path):
    (file := tmp_path / "sdcpd.toml").write_text("model = 'a/b'")
    source = ConfigSource(file, {"model": "c/d"}, {})
    file.write_text("model = 'a/b'\ndrafts = ['e/f']\nlora = 'g.gguf'\ncontext = 512")
    assert _overridden(source.at_start, source.read()) == ["drafts", "lora"]


def test_what_is_not_applied_is_named_until_it_is_taken_back(daemon):
    daemon.write(cache_hours=1, port=1, log_level="debug")
    said = sdcpd("reload", "--state-dir", daemon.state).stdout
    assert "Applied: log_level" in said and "restarted: cache_hours" in said
    assert "overrides the file: port" in said
    assert daemon.reload(cache_hours=1)["needs_restart"] == ["cache_hours"]
    assert daemon.reload()["needs_restart"] == []


def test_keys_and_origins_change_and_only_the_administrator_may_reload(daemon):
    page = {"Origin": "https://chat.example"}
    assert daemon.send("/v1/models", headers=page).status == 403
    daemon.reload(cors_origins=["https://*.example"])
    assert daemon.send("/v1/models", headers=page).status == 200
    daemon.reload(api_keys=["new"])
    assert daemon.send("/v1/models").status == 401
    with_key = {"Authorization": "Bearer new"}
    assert daemon.send("/v1/models", headers=with_key).status == 200
    assert daemon.send("/reload", {}, with_key).status == 403


def test_an_edited_template_takes_effect_at_the_reload(daemon, tmp_path):
    for word in ("first", "second"):
        (template := tmp_path / "own.jinja").write_text(word + " {{ messages[0].content }}")
        daemon.reload(chat_template=template)
        daemon.say("Hi", max_tokens=1)
        assert daemon.prompt() == f"{word} Hi"


def test_a_shorter_idle_time_reaches_a_loaded_model(daemon):
    verifier = psutil.Process(daemon.verifiers()[0])
    daemon.reload(idle_minutes=0.001)
    wait_for(lambda: is_gone(verifier))


def test_every_setting_is_known_to_the_reload():
    """A new setting must be put in one of these, or a reload would claim to have applied it."""
    at_once = {"models", "model_folders", "max_loaded_models", "idle_minutes", "log_level"}
    at_once |= {"response_hours", "response_disk", "stop_seconds"}
    access = {"api_keys", "allow_unauthenticated", "allowed_hosts", "cors_origins", *TLS_FILES}
    known = {*ModelSettings.__struct_fields__, *WORKER_SETTINGS, *NEED_RESTART} | at_once | access
    assert known == set(Config.__struct_fields__)


@pytest.mark.parametrize("unit", ["sdcpd.service", "sdcpd-user.service"])
def test_the_units_reload_command_finds_the_daemon_that_their_start_command_ran(unit):
    commands = dict(
        re.findall(r"^Exec(Start|Reload)=(.*)", (ROOT / "systemd" / unit).read_text(), re.M)
    )
    start, reload = (shlex.split(commands[name]) for name in ("Start", "Reload"))
    assert reload == [word.replace("serve", "reload") for word in start]
