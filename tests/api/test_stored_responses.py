"""Stored and background responses in one daemon, through OpenAI's client."""

import contextlib
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest

from sdcpd.api.body_reader import MAX_HELD_BYTES
from tests.support.background import all_events, comparable, file_of, text_in
from tests.support.daemon import BY_LOOKUP, Daemon, sdcpd, user_says, wait_for
from tests.support.held_stream import freeze, processes, thaw

SHORT = {"model": "local", "max_output_tokens": 12, "temperature": 0}
LONG = SHORT | {"input": "Go on.", "max_output_tokens": 1900}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, capitals_model):
    folder = tmp_path_factory.mktemp("stored")
    with Daemon(folder, capitals_model, context=2048, api_keys="ours,theirs") as running:
        yield running


@pytest.fixture
def responses(daemon):
    return daemon.client.responses


def files_with(daemon, text):
    files = (path for path in daemon.state.rglob("*") if path.is_file())
    return [path for path in files if text.encode() in path.read_bytes()]


@pytest.mark.parametrize("padding", [0, 200_000], ids=["small", "parsed in a child"])
def test_each_way_of_going_on_gives_the_same_turn_from_the_cache(responses, padding):
    question = f"A long question, number {padding}. " * 20
    asked = SHORT | {"extra_body": {"unread": "x" * padding}}
    first = responses.create(**asked, input=question)
    assert first.store and responses.retrieve(first.id) == first
    (listed,) = responses.input_items.list(first.id)

    chained = responses.create(**asked, input="And?", previous_response_id=first.id)
    assert chained.previous_response_id == first.id
    assert chained.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
    written = [*user_says(question), *first.output]
    referred = [{"id": listed.id}, {"type": "item_reference", "id": first.output[0].id}]
    for earlier in (written, referred):
        same = responses.create(**asked, input=[*earlier, *user_says("And?")], store=False)
        assert same.output_text == chained.output_text
        assert same.usage.input_tokens == chained.usage.input_tokens

    responses.delete(first.id)
    third = responses.create(**asked, input="More.", previous_response_id=chained.id)
    items = responses.input_items.list(third.id, order="asc", limit=2)
    texts = [question, first.output_text, "And?", chained.output_text, "More."]
    assert [item.content[0].text for item in items] == texts
    assert [item.content[0].text for item in responses.input_items.list(third.id)] == texts[::-1]


def test_input_tokens_are_counted_with_the_earlier_turns(responses):
    first = responses.create(**SHORT, input="Hi")
    asked = {"input": "And?", "instructions": "Be brief.", "previous_response_id": first.id}
    counted = responses.input_tokens.count(model="local", **asked)
    assert counted.object == "response.input_tokens"
    assert counted.input_tokens == responses.create(**SHORT, **asked).usage.input_tokens


@pytest.mark.parametrize("background", [False, True])
def test_the_clients_helpers_parse_an_answer_that_can_be_sent_back(responses, background):
    class Verdict(pydantic.BaseModel):
        word: Literal["YES", "NO"]

    asked = SHORT | {"max_output_tokens": 200, "text_format": Verdict}
    with responses.stream(**asked, input="Well?", background=background) as stream:
        first = stream.get_final_response()
    second = responses.parse(**asked, input=[*user_says("Well?"), *first.output, *user_says("So?")])
    assert isinstance(first.output_parsed, Verdict) and isinstance(second.output_parsed, Verdict)


def test_a_turn_can_follow_a_call_that_was_cut_off(responses):
    text = {"type": "string", "minLength": 500}
    schema = {"type": "object", "properties": {"text": text}, "required": ["text"]}
    tools = [{"type": "function", "name": "note", "parameters": schema}]
    asked = SHORT | {"max_output_tokens": 90, "tools": tools}
    first = responses.create(**asked, input="Hi", tool_choice="required")
    assert [(item.type, item.status) for item in first.output] == [("function_call", "incomplete")]
    assert responses.create(**asked, input="Never mind.", previous_response_id=first.id).output


def test_instructions_do_not_carry_over(responses):
    def second_turns_length(**first):
        id = responses.create(**SHORT, input="Hi", **first).id
        return responses.create(**SHORT, input="And?", previous_response_id=id).usage.input_tokens

    assert second_turns_length(instructions="Be brief. " * 9) == second_turns_length()


def test_items_that_share_an_id_are_each_listed_once(responses):
    items = [{"id": "same", "role": "user", "content": str(n)} for n in range(3)]
    listed = responses.input_items.list(responses.create(**SHORT, input=items).id, limit=1)
    assert [item.content[0].text for item in listed] == ["2", "1", "0"]


def assert_is_missing(responses, response):
    for call in (responses.retrieve, responses.input_items.list, responses.cancel):
        with pytest.raises(openai.NotFoundError, match=response.id):
            call(response.id)
    with pytest.raises(openai.NotFoundError):
        responses.delete(response.id)
    with pytest.raises(openai.BadRequestError, match="Previous response") as refusal:
        responses.create(**SHORT, input="And?", previous_response_id=response.id)
    assert refusal.value.code == "previous_response_not_found"
    with pytest.raises(openai.NotFoundError, match="item_reference"):
        responses.create(**SHORT, input=[{"id": response.output[0].id}, *user_says("And?")])


