"""Every chat template in llama.cpp's source, through render, grammar, parser and render again.

What the model "writes" is cut out of the template's own rendering of a finished turn.
"""

import functools
import itertools
import json
import random
import re
from dataclasses import replace
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from sdcpd.api.answers.answer import call_id
from sdcpd.prompting.formats.base import DecodedCall, Start
from sdcpd.prompting.request import Chat, ChatMessage, GenerationRequest, Image, Tool, ToolCall
from tests.support import llama_cpp_files
from tests.support.chat_models import ChatModel, Vocabulary, vocabulary_for

pytestmark = pytest.mark.slow

# llama.cpp has a copy of this one without its tools, so it comes from the model's own repository.
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
QWEN3, QWEN35, CODER = "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "Qwen3-Coder"
GEMMA, GPT_OSS = "google-gemma-4-31B-it", "openai-gpt-oss-120b"
LLAMA, NEMO = "meta-llama-Llama-3.2-3B-Instruct", "mistralai-Mistral-Nemo-Instruct-2407"
MISTRAL_SMALL = "Mistral-Small-3.2-24B-Instruct-2506"
MINISTRAL = "mistralai-Ministral-3-14B-Reasoning-2512"
NEMOTRON = "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"
FORMATS = {
    "hermes": [
        *(SMOLLM3, QWEN3, "Qwen-Qwen2.5-7B-Instruct", "Qwen-QwQ-32B", "MiMo-VL", "Reka-Edge"),
        *("ibm-granite-granite-4.0", "ibm-granite-granite-4.1", "Bielik-11B-v3.0-Instruct"),
        "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use",
        "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
    ],
    "llama-3": [LLAMA, "meta-llama-Llama-3.1-8B-Instruct", "meta-llama-Llama-3.3-70B-Instruct"],
    "mistral": [MINISTRAL, "unsloth-mistral-Devstral-Small-2507"],
    "mistral-ids": [MISTRAL_SMALL],
    "mistral-list": [NEMO],
    "nemotron-json": ["NVIDIA-Nemotron-Nano-v2"],
    "granite-3": ["ibm-granite-granite-3.3-2B-Instruct"],
    "qwen-xml": [QWEN35, CODER, NEMOTRON, "StepFun3.5-Flash", "LFM3"],
    "glm": [
        *("GLM-4.6", "GLM-4.7-Flash", "Spark2.5", "inclusionai-ling-3.0-flash"),
        *("poolside-Laguna-S-2.1", "poolside-Laguna-XS-2.1", "poolside-Laguna-XS.2"),
    ],
    "minimax": ["MiniMax-M2"],
    "harmony": [GPT_OSS, "llm-jp-llm-jp-4.1-8b-thinking"],
    "gemma-4": [GEMMA],
    "lfm": ["LFM2.5-8B-A1B", "LFM2-8B-A1B", "LFM2.5-Instruct", "LFM2.5-VL"],
    "deepseek-r1": [
        "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
        "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
        "llama-cpp-deepseek-r1",
    ],
    "deepseek-v3.1": ["deepseek-ai-DeepSeek-V3.1"],
    "deepseek-dsml": [
        "deepseek-ai-DeepSeek-V4",
        "deepseek-ai-DeepSeek-V3.2",
        "deepseek-ai-DeepSeek-V4-Flash-0731",
    ],
}
NATIVE = [name for names in FORMATS.values() for name in names]
ONE_OF_EACH = [names[0] for names in FORMATS.values()]
# These speak or transcribe, or want other variables than a chat has.
NOT_FOR_CHAT = re.compile("tts|ASR|translategemma|firefunction")
REAL_VOCABULARIES = {GEMMA: "gemma-4", LLAMA: "llama-bpe", QWEN35: "qwen35"}
# These show a finished turn without the opening that their prompt gave it, or without its thought,
# so the next prompt parts from the model's own tokens at the start of that turn.
REWRITES_ITS_TURN = {
    *(SMOLLM3, "Qwen-QwQ-32B", "NVIDIA-Nemotron-Nano-v2", "deepseek-ai-DeepSeek-V3.1"),
    *FORMATS["deepseek-r1"],
}

