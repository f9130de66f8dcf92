"""An answer on the page goes on through a reload, a lost connection and the daemon's death."""

import contextlib
import json
import time

import psutil
import pytest
from playwright.sync_api import expect

from tests.support.daemon import Daemon, wait_for
from tests.support.faulty_link import FaultyLink
from tests.support.held_stream import TURN_S, freeze, processes, thaw

pytestmark = pytest.mark.slow

ANSWER = " ".join(f"word{number}" for number in range(12))


@pytest.fixture(scope="module")
def own_daemon(tmp_path_factory, capitals_model):
    folder = tmp_path_factory.mktemp("page-resuming")
    with Daemon(folder, capitals_model, api_keys="secret", models_dir=folder / "store") as daemon:
        yield daemon


@pytest.fixture
def link(own_daemon):
    with FaultyLink(own_daemon) as link:
        yield link


@pytest.fixture
def tab(open_tab, link):
    tab = open_tab(link)
    tab.give_key("secret")
    expect(tab("#model")).to_have_value("capitals")
    return tab


def stored_turns(tab):
    return json.loads(tab.page.evaluate("sessionStorage.getItem('turns-1')"))


def begin(tab, link):
    """Returns the path of a response whose stream has fallen silent after a few letters."""
    link.max_deltas = link.num_deltas + 8
    tab.pass_on(tab.send("Go on"), ANSWER)
    expect(tab(".answer").last).to_contain_text("word0")
    return f"/v1/responses/{stored_turns(tab)[-1]['responseId']}"


def is_kept(daemon, path):
    with daemon.send(path) as response:
        assert response.status in (200, 404)
        return response.status == 200


def expect_whole(tab, answer=ANSWER):
    tab.wait_for_end()
    assert tab(".answer").last.inner_text() == answer
    expect(tab(".notice.bad, .notice.waiting")).to_have_count(0)


def expect_reconnecting(tab):
    expect(tab(".notice.waiting")).to_contain_text("Reconnecting…")
    expect(tab("#send")).to_have_text("Stop")


def test_an_answer_goes_on_through_reloads_and_then_leaves_the_daemon(tab, link, own_daemon):
    path = begin(tab, link)
    link.max_deltas += 12
    tab.page.reload()
    expect(tab(".answer")).to_contain_text("word0 word1 word2")
    assert is_kept(own_daemon, path)
    link.mend()
    tab.page.reload()
    expect_whole(tab)
    wait_for(lambda: not is_kept(own_daemon, path))
    tab.page.reload()
    expect_whole(tab)
    assert tab.ask("More", "Yes")["input"][1] == {"role": "assistant", "content": ANSWER}


def test_a_tab_that_died_without_storing_its_text_gets_all_of_it_again(tab, link):
    begin(tab, link)
    tab.page.evaluate("() => { Storage.prototype.setItem = () => {}; }")
    link.mend()
    tab.page.reload()
    expect_whole(tab)


def test_an_answer_goes_on_after_a_connection_that_was_cut_in_mid_event(tab, link):
    begin(tab, link)
    link.cut()
    expect_reconnecting(tab)
    link.mend()
    expect_whole(tab)
    assert link.num_deltas == len(ANSWER)


def test_a_silent_connection_is_replaced_as_soon_as_the_laptop_wakes(tab, link):
    tab.page.clock.install()
    tab.page.reload()
    begin(tab, link)
    link.mend()
    now = tab.page.evaluate("Date.now()") / 1000
    tab.page.clock.pause_at(now + 5)
    tab.page.clock.set_system_time(now + 3600)
    with tab.page.expect_request(lambda request: "starting_after" in request.url):
        for _ in range(5):
            tab.page.clock.run_for(1000)
    tab.page.clock.resume()
    expect_whole(tab)


def test_only_the_daemons_own_404_ends_an_answer_and_its_text_stays(tab, link, own_daemon):
    path = begin(tab, link)
    own_daemon.send(path, method="DELETE").close()
    tab.page.route("**/resp_*", lambda route: route.fulfill(status=404, body="A proxy's own page"))
    tab.page.reload()
    expect_reconnecting(tab)
    tab.page.unroute("**/resp_*")
    expect(tab(".notice")).to_have_text("Cut off. The daemon no longer has this answer.")
    expect(tab(".answer")).to_contain_text("word0")
    tab.wait_for_end()