def test_a_response_is_its_keys_alone_until_it_is_deleted(daemon, responses):
    response = responses.create(**SHORT, input="A private question")
    assert_is_missing(daemon.client.with_options(api_key="theirs").responses, response)
    (path,) = files_with(daemon, "A private question")
    assert path.stat().st_mode & 0o077 == 0
    responses.delete(response.id)
    assert_is_missing(responses, response)
    assert not files_with(daemon, "A private question")


def test_with_store_false_nothing_is_written(daemon, responses):
    unstored = responses.create(**SHORT, input="Never written", store=False)
    assert unstored.store is False
    assert_is_missing(responses, unstored)
    id = responses.create(**SHORT, input="Never written", store=False, background=True).id
    assert text_in(all_events(daemon.client, id)) == unstored.output_text
    assert responses.retrieve(id).output_text == unstored.output_text
    assert not files_with(daemon, "Never written")


def test_a_stream_that_its_client_leaves_keeps_its_text_for_the_next_turn(responses):
    with responses.create(**LONG, stream=True) as stream:
        id = next(stream).response.id
        delta = next(event for event in stream if event.type == "response.output_text.delta")
    wait_for(lambda: responses.retrieve(id).status != "in_progress")
    assert responses.retrieve(id).output_text.startswith(delta.delta)
    assert responses.create(**SHORT, input=[{"id": delta.item_id}, *user_says("And?")]).output


def test_a_background_response_can_be_polled_and_streamed_from_any_event(daemon, responses):
    asked = SHORT | {"input": "In the background"}
    begun = responses.create(**asked, background=True)
    assert (begun.status, begun.background, begun.output) == ("queued", True, [])
    wait_for(lambda: responses.retrieve(begun.id).status == "incomplete")
    events = all_events(daemon.client, begun.id)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].response == responses.retrieve(begun.id)
    assert text_in(events) == responses.create(**asked).output_text
    for n in range(len(events)):
        assert list(responses.retrieve(begun.id, stream=True, starting_after=n)) == events[n + 1 :]
    with responses.stream(response_id=begun.id, starting_after=5) as stream:
        assert [event.sequence_number for event in stream] == list(range(6, len(events)))


def test_a_client_that_is_ahead_of_the_end_is_told_the_end(daemon, responses):
    for store in (True, False):
        id = responses.create(**SHORT, input="Hi", background=True, store=store).id
        events = all_events(daemon.client, id)
        assert list(responses.retrieve(id, stream=True, starting_after=len(events))) == events[-1:]


def test_events_do_not_depend_on_where_rounds_end(responses):
    asked = LONG | {"max_output_tokens": 200, "background": True, "stream": True}
    plain = list(responses.create(**asked, extra_body={"speculative": False}))
    drafted = list(responses.create(**asked, extra_body=BY_LOOKUP))
    assert drafted[-1].response.timings["draft_n_accepted"] > 0
    assert comparable(plain) == comparable(drafted)


def held(daemon):
    """Returns a background response that has some text, and its verifier, which is frozen."""
    verifiers = processes(daemon, "verifier")
    with daemon.client.responses.create(**LONG, background=True, stream=True) as stream:
        id = next(stream).response.id
        next(event for event in stream if event.type == "response.output_text.delta")
        freeze(*verifiers)
    return id, verifiers


def test_cancelling_keeps_the_text_and_frees_the_session(daemon, responses):
    id, verifiers = held(daemon)
    try:
        polled = responses.retrieve(id)
        assert polled.status == "in_progress" and polled.output_text
        with pytest.raises(openai.BadRequestError, match="has not ended"):
            responses.create(**SHORT, input="And?", previous_response_id=id)
        cancelled = responses.cancel(id)
    finally:
        thaw(*verifiers)
    assert cancelled.status == "cancelled" and responses.cancel(id) == cancelled
    events = all_events(daemon.client, id)
    assert events[-1].response == cancelled and text_in(events) == cancelled.output_text
    wait_for(lambda: daemon.status()["sessions"]["active"] == 0)


def clear(daemon):
    key = json.loads((daemon.state / "running.json").read_text())["key"]
    assert daemon.send("/cache", headers={"X-Api-Key": key}, method="DELETE").status == 200


def test_clearing_takes_finished_responses_and_lets_running_ones_go_on(daemon, responses):
    finished = responses.create(**SHORT, input="To be cleared")
    id, verifiers = held(daemon)
    try:
        clear(daemon)
    finally:
        thaw(*verifiers)
    assert_is_missing(responses, finished)
    assert not files_with(daemon, "To be cleared")
    assert len(text_in(all_events(daemon.client, id))) == 1900


def test_deleting_a_running_response_ends_it_and_leaves_no_file(daemon, responses):
    id, verifiers = held(daemon)
    try:
        responses.delete(id)
    finally:
        thaw(*verifiers)
    wait_for(lambda: daemon.status()["sessions"]["active"] == 0)
    assert file_of(daemon, id) is None