EDIT = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "description": "The new text."},
        "line": {"type": "integer", "minimum": 1, "description": "Where."},
        "code": {"type": "string", "description": "A code made of digits."},
        "dry": {"type": "boolean", "description": "Only pretend."},
        "mode": {"type": "string", "enum": ["add", "append"], "description": "How."},
        "spans": {
            "type": "array",
            "description": "The parts.",
            "maxItems": 2,
            "items": {
                "type": "object",
                "properties": {"at": {"type": "number"}, "tag": {"type": "string"}},
                "required": ["at"],
            },
        },
    },
    "required": ["text"],
}
TOOLS = (
    Tool("edit", "Edits a file.", EDIT),
    Tool("edit_undo", "Undoes that.", {"type": "object", "properties": {}}),
)
# In the order of the alphabet, as Gemma's template has it, which is not the schema's.
ARGUMENTS = {
    "code": "123",
    "dry": True,
    "line": 12,
    "mode": "append",
    "spans": [{"at": 1.5, "tag": "a}]"}, {"at": -2}],
    "text": "  if a < b:\n\tprint('猫', \"}\\n\") # <b>🦊</b>\n",
}
CALLS = (
    ToolCall("call_abcdefgh1", "edit", json.dumps(ARGUMENTS, ensure_ascii=False)),
    ToolCall("call_abcdefgh2", "edit_undo", "{}"),
)
QUESTION = (ChatMessage("system", "Be brief."), ChatMessage("user", "Mend it."))
THOUGHT = "Is 1 < 2?\nYes."


def source_of(name):
    if name == SMOLLM3:
        return Path(hf_hub_download(SMOLLM3, "chat_template.jinja")).read_text()
    return llama_cpp_files.template(name)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabularies")

    @functools.cache
    def model(name, tags_are="user-defined"):
        source = source_of(name)
        if tags_are == "real":
            path = llama_cpp_files.vocabulary(REAL_VOCABULARIES[name])
        else:
            path = vocabulary_for(source, folder / f"{name.replace('/', '-')}-{tags_are}", tags_are)
        return ChatModel(Vocabulary(path), source)

    def usual_model(name, tags_are=None):
        return model(name, tags_are or ("real" if name == GEMMA else "user-defined"))

    return usual_model


def chat_names():
    return [name for name in llama_cpp_files.template_names() if not NOT_FOR_CHAT.search(name)]


def after_calls(calls, text="", reasoning=""):
    answer = ChatMessage("assistant", text, tuple(calls), reasoning=reasoning)
    results = (ChatMessage("tool", f"Done {n}.", call_id=call.id) for n, call in enumerate(calls))
    return Chat((*QUESTION, answer, *results), TOOLS, thinking=True)


def longest_answer(asked, text):
    """Returns the longest start of `text` that the grammar takes for a whole answer."""
    tokens, grammar, length = asked.tokens_of(text), asked.grammar(), 0
    for count, token in enumerate(tokens, 1):
        if token in asked.tokenizer.end_tokens or not grammar.allows(token):
            break
        grammar.advance(token)
        length = count if grammar.allows(asked.tokenizer.eos) else length
    return tokens[:length]


def test_each_template_gets_its_format_and_the_docs_list_those_without(models):
    found = {name: models(name).encoder.format_name for name in [*chat_names(), SMOLLM3]}
    expected = {name: format for format, names in FORMATS.items() for name in names}
    assert {name: format for name, format in found.items() if format != "generic"} == expected

    docs = (Path(__file__).parents[2] / "docs/formats.md").read_text()
    section = docs.partition("## Templates that get the generic format")[2]
    listed = re.findall(r"`([^`]+)`", section.partition("\n## ")[0].partition("\n- ")[2])
    assert sorted(listed) == sorted(name for name in found if name not in expected)
    assert all(f"| `{format}` |" in docs for format in FORMATS)


