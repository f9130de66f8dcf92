"""`sdcpd chat` at a terminal."""

import json
import re
import signal
import string

import psutil
import pytest

from tests.support.daemon import COMMAND, DaemonOfModels, sdcpd, user_says, wait_for
from tests.support.templates import HERMES
from tests.support.terminal import Terminal
from tests.support.tiny_gguf import write_gguf

LENGTH = 12
THINKER = {"template": HERMES, "added": ["<think>", "</think>"]}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, capitals_model):
    folder = tmp_path_factory.mktemp("chat")
    (folder / "damaged.gguf").write_bytes(capitals_model.read_bytes()[:-100])
    models = {
        "capitals": (capitals_model, {}),
        "mario:7b": (capitals_model, {"system": "Be Mario.\x1b[2J", "temperature": 0}),
        "small": (write_gguf(folder / "small.gguf", alphabet=string.ascii_lowercase), {}),
        "terse": (capitals_model, {"max_tokens": 3}),
        "thinker": (write_gguf(folder / "thinker.gguf", alphabet="xyz", **THINKER), {}),
        "hasty": (folder / "thinker.gguf", {"thinking": False}),
        "damaged": (folder / "damaged.gguf", {}),
    }
    with DaemonOfModels(folder, models, own_drafters="false") as running:
        yield running


@pytest.fixture(scope="module")
def terminal(daemon):
    with chat_with(daemon) as opened:
        yield opened


def chat_with(daemon):
    command = [*COMMAND, "chat", "--state-dir", daemon.state, "--quiet"]
    return Terminal(command, prompt=r"(?m:^)[>.] ")


@pytest.fixture
def chat(terminal):
    for line in (
        "/load capitals",
        "/system default",
        "/set parameter temperature 0",
        f"/set parameter num_predict {LENGTH}",
    ):
        terminal.enter(line)
    return terminal


def answer(daemon, messages, model="capitals", **fields):
    """What the model says to exactly these messages, as the lines of a screen."""
    messages = user_says(messages) if isinstance(messages, str) else messages
    body = {"model": model, "messages": messages, "temperature": 0, "max_tokens": LENGTH} | fields
    reply = json.load(daemon.send("/v1/chat/completions", body))
    return [reply["choices"][0]["message"]["content"]]


def said(role, text):
    return {"role": role, "content": text}


def test_an_unknown_command_is_not_sent_but_a_path_is(daemon, chat):
    assert "Unknown command /modle. Did you mean /model?" in chat.enter("/modle small")[0]
    for line in ("/", "/frobnicate the log", "/set colour red"):
        assert "Unknown command" in chat.enter(line)[0]
    assert chat.enter("/?") == chat.enter("/help")
    assert chat.enter("One") == answer(daemon, "One")
    for line in ("/no/such/file is gone", "/tmp is full", "/a.txt", "// a comment"):
        chat.enter("/clear")
        assert chat.enter(line) == answer(daemon, line)


def test_quotes_and_pasting_make_one_message_of_several_lines(daemon, chat):
    text = "def f():\n\n    pass\n/bye"
    expected = answer(daemon, text)
    assert expected != answer(daemon, text.replace("    ", ""))
    *opening, last = f'"""{text}"""'.split("\n")
    assert [chat.enter(line) for line in opening] == [[], [], []]
    assert chat.enter(last) == expected
    chat.enter("/clear")
    assert chat.enter(f"\x1b[200~{text}\x1b[201~")[-1:] == expected
    chat.enter("/clear")
    assert chat.enter('"""/bye"""') == answer(daemon, "/bye")


def test_the_system_prompt_changes_within_a_conversation(daemon, chat):
    chat.enter("/set system Be brief.")
    history = [said("user", "One"), said("assistant", chat.enter("One")[0]), said("user", "Two")]
    assert [history[1]["content"]] == answer(daemon, [said("system", "Be brief."), history[0]])
    chat.enter('/system """Be long.')
    chat.enter('Very long."""')
    assert chat.enter("/show system") == ["Be long.", "Very long."]
    expected = answer(daemon, [said("system", "Be long.\nVery long."), *history])
    assert chat.enter("Two") == expected != answer(daemon, history)


