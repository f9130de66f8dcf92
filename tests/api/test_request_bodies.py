"""What the adapters make of bodies, with no model running."""

import json

import pytest

from sdcpd.api.dialects.anthropic.messages import MessagesCall
from sdcpd.api.dialects.openai.chat import ChatCompletion
from sdcpd.api.dialects.openai.completions import TextCompletion
from sdcpd.api.dialects.openai.responses.call import ResponsesCall
from sdcpd.api_errors import ApiError
from sdcpd.prompting.defaults import ModelDefaults, SamplingDefaults
from sdcpd.prompting.images import without_images
from sdcpd.prompting.request import ChatMessage, ToolCall
from sdcpd.protocol.messages import Sampling
from tests.support.daemon import user_says

CHATS = [ChatCompletion, ResponsesCall, MessagesCall]
ROUTES = [*CHATS, TextCompletion]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
FLAG = {"type": "object", "properties": {"on": {"type": "boolean"}}}


def call(adapter, messages=None, **members):
    messages = messages or user_says("Hi")
    body = {"input": messages} if adapter is ResponsesCall else {"messages": messages}
    if adapter is TextCompletion:
        body = {"prompt": "Hi"}
    return adapter(json.dumps(body | members).encode())


def chat(adapter, messages=None, **members):
    return without_images(call(adapter, messages, **members).requests[0]).prompt


@pytest.mark.parametrize(
    ("members", "meaning"),
    [
        ({"reasoning_effort": "none"}, (False, None, None)),
        ({"reasoning_effort": "High"}, (True, "high", None)),
        ({"reasoning": {"effort": "minimal"}}, (True, "minimal", None)),
        ({"reasoning": {"enabled": False, "effort": "low"}}, (False, "low", None)),
        ({"reasoning": {"max_tokens": 50.0}}, (True, None, 50)),
        ({"thinking": {"type": "disabled"}}, (False, None, None)),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, (True, None, 9)),
        ({"thinking": {"type": "adaptive", "display": "omitted"}}, (True, None, None)),
        ({"thinking": True}, (True, None, None)),
        ({"think": False}, (False, None, None)),
        ({"think": "low"}, (True, "low", None)),
        ({"enable_thinking": True, "thinking_budget": 7}, (True, None, 7)),
        ({"enable_thinking": True, "thinking_budget_tokens": -1}, (True, None, None)),
        ({"enable_thinking": False, "thinking_token_budget": 7}, (False, None, 7)),
        ({"reasoning_effort": "low", "reasoning_budget_tokens": 0}, (False, "low", None)),
        ({"reasoning_budget": 7}, (True, None, 7)),
        ({"chat_template_kwargs": {"thinking": False}, "think": True}, (False, None, None)),
        ({"chat_template_kwargs": {"enable_thinking": True}}, (True, None, None)),
        ({"chat_template_kwargs": {"reasoning_effort": "none"}}, (False, None, None)),
    ],
    ids=json.dumps,
)
def test_every_spelling_of_reasoning_works_on_every_route(members, meaning):
    for adapter in CHATS:
        read = chat(adapter, **members)
        assert (read.thinking, read.reasoning_effort, read.reasoning_budget) == meaning
        assert read.template_arguments.get("reasoning_effort") != "none"


def test_unasked_reasoning_is_left_to_the_model_except_on_messages():
    assert chat(ChatCompletion, reasoning_effort="default").thinking is None
    assert chat(ResponsesCall, reasoning={"summary": "auto"}).thinking is None
    read = chat(MessagesCall, output_config={"effort": "low"})
    assert (read.thinking, read.reasoning_effort) == (False, "low")


def test_the_operators_defaults_fill_only_what_a_request_leaves_open():
    defaults = ModelDefaults(
        system="Be brief.",
        thinking=False,
        usual=SamplingDefaults(
            Sampling(temperature_milli=600, top_k=20), {"min_p": 0.05, "presence_penalty": 1.5}
        ),
    )

    def request(adapter, messages=None, **members):
        return defaults.applied_to(call(adapter, messages, **members).requests[0])

    for adapter in ROUTES:
        stated = request(adapter, top_k=0, presence_penalty=0)
        assert stated.sampling == Sampling(temperature_milli=600, top_k=0)
        assert (stated.logit_options.min_p, stated.logit_options.presence_penalty) == (0.05, 0)
    for adapter in CHATS:
        plain = request(adapter).prompt
        assert (plain.messages[0], plain.thinking) == (ChatMessage("system", "Be brief."), False)
        own = request(adapter, [{"role": "system", "content": "Own."}], think=True).prompt
        assert (own.messages, own.thinking) == ((ChatMessage("system", "Own."),), True)
    assert request(MessagesCall, thinking={"type": "adaptive"}).prompt.thinking is False