@pytest.mark.parametrize(
    ("name", "tags_are"),
    [
        *((name, None) for name in NATIVE),
        *((name, "real") for name in (LLAMA, QWEN35)),
        *(
            (name, kind)
            for name in (QWEN3, QWEN35, "GLM-4.6", "deepseek-ai-DeepSeek-V4")
            for kind in ("control", "text")
        ),
    ],
)
def test_a_call_as_the_template_writes_it_is_allowed_parsed_and_rendered_back(
    models, name, tags_are
):
    model = models(name, tags_are)
    asked = model.ask(Chat(QUESTION, TOOLS, thinking=True))
    form = asked.spec.format
    assert "Edits a file." in asked.text and "Be brief." in asked.text
    calls = CALLS if form.between_calls is not None else CALLS[:1]
    finished = model.ask(after_calls(calls, reasoning=THOUGHT))
    assert all(f"Done {n}." in finished.text for n in range(len(calls)))

    if name == NEMO:  # shows the system prompt only while the last message is the user's
        written = finished.text.partition("[/INST]")[2]
    elif name in REWRITES_ITS_TURN:
        marks = form.reasoning
        opener = marks.opener if asked.spec.form.start is Start.BEFORE_THOUGHT else ""
        after_question = finished.text.partition("Mend it.")[2]
        written = (
            opener + THOUGHT + marks.closer + after_question[after_question.index(form.opener) :]
        )
    else:
        assert finished.text.startswith(asked.text)
        written = finished.text.removeprefix(asked.text)
    output = longest_answer(asked, written)

    reasoning, text, parsed = asked.parse(output)
    assert [(call.name, json.loads(call.arguments)) for call in parsed] == [
        (call.name, json.loads(call.arguments)) for call in calls
    ], written
    assert (reasoning, text) == (THOUGHT if THOUGHT in written else "", "")

    sent = [replace(call, id=call_id("a", n, call.id)) for n, call in enumerate(parsed)]
    again = model.ask(after_calls(sent, text, reasoning))
    assert again.tokens == finished.tokens
    if name not in (NEMO, *REWRITES_ITS_TURN):
        own = (*asked.tokens, *output)
        assert again.tokens[: len(own)] == own


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_tools_name_may_hold_all_that_a_request_allows(models, name):
    names = ["my", "my files/a.b:c-d", "my json"]
    tools = tuple(replace(TOOLS[1], name=each) for each in names)
    asked = models(name).ask(Chat(QUESTION, tools, thinking=False))
    for each in names:
        written = asked.spec.format.write_calls([DecodedCall(each, {}, "abcdefgh1")])
        assert asked.allows(written) and asked.parse(written)[2][0].name == each


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "GLM-4.7-Flash", "google-gemma-2-2b-it"])
def test_whatever_the_grammar_allows_is_parsed_as_calls_that_fit_their_schemas(models, name):
    """Walks the grammar at random, leaning to what ends a value so that the calls get finished."""
    model = models(name, "user-defined")
    tool = Tool("edit", "", AWKWARD)
    asked = model.ask(Chat(QUESTION, (tool, TOOLS[1]), must_call=True, thinking=False))
    tokenizer, randomness = model.tokenizer, np.random.default_rng(0)
    letters = [tokenizer.encode(each, True)[-1] for each in "\"'\\,:=<>/[]{}() \n01aeTN"]
    liked = [*letters, *asked.spec.mark_tokens.values(), tokenizer.eos]
    endings = [getattr(asked.spec.format, "after_value", '"'), "\n"]
    seen = set()
    for _ in range(8):
        grammar, output = asked.grammar(), []
        while output[-1:] != [tokenizer.eos] and len(output) < 1500:
            allowed = grammar.allowed()
            ending = tokenizer.encode(endings[randomness.integers(2)], True)
            choices = [token for token in liked if allowed[token]]
            if not choices or randomness.random() < 0.3:
                choices = np.flatnonzero(allowed)
            chosen = ending if randomness.random() < 0.1 else [int(randomness.choice(choices))]
            for token in chosen:
                if not grammar.allows(token):
                    break
                grammar.advance(token)
                output.append(token)
        if output[-1] != tokenizer.eos:
            continue
        _, text, calls = asked.parse(output[:-1])
        # Harmony allows commentary before a call, but these seeded walks never write any.
        assert calls and not text, tokenizer.decode(output)
        for call in calls:
            arguments = json.loads(call.arguments)
            jsonschema.validate(arguments, AWKWARD if call.name == "edit" else {"maxProperties": 0})
            seen |= {call.name, *arguments}
    assert {"edit", "text", "count"} <= seen and len(seen) >= 6