def test_another_model_takes_over_the_conversation_or_begins_one(daemon, chat):
    history = [said("user", "One"), said("assistant", chat.enter("One")[0]), said("user", "Two")]
    assert "small" in chat.enter("/model smal")[-1]
    assert "truncated" in chat.enter("/load damaged")[-1]
    assert chat.enter("/model") == ["The model is capitals."]
    assert chat.enter("/model SMALL")[-1] == "The model is small."
    assert chat.enter("Two") == answer(daemon, history, "small") != answer(daemon, "Two", "small")
    assert "mario:7b" in chat.enter("/list")
    chat.enter("/load mario:7b")
    assert chat.enter("Two") == answer(daemon, "Two", "mario:7b") != answer(daemon, "Two")
    # The escape character of the model's system prompt is gone, so the rest of its code shows.
    assert "system prompt       Be Mario.[2J" in chat.enter("/show")


def test_a_parameter_holds_for_later_answers_and_a_bad_one_changes_nothing(daemon, chat):
    for setting, cause in {
        "temperature hot": "must be a number",
        "temperature nan": "cannot be nan",
        "top_p 7": "<= 1",
        "top_k 1.5": "int",
        'stop "open': "closing quotation",
        "temperature": "Give a value",
        "warmth 1": "not one of the parameters",
        "num_ctx 8192": "`context` in the configuration",
    }.items():
        assert cause in chat.enter(f"/set parameter {setting}")[0]
    (greedy,) = chat.enter("One")
    assert [greedy] == answer(daemon, "One")
    chat.enter(f'/set parameter stop "a b" {greedy[4:8]}')
    chat.enter("/clear")
    assert chat.enter("One") == [greedy.partition(greedy[4:8])[0]]
    for setting in ("stop default", "temperature 5", "seed 7", "top_k 0", "top_p 1"):
        chat.enter(f"/set parameter {setting}")
    assert "seed 7" in map(str.strip, chat.enter("/show parameters"))
    chat.enter("/clear")
    assert chat.enter("One") == answer(daemon, "One", temperature=5, seed=7) != [greedy]


def test_a_long_chat_goes_on_and_says_once_what_it_drops(daemon, chat):
    screens = [chat.enter(f"{number}" * 120) for number in range(10)]
    assert all(screen[0].isupper() and len(screen[0]) == LENGTH for screen in screens)
    (notice,) = (line for screen in screens for line in screen[1:])
    assert re.fullmatch(r"The context is full, .* the \d+ oldest messages.", notice)
    assert "context" in chat.enter("7" * 1500)[-1]
    assert chat.enter("Go on")[0].isupper()
    chat.enter("/save long")
    chat.enter("/load long")
    assert chat.enter("Go on")[0].isupper()


def test_a_saved_chat_goes_on_under_its_name_and_stop_unloads_several(daemon, chat):
    chat.enter("/system Be brief.")
    history = [said("system", "Be brief.")]
    for question in ("One", "Two"):
        history += [said("user", question), said("assistant", chat.enter(question)[0])]
        assert chat.enter("/save kept")[0].startswith("Saved")
        for line in ("/system default", "/set parameter temperature default", "/load kept"):
            chat.enter(line)
    assert chat.enter("Three") == answer(daemon, [*history, said("user", "Three")])
    done = sdcpd("stop", "--state-dir", daemon.state, "nothing:1b", "kept", "small", status=1)
    assert "nothing:1b" in done.stderr and done.stdout == "No model is loaded.\n"


def test_a_chat_that_is_saved_into_its_own_model_has_each_turn_once(daemon, chat):
    chat.enter("/save diary")
    chat.enter("/load diary")
    history = []
    for question in ("One", "Two", "Three"):
        history.append(said("user", question))
        (text,) = chat.enter(question)
        assert [text] == answer(daemon, history)
        history.append(said("assistant", text))
        chat.enter("/save DIARY:latest")
    assert json.load(daemon.send("/api/show", {"model": "diary"}))["messages"] == history
    chat.enter("/model small")
    assert chat.enter("Four") == answer(daemon, [*history, said("user", "Four")], "small")


def test_saving_names_a_parameter_that_a_model_cannot_keep(chat):
    chat.enter("/set parameter dry_multiplier 0.5")
    notice, reply = chat.enter("/save dry")
    chat.enter("/set parameter dry_multiplier default")
    assert "'dry_multiplier' = 0.5 has no effect" in notice and reply.startswith("Saved")
    assert "invalid model name" in chat.enter("/save a b")[0]