@pytest.mark.parametrize(("asked", "budget"), [(None, 500), (9, 9), (-1, None)])
def test_a_request_may_change_or_lift_the_operators_budget(asked, budget):
    for adapter in CHATS:
        request = call(adapter, think=True, reasoning_budget=asked).requests[0]
        completed = ModelDefaults(thinking=True, reasoning_budget=500).applied_to(request)
        assert completed.prompt.reasoning_budget == budget


@pytest.mark.parametrize("adapter", ROUTES)
def test_whole_numbers_may_have_a_decimal_point(adapter):
    limit = "max_output_tokens" if adapter is ResponsesCall else "max_tokens"
    floats = call(adapter, **{limit: 3.0}, top_k=40.0, seed=7.0, logit_bias=[[5.0, 1.0]])
    integers = call(adapter, **{limit: 3}, top_k=40, seed=7, logit_bias=[[5, 1]])
    assert floats.requests == integers.requests
    with pytest.raises(ApiError, match=limit):
        call(adapter, **{limit: 3.5})


def test_numbers_in_a_calls_arguments_keep_their_spelling():
    use = {"type": "tool_use", "id": "1", "name": "f", "input": {"x": 1.0}}
    read = chat(MessagesCall, [{"role": "assistant", "content": [use]}])
    assert read.messages[0].tool_calls[0].arguments == '{"x": 1.0}'


@pytest.mark.parametrize("adapter", CHATS)
def test_the_billing_header_is_no_part_of_the_prompt(adapter):
    header = "x-anthropic-billing-header: cc_version=2.1.1.e51; cc_entrypoint=cli; cch=a5145;"
    blocks = [{"type": "text", "text": header}, {"type": "text", "text": "Be brief; a=b;"}]
    for content in (blocks, f"{header}Be brief; a=b;"):
        read = call(adapter, [{"role": "system", "content": content}, *user_says(header)])
        assert [m.content for m in read.requests[0].prompt.messages] == ["Be brief; a=b;", header]
        assert read.dropped == ["the billing header"]


@pytest.mark.parametrize("adapter", CHATS)
def test_an_image_is_refused_only_in_the_newest_question(adapter):
    shown = [{"role": "user", "content": [IMAGE]}]
    with pytest.raises(ApiError, match="'image' is not supported"):
        chat(adapter, [*shown, {"role": "system", "content": "Late."}])
    earlier = chat(adapter, [*shown, {"role": "assistant", "content": "Hm."}, *user_says("Hi")])
    assert "image was left out" in earlier.messages[0].content