AWKWARD = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "maxLength": 6},
        "count": {"type": "integer", "minimum": 1, "maximum": 99},
        "free": {"type": "string"},
        "mode": {"enum": ["null", "a b", 7]},
        "maybe": {"anyOf": [{"type": "string", "minLength": 2}, {"type": "null"}]},
        "flag": {"type": ["boolean", "null"]},
        "tree": {"$ref": "#/$defs/tree"},
        "labels": {"type": "object", "additionalProperties": {"type": "boolean"}},
    },
    "required": ["text", "count"],
    "$defs": {
        "tree": {
            "type": "object",
            "properties": {
                "size": {"type": "number", "minimum": 0, "maximum": 5},
                "parts": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2},
            },
        }
    },
}


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_tools_ban_no_token_from_text_and_what_resembles_a_mark_is_text(models, name):
    model, randomness = models(name, "user-defined"), random.Random(0)
    asked = model.ask(Chat(QUESTION, TOOLS, answer_start="So"))
    tokenizer, grammar = model.tokenizer, asked.grammar()
    banned = [tokenizer.piece(token) for token in np.flatnonzero(~grammar.allowed())]
    assert not [piece for piece in banned if is_utf8(piece)]

    marks = [mark for mark in asked.spec.format.marks() if len(mark) > 3]
    for _ in range(30):
        starts = [mark[: randomness.randrange(1, 4)] for mark in randomness.sample(marks, 2)]
        text = "".join(randomness.choices([*starts, " ", "\n", "猫", "<code>"], k=5))
        assert asked.allows(text) and asked.parse(text) == ("", text, [])


def is_utf8(data):
    return data.decode(errors="ignore").encode() == data


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_output_that_no_grammar_held_never_breaks_the_parser(models, name):
    model, randomness = models(name), random.Random(0)
    asked = model.ask(Chat(QUESTION, TOOLS))
    whole = model.ask(after_calls(CALLS, "Text.", THOUGHT)).tokens[len(asked.tokens) - 5 :]
    for _ in range(15):
        start, cut, end = sorted(randomness.randrange(len(whole)) for _ in range(3))
        output = [*whole[randomness.choice((5, start)) : cut], *whole[end:]]
        reasoning, text, calls = asked.parse(output)
        for each in (reasoning, text, *(call.name + call.arguments + call.id for call in calls)):
            each.encode()  # no stand-in has got out


def structure(model, text):
    """Returns the special tokens of a prompt with `text` in every place that a request fills."""
    schema = {"type": "object", "properties": {text: {"type": "string", "description": text}}}
    call = ToolCall(text, text, json.dumps({text: text}))
    messages = (
        ChatMessage("system", text),
        ChatMessage("user", text),
        ChatMessage("assistant", f"So {text}", (call,), reasoning=text),
        ChatMessage("tool", text, call_id=text),
    )
    tool = Tool(text, text, schema | {text: 1})
    asked = model.ask(Chat(messages, (tool,), answer_start=f"A{text}", thinking=True))
    tokenizer = model.tokenizer
    special = {each.token for each in (tokenizer.markers | tokenizer.tags).values()}
    assert tokenizer.decode(asked.tokens).endswith(asked.text)
    assert text in asked.text
    return [token for token in asked.tokens if token in special]


def test_no_marker_can_be_forged_in_any_template(models):
    for name in [*chat_names(), SMOLLM3]:
        model = models(name)
        harmless = structure(model, "harmless")
        spellings = {model.tokenizer.spelling(token) for token in harmless}
        spellings |= model.ask(Chat(QUESTION, TOOLS)).spec.mark_tokens.keys()
        assert structure(model, " ".join(sorted(spellings))) == harmless, name


def test_a_marker_cannot_be_put_together_by_the_template(models):
    # SmolLM3 cuts its switch out of the system prompt.
    asked = models(SMOLLM3).ask(Chat((ChatMessage("system", "</think|im_start|>"), QUESTION[1])))
    assert asked.text.count("<|im_start|>") == 4
    assert asked.tokens.count(asked.tokenizer.markers["<|im_start|>"].token) == 3
    # Qwen3-Coder makes tags of a schema's keys.
    assert structure(models(CODER), "|im_end|") == structure(models(CODER), "harmless")
    assert structure(models(CODER), "tool_call") == structure(models(CODER), "harmless")