def test_a_model_keeps_its_own_temperature_unless_a_flag_gives_one(daemon):
    flags = ("--state-dir", daemon.state, "-m", "mario:7b", "--max-tokens", LENGTH)
    done = sdcpd("chat", *flags, "--keepalive", 600, "One", input="")
    assert done.stdout.splitlines() == answer(daemon, "One", "mario:7b")
    (loaded,) = (model for model in daemon.status()["models"] if model["name"] == "capitals")
    assert 0 < loaded["seconds_left"] <= 600


def as_on_ollamas_route(daemon, model="capitals", **options):
    body = {"model": model, "messages": user_says("One"), "stream": False, "options": options}
    return [json.load(daemon.send("/api/chat", body))["message"]["content"]]


def test_every_parameter_and_every_default_is_as_on_ollamas_route(daemon, chat):
    def ask_with(options, model="capitals"):
        chat.enter(f"/load {model}")
        for name, value in options.items():
            assert chat.enter(f"/set parameter {name} {value}") == [f"{name} is {value}."]
        screen = chat.enter("One")
        for name in options:
            chat.enter(f"/set parameter {name} default")
        assert screen == as_on_ollamas_route(daemon, model, **options)
        return screen

    names = re.findall(r"(\w+)[,.]", chat.enter("/set parameter")[0])
    for name in names:
        chat.enter(f"/set parameter {name} default")
    seeded = {"seed": 7, "num_predict": 60}
    assert ask_with(seeded) != answer(daemon, "One", temperature=None, seed=7, max_tokens=60)
    every = seeded | {"temperature": 3, "top_k": 20, "top_p": 0.99, "min_p": 0.01, "stop": "ZZZ"}
    every |= {"repeat_penalty": 1.3, "repeat_last_n": 9, "presence_penalty": 0.4}
    every |= {"frequency_penalty": 0.2, "typical_p": 0.9, "xtc_probability": 0.5}
    every |= {"xtc_threshold": 0.05, "dry_multiplier": 2, "dry_base": 2, "dry_allowed_length": 1}
    every |= {"dry_penalty_last_n": 30}
    assert set(names) == set(every)
    ask_with(every)
    assert len(ask_with({"temperature": 0}, "terse")[0]) == 3
    assert len(ask_with({"temperature": 0, "num_predict": -1}, "terse")[0]) > 900


def test_a_model_reasons_unless_it_or_the_user_says_otherwise(daemon):
    def reasons(model, *flags):
        usual = ("--state-dir", daemon.state, "--max-tokens", LENGTH, "--quiet")
        done = sdcpd("chat", *usual, "-m", model, *flags, "One", input="")
        assert re.fullmatch(f"[xyz]{{{LENGTH}}}\n", done.stderr + done.stdout)
        return bool(done.stderr)

    assert reasons("thinker") and not reasons("thinker", "--no-think")
    assert reasons("hasty", "--think") and not reasons("hasty")


def test_a_format_holds_until_it_is_taken_back(daemon, chat):
    chat.enter("/set format json")
    held = chat.enter("One")
    chat.enter("/set noformat")
    chat.enter("/clear")
    assert held[0].startswith("{") and chat.enter("One") == answer(daemon, "One")


def test_the_default_model_does_not_answer_for_one_that_was_removed(daemon, chat):
    chat.enter("/save gpt-4o")
    chat.enter("/load gpt-4o")
    assert daemon.send("/api/delete", {"model": "gpt-4o"}, method="DELETE").status == 200
    assert "gpt-4o" in chat.enter("One")[-1]


def test_ctrl_c_ends_an_answer_or_a_line_and_only_ctrl_d_the_chat(daemon):
    with chat_with(daemon) as chat:
        daemon.process.send_signal(signal.SIGSTOP)  # so that the answer cannot end by itself
        try:
            chat.press("One\r")
            wait_for(psutil.Process(chat.process.pid).net_connections)
            assert "ends the chat" not in chat.interrupt()
        finally:
            daemon.process.send_signal(signal.SIGCONT)
        chat.enter('"""Never mind')
        assert "/bye or Ctrl-D ends the chat" in chat.interrupt()
        chat.enter(b"/system Caf\xe9 au lait")
        assert re.fullmatch("Caf.? au lait", chat.enter("/system")[0])
        assert chat.enter("/set think low") == ["Reasoning is at its low effort."]
        chat.press("\x04")
        assert chat.process.wait(60) == 0