def test_an_image_from_a_tool_is_replaced_by_a_note():
    result = {"type": "tool_result", "tool_use_id": "1", "content": [IMAGE]}
    output = {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image"}]}
    passed_on = [{"role": "tool", "content": ""}, {"role": "user", "content": [IMAGE]}]
    for read in (
        chat(MessagesCall, [{"role": "user", "content": [result]}]),
        chat(ResponsesCall, [output]),
        chat(ChatCompletion, [{"role": "tool", "content": [{"type": "image_url"}]}]),
        chat(ChatCompletion, passed_on),
    ):
        assert "left out" in read.messages[-1].content


def test_documents_and_search_results_are_read_as_text():
    text = {"type": "text", "text": "Two."}
    content = [
        {"type": "document", "title": "A", "source": {"type": "text", "data": "One."}},
        {"type": "document", "context": "B", "source": {"type": "content", "content": [text]}},
        {"type": "search_result", "title": "C", "source": "wiki", "content": [text]},
    ]
    read = chat(MessagesCall, [{"role": "user", "content": content}])
    assert read.messages[0].content == "A\nOne.\nB\nTwo.\nC\nwiki\nTwo."


@pytest.mark.parametrize(
    "message",
    [
        {"content": "Fig.", "reasoning": "Hm."},
        {"content": "Fig.", "reasoning_content": "Hm."},
        {"content": [{"type": "reasoning", "text": "Hm."}, {"type": "text", "text": "Fig."}]},
        {
            "content": [
                {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
                {"type": "text", "text": "Fig."},
            ]
        },
    ],
)
def test_earlier_reasoning_stays_reasoning(message):
    read = chat(ChatCompletion, [{"role": "assistant"} | message, *user_says("Hi")])
    assert read.messages[0] == ChatMessage("assistant", "Fig.", reasoning="Hm.")


def test_a_thinking_message_is_the_reasoning_of_the_answer_after_it():
    thought = {"role": "thinking", "content": "Hmm."}
    messages = [*user_says("Hi"), thought, {"role": "assistant", "content": "Hello."}]
    assert chat(ChatCompletion, messages).messages[1:] == (
        ChatMessage("assistant", "Hello.", reasoning="Hmm."),
    )
    with pytest.raises(ApiError, match="needs a conversation"):
        chat(ChatCompletion, [thought])


def test_a_deferred_tool_arrives_in_the_result_that_finds_it():
    tools = [
        {"name": "search", "input_schema": FLAG},
        {"name": "flip", "description": "Flips it.", "input_schema": FLAG, "defer_loading": True},
    ]
    assert [tool.name for tool in chat(MessagesCall, tools=tools).tools] == ["search"]
    reference = {"type": "tool_reference", "tool_name": "flip"}
    found = [{"role": "user", "content": [{"type": "tool_result", "content": [reference]}]}]
    read = chat(MessagesCall, found, tools=tools)
    assert [(tool.name, tool.is_listed) for tool in read.tools] == [
        ("search", True),
        ("flip", False),
    ]
    assert "Flips it." in read.messages[0].content

    hosted = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert [tool.is_listed for tool in chat(MessagesCall, tools=[*tools, hosted]).tools] == [
        True
    ] * 2

    flip = {"type": "function", "name": "flip", "description": "Flips it.", "defer_loading": True}
    shed = {"type": "namespace", "name": "shed", "tools": [flip]}
    items = [
        {"type": "tool_search_call", "call_id": "1", "arguments": {"on": True}},
        {"type": "tool_search_output", "call_id": "1", "tools": [shed]},
    ]
    search = {"type": "tool_search", "execution": "client", "parameters": FLAG}
    read = chat(ResponsesCall, items, tools=[search])
    assert [(t.name, t.is_listed) for t in read.tools] == [
        ("tool_search", True),
        ("shed__flip", False),
    ]
    assert read.messages[0].tool_calls == (ToolCall("1", "tool_search", '{"on": true}'),)
    assert "Flips it." in read.messages[1].content


def test_what_is_left_out_takes_one_line_of_the_log(caplog):
    hosted = [{"type": "web_search"}, {"type": "forged\nline"}, {"type": "web_search"}]
    items = [{"type": "item_reference", "id": "rs_1"}, *user_says("A secret.")]
    with caplog.at_level("INFO"):
        call(ResponsesCall).log_dropped()
        call(ResponsesCall, items, tools=hosted).log_dropped()
    (line,) = caplog.messages
    assert line.count("web_search") == 1 and "reasoning" in line
    assert "\n" not in line and "secret" not in line


def test_a_refusal_is_logged_without_the_users_words():
    with pytest.raises(ApiError, match="a secret") as raised:
        call(ChatCompletion, [{"role": "a secret"}])
    assert raised.value.summary == "`messages` is not valid."


@pytest.mark.parametrize(
    ("adapter", "members", "param"),
    [
        (ResponsesCall, {"include": ["message.output_text.logprobs"]}, "include"),
        (ResponsesCall, {"conversation": "conv_1"}, "conversation"),
        (ResponsesCall, {"tool_choice": {"type": "web_search"}}, "tool_choice"),
        (MessagesCall, {"continue_final_message": True}, "continue_final_message"),
        (ChatCompletion, {"continue_final_message": True}, "continue_final_message"),
        (ChatCompletion, {"grammar": 'root ::= "a"', "json_schema": FLAG}, "grammar"),
        (ChatCompletion, {"structured_outputs": {"json": "{"}}, "structured_outputs"),
        (ChatCompletion, {"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs"),
        (ChatCompletion, {"tools": [{"function": {"name": "f"}}] * 2}, "tools"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(adapter, members, param):
    with pytest.raises(ApiError) as raised:
        call(adapter, **members)
    assert (raised.value.status, raised.value.param) == (400, param)