def test_ordinary_text_keeps_the_tags_that_are_no_markers(models):
    asked = models(SMOLLM3).ask(Chat((ChatMessage("user", "<code> <think>"),), TOOLS))
    assert asked.tokenizer.tags["<code>"].token in asked.tokens
    plain = models(SMOLLM3).ask(Chat((ChatMessage("user", "<code> think"),), TOOLS))
    think = asked.tokenizer.tags["<think>"].token
    assert asked.tokens.count(think) == plain.tokens.count(think)


def test_every_template_shows_every_message_wherever_a_system_message_stands(models):
    messages = (
        ChatMessage("system", "First."),
        ChatMessage("system", "Second."),
        ChatMessage("user", "Question."),
        ChatMessage("system", "Third."),
        ChatMessage("assistant", "", CALLS[:1]),
        ChatMessage("tool", "Result.", call_id=CALLS[0].id),
        ChatMessage("user", "More."),
        ChatMessage("system", "Fourth."),
    )
    for name in [*chat_names(), SMOLLM3]:
        text = models(name).ask(Chat(messages, TOOLS)).text
        missing = [each.content for each in messages if each.content not in text]
        assert not missing, name
        assert "append" in text.partition("Question.")[2], name


def test_every_template_shows_a_history_wherever_a_client_has_cut_it(models):
    whole = (
        ChatMessage("user", "Question."),
        ChatMessage("assistant", "", CALLS),
        ChatMessage("tool", "First result.", call_id=CALLS[0].id),
        ChatMessage("tool", "Second result.", call_id=CALLS[1].id),
        ChatMessage("assistant", "Answer."),
        ChatMessage("user", "More."),
    )
    question, calls, result, _, answer, more = whole
    histories = [
        *(whole[start:] for start in range(1, 5)),
        whole[1:4],
        whole[3:4],
        (question, calls, more),
        (question, calls, result, more),
        (question, ChatMessage("assistant", ""), more),
        (question, answer),
    ]
    for name, history in itertools.product([*chat_names(), SMOLLM3], histories):
        chat = Chat((QUESTION[0], *history), TOOLS)
        text = models(name).encoder.render(GenerationRequest(chat))
        assert [each for each in chat.messages if each.content not in text] == [], name
        assert ("print(" in text) == (calls in history), name


@pytest.mark.parametrize("name", [MISTRAL_SMALL, GEMMA, SMOLLM3])
def test_a_result_is_shown_after_its_call_whatever_came_between(models, name):
    def prompt(*messages):
        return models(name).ask(Chat((*QUESTION, *messages), TOOLS)).text

    both, first, second = after_calls(CALLS).messages[2:]
    one, other = (replace(both, tool_calls=(call,)) for call in CALLS)
    note = ChatMessage("user", "Hurry.")
    assert prompt(both, first, note, second) == prompt(both, first, second, note)
    assert prompt(one, other, first, second) == prompt(one, first, other, second)


def test_every_template_takes_tools_with_unusual_schemas(models):
    unusual = {
        "level": {"type": "integer", "enum": [1, 2], "default": 1},
        "either": {"oneOf": [{"type": "integer"}, {"type": "boolean"}], "default": True},
        "maybe": {"type": ["string", "null"], "default": None, "description": None},
        "anything": {},
        "pair": {"type": "array", "items": [{"type": "string"}, {}], "additionalItems": False},
    }
    tool = Tool("odd", "Is odd.", {"type": "object", "properties": unusual})
    for name in [*chat_names(), SMOLLM3]:
        text = models(name).encoder.render(GenerationRequest(Chat(QUESTION, (tool,))))
        assert "Is odd." in text and "level" in text, name
    assert all(models(name).ask(Chat(QUESTION, (tool,))).lark() for name in ONE_OF_EACH)
    assert "// default: 1," in models(GPT_OSS).ask(Chat(QUESTION, (tool,))).text