def test_a_response_whose_file_fails_says_that_it_is_not_stored(daemon, responses):
    id, verifiers = held(daemon)
    try:
        file_of(daemon, id).unlink()
        cancelled = responses.cancel(id)
    finally:
        thaw(*verifiers)
    assert cancelled.store is False and cancelled.output_text
    assert all_events(daemon.client, id)[-1].response == cancelled


def test_an_answer_goes_on_through_a_reload_and_an_unload(daemon, responses):
    id, verifiers = held(daemon)
    try:
        assert daemon.send("/api/generate", {"model": "local", "keep_alive": 0}).status == 200
        sdcpd("reload", state_dir=daemon.state)
    finally:
        thaw(*verifiers)
    wait_for(lambda: responses.retrieve(id).status != "in_progress")
    assert responses.retrieve(id).usage.output_tokens == 1900
    responses.create(**SHORT, input="Hi", extra_body={"keep_alive": -1})


def test_cancelling_deleting_and_reading_may_cross_at_any_point(daemon, responses):
    def later(call, id, pause_s):
        time.sleep(pause_s)
        with contextlib.suppress(openai.NotFoundError):
            return call(id)

    randomness, ids = random.Random(0), []
    calls = [responses.cancel, responses.cancel, responses.delete]
    with ThreadPoolExecutor(len(calls)) as clients:
        for n in range(30):
            asked = SHORT | {"input": "Hi", "store": n % 3 > 0}
            with responses.create(**asked, background=True, stream=True) as stream:
                events = [next(stream)]
                ids.append(id := events[0].response.id)
                crossing = [clients.submit(later, c, id, randomness.random() / 20) for c in calls]
                events += stream
            *cancelled, _ = (each.result() for each in crossing)
            assert [event.sequence_number for event in events] == list(range(len(events)))
            assert events[-1].type == "response.incomplete"
            assert all(each in (None, events[-1].response) for each in cancelled)
    assert not any(file_of(daemon, id) or later(responses.retrieve, id, 0) for id in ids)
    wait_for(lambda: daemon.status()["sessions"]["active"] == 0)


def test_large_bodies_that_wait_to_be_stored_count_as_held(daemon, responses):
    body = json.dumps(SHORT | {"input": "Hi"})[:-1].encode() + b" " * (MAX_HELD_BYTES // 2) + b"}"
    large = json.load(daemon.send("/v1/responses", body))["id"]
    freeze(*(verifiers := processes(daemon, "verifier")))
    try:
        with daemon.send("/v1/responses", b'{"stream": true,' + body[1:]):
            with pytest.raises(openai.RateLimitError, match="busy"):
                responses.input_items.list(large)
            with pytest.raises(openai.RateLimitError, match="busy"):
                responses.input_tokens.count(input="And?", previous_response_id=large)
    finally:
        thaw(*verifiers)
    wait_for(lambda: daemon.status()["sessions"]["active"] == 0)
    clear(daemon)


def test_mistakes_are_named(daemon, responses):
    with pytest.raises(openai.BadRequestError, match="Compacting"):
        responses.compact(model="local", input="Hi")
    with pytest.raises(openai.NotFoundError):
        responses.create(model="nobody/nothing:Q4_0", input="Hi", background=True)
    too_long = responses.create(model="local", input="word " * 5000, background=True)
    error = all_events(daemon.client, too_long.id)[-1].response.error
    assert error.code == "invalid_prompt" and "maximum context length" in error.message
    id = responses.create(**SHORT, input="Hi").id
    for path, method, cause in [
        ("/cancel", "POST", "`background`"),
        ("?stream=true", "GET", "`background`"),
        ("?stream=true&starting_after=x", "GET", "`starting_after`"),
        ("/input_items?limit=101", "GET", "`limit`"),
        ("/input_items?order=up", "GET", "`order`"),
        ("/input_items?after=msg_1", "GET", "`after`"),
    ]:
        reply = daemon.send(f"/v1/responses/{id}{path}", method=method)
        assert reply.status == 400 and cause in json.load(reply)["error"]["message"]
    assert daemon.send("/v1/responses/..%2F..%2Frunning.json").status == 404
    assert daemon.send("/v1/responses/resp_%0AForged").status == 404
    assert "\nForged" not in (log := daemon.log.read_text()) and "word word" not in log


def test_a_folder_that_cannot_be_written_costs_no_answer(tmp_path, capitals_model):
    with Daemon(tmp_path, capitals_model, "none") as own:
        (folder := own.state / "responses.v1").write_text("Not a folder.")
        assert own.client.responses.create(**SHORT, input="Hi").store is False
        begun = own.client.responses.create(**SHORT, input="Hi", background=True)
        assert begun.store is False and len(text_in(all_events(own.client, begun.id))) == 12
        folder.unlink()
        assert own.client.responses.create(**SHORT, input="To be cleared").store
    sdcpd("cache", "clear", state_dir=own.state)
    assert not files_with(own, "To be cleared")