def test_an_answer_waits_for_a_key_without_trying_the_wrong_one_again(tab, link):
    begin(tab, link)
    link.mend()
    tab.page.evaluate("sessionStorage.setItem('key', 'wrong')")
    tab.page.clock.install()
    tab.page.reload()
    expect(tab(".notice")).to_have_text("The API key is wrong. Reconnecting…")
    tab.page.clock.run_for(60_000)
    tab.give_key("secret")
    expect_whole(tab)
    assert sum("starting_after" in url for url in tab.requested) == 2


@pytest.mark.parametrize("button", ["#send", "#new"])
def test_a_response_is_cancelled_even_while_the_daemon_is_away(tab, link, own_daemon, button):
    path = begin(tab, link)
    link.cut()
    expect_reconnecting(tab)
    tab(button).click()
    tab.wait_for_end()
    tab.page.goto("about:blank")
    assert is_kept(own_daemon, path)
    link.mend()
    tab.page.goto(link.url)
    wait_for(lambda: not is_kept(own_daemon, path))
    expect(tab(".notice")).to_have_text(["Stopped."] if button == "#send" else [])


def test_stop_before_the_id_is_known_cancels_that_response_alone(tab, link, own_daemon):
    route = tab.send("First")
    tab("#send").click()
    path = begin(tab, link)
    with tab.page.expect_response("**/v1/responses") as started:
        tab.pass_on(route, "Unwanted")
    unwanted = f"/v1/responses/{started.value.json()['id']}"
    wait_for(lambda: not is_kept(own_daemon, unwanted))
    assert is_kept(own_daemon, path)
    link.mend()
    tab.page.reload()
    expect_whole(tab)
    expect(tab(".answer")).to_have_text(["", ANSWER])


def test_a_duplicated_tab_does_not_take_the_answer_from_the_other(tab, link, own_daemon):
    path = begin(tab, link)
    # Like a duplicated tab, one that the page opens begins with a copy of its storage.
    with tab.page.expect_popup() as opened:
        tab.page.evaluate("void open(location.href)")
    with contextlib.closing(opened.value) as twin:
        expect(twin.locator("#send")).to_have_text("Stop")
        twin.locator("#new").click()
        twin.wait_for_function("() => sessionStorage.getItem('unwanted-1') === '[]'")
    link.mend()
    tab.page.reload()
    expect_whole(tab)
    wait_for(lambda: not is_kept(own_daemon, path))


def test_without_locks_an_answer_is_followed_and_deleted_all_the_same(tab, link, own_daemon):
    tab.page.add_init_script("delete Navigator.prototype.locks")
    path = begin(tab, link)
    link.mend()
    tab.page.reload()
    expect_whole(tab)
    wait_for(lambda: not is_kept(own_daemon, path))


def test_a_turn_that_an_older_page_left_running_is_kept_as_cut_off(tab):
    turn = {"question": "Old", "reasoning": "", "answer": "Half", "runs": [], "ending": None}
    tab.page.add_init_script(f"sessionStorage.setItem('turns-1', '{json.dumps([turn])}')")
    tab.page.reload()
    expect(tab(".notice")).to_contain_text("Cut off. The connection broke")
    assert tab.ask("New", "Whole")["input"][1]["content"] == "Half"


def test_an_answer_goes_on_after_the_daemon_was_killed(tab, link, own_daemon):
    length = {"max_output_tokens": 400, "extra_body": {"ignore_eos": True}}
    options = {"model": "capitals", "input": "Go on", "temperature": 0} | length
    expected = own_daemon.client.responses.create(**options).output_text
    tab("#plain").check()
    route = tab.send("Go on")
    (verifier,) = processes(own_daemon, "verifier")
    freeze(verifier)
    tab.pass_on(route, max_output_tokens=400, ignore_eos=True)

    # A tiny model would finish before the kill could reach it, so it runs only in short turns.
    def take_turn():
        thaw(verifier)
        time.sleep(TURN_S)
        freeze(verifier)
        return link.num_deltas >= 5

    wait_for(take_turn)
    own_daemon.process.kill()
    own_daemon.process.wait()
    with contextlib.suppress(psutil.NoSuchProcess):
        verifier.kill()
    expect_reconnecting(tab)
    assert 0 < len(tab(".answer").inner_text()) < len(expected)
    own_daemon.__enter__()
    expect_whole(tab, expected)
    expect(tab(".notice.good")).to_contain_text("Carried through")