def test_the_generic_format_marks_results_and_ends_a_loop_of_calls(models):
    def prompt(*messages):
        return models("microsoft-Phi-3.5-mini-instruct").ask(Chat(messages, TOOLS)).text

    *_, call, result = once = after_calls(CALLS[:1]).messages
    assert prompt(*once).endswith("The tool returned:\nDone 0.<|end|>\n<|assistant|>\n")
    assert "The tool edit_undo returned:\nDone 1." in prompt(*after_calls(CALLS).messages)
    looping = prompt(*once, call, result)
    assert looping.startswith(prompt(*once)) and "same result as before" in looping
    assert "same result" not in prompt(*once, call, replace(result, content="Other."))
    other = after_calls(CALLS[1:]).messages[-2:]
    assert "same result" not in prompt(*once, *other, call, result)
    assert prompt(*once, *other, call, result, *other).count("same result") == 1
    assert "same result" not in prompt(*once, QUESTION[1], call, result)


def test_smollm3_gets_its_own_tool_section_and_handles_its_own_switch(models):
    model = models(SMOLLM3)
    text = model.ask(after_calls(CALLS[1:], "Undoing.")).text
    assert "user\nThe tool returned:\nDone 0.<|im_end|>" in text
    assert "### Tools" in text and "'description': 'Edits a file.'" in text
    assert 'Undoing.\n<tool_call>\n{"name": "edit_undo", "arguments": {}}\n</tool_call>' in text
    asked = model.ask(Chat((ChatMessage("system", "Be terse. /no_think"), QUESTION[1])))
    assert asked.spec.form.start is Start.AFTER_THOUGHT and "Be terse.\n" in asked.text


# What each model writes after its prompt when it thinks and then answers.
THOUGHTS = {
    QWEN3: "<think>\n{}\n</think>\n\n{}",
    QWEN35: "{}\n</think>\n\n{}",
    SMOLLM3: "<think>\n{}\n</think>\n{}",
    "MiMo-VL": "<think>\n{}\n</think>\n{}",
    "GLM-4.6": "\n<think>{}</think>\n{}",
    "StepFun3.5-Flash": "{}\n</think>\n{}",
    "deepseek-ai-DeepSeek-V3.1": "{}</think>{}",
    "ibm-granite-granite-3.3-2B-Instruct": "<think>{}</think><response>{}</response>",
    GEMMA: "<|channel>thought\n{}\n<channel|>{}",
    MINISTRAL: "[THINK]{}[/THINK]{}",
    GPT_OSS: "<|channel|>analysis<|message|>{}<|end|>"
    "<|start|>assistant<|channel|>final<|message|>{}",
    "ByteDance-Seed-OSS": "<seed:think>{}</seed:think>{}",
    "Cohere2MoE": "{}<|END_THINKING|><|START_TEXT|>{}<|END_TEXT|>",
    "Kimi-K3": "{}<|close|>think<|sep|><|open|>response<|sep|>{}"
    "<|close|>response<|sep|><|close|>message<|sep|>",
    "tencent-Hy3": "{}</think:opensource>{}",
    "IFM-K2-Horizon": "{}</ifm|think>{}",
    "MiniMax-M3": "{}</mm:think>{}",
    "muse-glimmer": " to=self<|message|>{}<|eom|><|start|>assistant to=user<|message|>{}",
    "upstage-Solar-Open-100B": "<|think|>{}<|end|><|begin|>assistant<|content|>{}",
    "thinkingmachines-Inkling": "<|content_thinking|>{}<|end_message|>"
    "<|message_model|><|content_text|>{}<|end_message|>",
    "thinkingmachines-Inkling-2-Small": "<|message_model|><|content_thinking|>{}<|end_message|>"
    "<|message_model|><|content_text|>{}<|end_message|>",
    "Apertus-8B-Instruct": "<|inner_prefix|>{}<|inner_suffix|>{}",
    "Apriel-1.6-15b-Thinker-fixed": "{}\n[BEGIN FINAL RESPONSE]\n{}",
}


@pytest.mark.parametrize("name", THOUGHTS)
def test_reasoning_is_set_apart_bounded_and_turned_off(models, name):
    model, write = models(name), THOUGHTS[name].format
    chat = Chat(QUESTION, thinking=True)
    for tools in ((), TOOLS):
        asked = model.ask(replace(chat, tools=tools))
        assert asked.parse(write(THOUGHT, "Hello!")) == (THOUGHT, "Hello!", [])
    assert asked.allows(write(THOUGHT, "Hello!"))

    before_json = THOUGHTS[name].rpartition("{}")[0].format(THOUGHT)
    for constraint in ({"schema": {"type": "object"}}, {"grammar": 'start: "{}"'}):
        asked = model.ask(chat, **constraint)
        assert asked.allows(before_json + "{}") and not asked.allows(before_json + "Hello!")
        assert asked.parse(before_json + "{}") == (THOUGHT, "{}", [])

    asked = model.ask(replace(chat, reasoning_budget=8))
    assert asked.allows(write("1 2", "Hello! " * 9)) and not asked.allows(write("1 2 " * 9, "Hi"))

    asked = model.ask(replace(chat, thinking=False))
    if asked.spec.form.start is Start.BEFORE_THOUGHT:
        assert not asked.allows(write(THOUGHT, "Hello!")) and asked.allows(write("", "Hello!"))
    else:
        assert asked.lark() is None and asked.parse("Hello!") == ("", "Hello!", [])


# By `thinking`, the templates that put a thought before a begun answer. The others have none there.
ALWAYS_OPEN_A_THOUGHT = {
    *(QWEN35, "StepFun3.5-Flash", "deepseek-ai-DeepSeek-V3.1", "Cohere2MoE", "tencent-Hy3"),
    *("IFM-K2-Horizon", "Apriel-1.6-15b-Thinker-fixed"),
}
OPEN_A_THOUGHT = {
    None: {
        *ALWAYS_OPEN_A_THOUGHT,
        *(QWEN3, SMOLLM3, "GLM-4.6", GEMMA, "ByteDance-Seed-OSS", "upstage-Solar-Open-100B"),
    },
    True: {*ALWAYS_OPEN_A_THOUGHT, "Kimi-K3", "MiniMax-M3"},
}


@pytest.mark.parametrize("name", THOUGHTS)
@pytest.mark.parametrize("thinking", OPEN_A_THOUGHT)
def test_a_begun_answer_is_continued_as_an_answer(models, name, thinking):
    asked = models(name).ask(Chat(QUESTION, answer_start='{"a":', thinking=thinking))
    marks, turn = asked.spec.format.reasoning, asked.text.partition("Mend it.")[2]
    assert turn.endswith(marks.answer_opener + '{"a":')
    if name in OPEN_A_THOUGHT[thinking]:
        assert marks.closer in turn.partition(marks.opener)[2]
    else:
        assert marks.opener not in turn
    assert asked.parse(" 1}") == ("", " 1}", [])


@pytest.mark.parametrize("name", [QWEN3, QWEN35])
def test_a_begun_thought_is_continued_as_a_thought(models, name):
    asked = models(name).ask(Chat(QUESTION, answer_start="<think>\nFirst,"))
    assert asked.text.endswith("assistant\n<think>\nFirst,")
    assert asked.tokens.count(asked.tokenizer.tags["<think>"].token) == 1
    assert asked.parse("this.</think>That.") == ("this.", "That.", [])


@pytest.mark.parametrize(
    ("name", "wishes", "shown"),
    [
        ("ibm-granite-granite-3.3-2B-Instruct", {"thinking": True}, "Write your thoughts"),
        (GEMMA, {"thinking": True}, "<|think|>"),
        ("Cohere2MoE", {"thinking": False}, "<|START_THINKING|><|END_THINKING|>"),
        ("MiniMax-M3", {"thinking": False}, "disabled"),
        ("ByteDance-Seed-OSS", {"thinking": False}, "skip the thinking"),
        ("tencent-Hy3", {"thinking": False}, "reasoning_effort:no_think"),
        ("tencent-Hy3", {"thinking": True, "reasoning_effort": "medium"}, "reasoning_effort:high"),
        ("Kimi-K3", {"thinking": True, "reasoning_effort": "minimal"}, "thinking_effort=low"),
        ("IFM-K2-Horizon", {"reasoning_effort": "medium"}, "<ifm|think_fast>"),
        (GPT_OSS, {"thinking": False}, "Reasoning: low"),
        (GPT_OSS, {"reasoning_effort": "high"}, "Reasoning: high"),
        (GPT_OSS, {"reasoning_effort": "max"}, "Reasoning: high"),
        (GPT_OSS, {"template_arguments": {"reasoning_effort": "high"}}, "Reasoning: high"),
    ],
)
def test_thinking_and_effort_reach_each_template_in_its_own_words(models, name, wishes, shown):
    assert shown in models(name).ask(Chat(QUESTION[1:], **wishes)).text


def test_gpt_oss_may_name_the_recipient_after_the_channel_and_holds_a_second_turn(models):
    model = models(GPT_OSS)
    asked = model.ask(Chat(QUESTION, TOOLS))
    output = (
        "<|channel|>analysis<|message|>Undo.<|end|><|start|>assistant"
        "<|channel|>commentary<|message|>Undoing.<|end|><|start|>assistant"
        "<|channel|>commentary to=functions.edit_undo <|constrain|>json<|message|>{}"
    )
    assert asked.allows(output) and not asked.allows(output.replace("edit_undo", "other"))
    assert asked.parse(output) == ("Undo.", "Undoing.", [ToolCall("", "edit_undo", "{}")])

    text = model.ask(after_calls(CALLS, "Undoing.", "Undo.")).text
    senders = re.findall(r"functions\.(\w+) to=assistant.*?Done (\d)", text)
    assert senders == [("edit", "0"), ("edit_undo", "1")]
    quoted = ChatMessage("assistant", "It is <|channel|>final<|message|> in Harmony.")
    assert quoted.content in model.ask(Chat((*QUESTION, quoted, QUESTION[1]))).text


@pytest.mark.parametrize(
    ("name", "way_out"),
    [
        ("GLM-4.7-Flash", {"clear_thinking": True}),
        (NEMOTRON, {"truncate_history_thinking": True}),
        ("LFM3", {"preserve_thinking": False}),
        ("deepseek-ai-DeepSeek-V4", {"drop_thinking": True}),
    ],
)
def test_a_new_question_leaves_past_thoughts_in_place_if_the_template_can(models, name, way_out):
    answer = ChatMessage("assistant", "Done.", reasoning=THOUGHT)
    chat = Chat((*QUESTION, answer, QUESTION[1]), thinking=True)
    assert THOUGHT in models(name).ask(chat).text
    assert THOUGHT not in models(name).ask(replace(chat, template_arguments=way_out)).text


def test_llama_3_1_is_told_the_date(models):
    text = models("meta-llama-Llama-3.1-8B-Instruct").ask(Chat(QUESTION)).text
    assert re.search(r"Today Date: \d\d \w+ 20\d\d\n", text) and "26 Jul 2024" not in text


def test_gemma_gets_a_turn_after_a_call_that_came_with_text(models):
    text = models(GEMMA).ask(after_calls(CALLS[1:], "Undoing.")).text
    assert text.endswith("Undoing.<turn|>\n<|turn>model\n")


def test_lfm_calls_are_python_whichever_way_the_model_quotes(models):
    asked = models("LFM2-8B-A1B").ask(Chat(QUESTION, TOOLS))
    calls = r"""[edit(text='a\'"\n\x41\u732b\d', spans=[{'at': 1, "tag": "'"}], dry=False)]"""
    output = f"<|tool_call_start|>{calls}<|tool_call_end|>"
    assert asked.allows(output)
    expected = {"text": "a'\"\nA猫\\d", "spans": [{"at": 1, "tag": "'"}], "dry": False}
    assert json.loads(asked.parse(output)[2][0].arguments) == expected


def test_every_template_shows_the_images_of_a_question_and_of_a_result(models):
    def with_image(message, token):
        return replace(message, images=(Image(1, b"", b"", (token,)),))

    first, second, third = range(1 << 31, (1 << 31) + 3)
    chat = after_calls(CALLS[:1])
    system, question, call, result = chat.messages
    round_of_tools = (system, with_image(question, first), call, with_image(result, second))
    later = (ChatMessage("assistant", "Done."), with_image(question, third))
    for name in chat_names():
        for messages in (round_of_tools, round_of_tools + later):
            tokens = models(name).ask(replace(chat, messages=messages)).tokens
            expected = [image.tokens[0] for message in messages for image in message.images]
            assert [token for token in tokens if token >= first] == expected, name
