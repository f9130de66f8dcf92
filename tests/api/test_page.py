"""The page at /, in Chromium and against real daemons."""

import base64
import contextlib
import io
import json
import random
import re
import string

import psutil
import pytest
from PIL import Image
from playwright.sync_api import expect

from sdcpd.api.page_files import PAGE_PATHS
from sdcpd.generated.pictures import picture
from sdcpd.generated.vocabulary import TEMPLATE
from tests.support.daemon import BY_LOOKUP, Daemon, user_says, wait_for
from tests.support.tiny_gguf import write_gguf

PHONE = {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True}
KEY = "sésame"

pytestmark = pytest.mark.slow


@pytest.fixture
def tab(open_tab, tiny_daemon):
    tab = open_tab(tiny_daemon)
    expect(tab("#model")).to_have_value("capitals")
    return tab


def name_models(daemon, *names):
    """Takes effect when the daemon next starts."""
    folder = daemon.log.parent
    for name in names:  # Names of one file would share one loaded model.
        if not (copy := folder / f"{name}.gguf").exists():
            copy.write_bytes((folder / "thinker.gguf").read_bytes())
    tables = (f'[[models]]\nname = "{name}"\nmodel = "{folder}/{name}.gguf"\n' for name in names)
    (folder / "sdcpd.toml").write_text("own_drafters = false\n" + "".join(tables))


@pytest.fixture(scope="module")
def own_daemon(tmp_path_factory):
    """It wants a key, its model thinks before it answers, and tests may harm it."""
    folder = tmp_path_factory.mktemp("page")
    write_gguf(
        folder / "thinker.gguf",
        template=TEMPLATE.replace("<|assistant|>", "<|assistant|><think>"),
        added=("<think>", "</think>"),
        alphabet=string.ascii_uppercase,
    )
    flags = ("--config", folder / "sdcpd.toml")
    daemon = Daemon(
        folder, None, flags=flags, api_keys=f"secret,{KEY}", models_dir=folder / "store"
    )
    name_models(daemon, "first", "second")
    with daemon:
        yield daemon


def verifier_of(daemon, model):
    (verifier,) = [each for each in daemon.instances("verifier") if each["serves"] == model]
    return psutil.Process(verifier["pid"])


@pytest.fixture
def own_tab(open_tab, own_daemon):
    tab = open_tab(own_daemon)
    tab.give_key(KEY)
    expect(tab("#instances")).to_contain_text("verifier")
    return tab


def test_the_files_of_the_page_need_no_key_and_allow_no_other_source(own_daemon):
    for path in PAGE_PATHS:
        headers = {"Authorization": "", "Accept": "text/html, */*"}
        with own_daemon.send(path, headers=headers) as response:
            assert response.status == 200
            policy = response.headers["Content-Security-Policy"]
            assert "default-src 'none'" in policy and "unsafe" not in policy


def test_the_view_moves_to_a_new_turn_and_to_an_error(tab):
    tab.ask("Fill the pane", "line\n\n" * 30)
    expect(tab("footer")).to_be_in_viewport()
    tab("#pane").evaluate("pane => pane.scrollTo(0, 0)")
    tab("#question").press_sequentially("One")
    tab("#question").press("Shift+Enter")
    expect(tab("#question")).to_have_value("One\n")
    route = tab.send("One\nTwo")
    expect(tab(".user").last).to_be_in_viewport(ratio=0.99)
    tab.pass_on(route, "Three")
    tab.wait_for_end()
    expect(tab("footer").last).to_be_in_viewport()

    too_long = "0123456789\n" * 400 + "?"
    tab.ask(too_long)
    expect(tab(".notice.bad")).to_contain_text("context of 2048 tokens. Shorten it")
    expect(tab(".notice.bad")).to_be_in_viewport(ratio=0.99)
    expect(tab("#question")).to_have_value(too_long)
    # The refused question must not spoil the next one.
    asked = [message["content"] for message in tab.ask("Shorter", "Yes")["input"]]
    assert asked[2:] == ["One\nTwo", "Three", "Shorter"]


def test_a_growing_answer_leaves_alone_a_reader_who_has_gone_back(tab):
    tab.begin("line\n\n" * 60, num_characters=200)
    expect(tab(".answer p").nth(25)).to_be_attached()
    expect(tab(".answer p").last).to_be_in_viewport()
    tab("#pane").evaluate("pane => pane.scrollTo(0, 0)")
    expect(tab(".user")).to_be_in_viewport()
    tab.allow_text()
    tab.wait_for_end()
    expect(tab("footer")).not_to_be_in_viewport()
    expect(tab(".user")).to_be_in_viewport()


CODE = 'if a < b:\n    print("<b>&amp;")'
MARKDOWN = (
    f"## Steps\n\n3. **Copy** it\n4. Run `it`\n\n```python\n{CODE}\n```\n\n"
    "| a | b |\n|---|--:|\n| 1 | 2 |\n\n"
    "- [x] See [the docs][d]\n\nOne\n\nTwo\n\n[d]: https://a.test/"
)


def test_markdown_is_rendered_and_can_be_copied(tab):
    tab.ask("Code and a list, please", MARKDOWN)
    expect(tab(".answer h2")).to_have_text("Steps")
    expect(tab(".answer ol li")).to_have_text(["3. Copy it", "4. Run it"])
    expect(tab(".answer td")).to_have_text(["1", "2"])
    expect(tab(".answer ul")).to_have_text("• ☑ See the docs")
    expect(tab(".answer li a")).to_have_attribute("href", "https://a.test/")
    expect(tab(".code-bar span")).to_have_text("python")
    tab(".code .copy").click()
    wait_for(lambda: tab.clipboard() == CODE)
    # Over plain HTTP from another machine, a browser has no such method.
    tab.page.evaluate("navigator.clipboard.writeText = undefined")
    tab("footer .copy").click()
    wait_for(lambda: tab.clipboard() == MARKDOWN)


# Each of these must be shown just as it is written.
TEXTS = [
    "2*3*4 = 24 and x**2 + y**2",
    "(a+b)*(c+d)*e and 2**-1 * 3**-2",
    "长*宽*高",
    "5~10 and 20~30, ~5 to ~10, ~/a and ~/b",
    "__init__, __FILE__ and _a_b_",
    "COUNT(*) + COUNT(*)",
    "int (*cmp)(const void*, const void*)",
    "f(**kw) takes char**, ok",
    "(.*)x(.*) and '*' or '*'",
    "src/**/*.py, *.c,*.h and **/tmp/**",
    "-*- coding: utf-8 -*-",
    r"\\server\share\*.txt and C:\_old\.git",
    r"\(x^* + y^*\), \[\mathbf{a}_1 + \mathbf{b}_{2}\], \{5\%\} \\",
    "a < b > c, <br>, <T>, <std::vector> and Al <al@a.test>",
    "&amp; &lt; &copy; &#65; &#x42;",
    "handlers[0](event) and a[i][j]",
]
BLOCKS = [
    "3. three\n2. two\n2. two again",
    "007) Bond",
    "123\n+ 456",
    "- 5\n- 7",
    "x\n=\n5",
    "So:\n$$\na\n- \\frac{b}{c}\n$$",
    "\\[\na\n* \\beta\n\\]",
    ">>> print(1)",
    ">= 5",
    "> 5 is too many",
    "* * * * * job",
    "[1]: Smith",
    "[2]: https://a.test/unused",
    "| event | p |\n|---|---|\n| P(A|B) | 0.5 |",
    "def f():\n    return 1",
    "ls \\\n  -l",
]
EMPHASIS = {
    "*one*": "<em>one</em>",
    "(_one_)": "(<em>one</em>)",
    "__two words__": "<strong>two words</strong>",
    "**2*3*4 = 24**": "<strong>2*3*4 = 24</strong>",
    "**very *much***": "<strong>very <em>much</em></strong>",
    "***both***": "<strong><em>both</em></strong>",
    "*args is *not* it": "*args is <em>not</em> it",
    "**yes**/**no**": "<strong>yes</strong>/<strong>no</strong>",
    "**N**ational": "<strong>N</strong>ational",
    "**`a*b`**:": "<strong><code>a*b</code></strong>:",
    "这是**重点**内容": "这是<strong>重点</strong>内容",
    "~~gone~~": "<del>gone</del>",
}
# Returns what a reader sees of each source, and the markup of its first block.
RENDER = """
async (sources) => {
  const { AnswerText } = await import("./answer_text.js");
  return sources.map((source) => {
    const text = new AnswerText();
    text.update(source, [], true);
    document.getElementById("turns").replaceChildren(text.root);
    return { shown: text.root.innerText, html: text.root.firstChild.innerHTML };
  });
}
"""


def without_spaces(text):
    return "".join(text.split())


def test_markdown_keeps_what_is_text_and_shows_real_emphasis(tab):
    def render(sources, form):
        return [each[form] for each in tab.page.evaluate(RENDER, list(sources))]

    assert render(TEXTS, "shown") == TEXTS
    assert [*map(without_spaces, render(BLOCKS, "shown"))] == [*map(without_spaces, BLOCKS)]
    assert render(["def f():\n    return  1"], "shown") == ["def f():\n    return  1"]
    assert render(EMPHASIS, "html") == list(EMPHASIS.values())

    # Wherever such texts stand, and whatever stands beside them, they come through in order.
    randomness = random.Random(0)
    frames = ["{}", "## {}", "- item {}", "1. a\n   {}\n   =", "> So {}", "| a |\n|---|\n| {} |"]
    frames += ["**see {} now**", "*see {} now*", "`code` {} **bold**"]
    mixes = [randomness.choices(TEXTS, k=4) for _ in range(200)]
    sources = [
        randomness.choice(["\n", "\n\n"]).join(randomness.choice(frames).format(t) for t in mix)
        for mix in mixes
    ]
    changed = [
        (source, shown)
        for mix, source, shown in zip(mixes, sources, render(sources, "shown"), strict=True)
        if not re.search(".*".join(map(re.escape, mix)), shown, re.DOTALL)
    ]
    assert not changed


def test_an_answer_can_be_seen_as_plain_text_while_it_grows_and_after_a_reload(tab):
    answer = "## Sum\n\n**So** 2*3*4 = 24"
    tab.begin(answer, num_characters=14)
    expect(tab(".answer strong")).to_have_text("So")
    tab("#plain").check()
    expect(tab(".answer")).to_contain_text("## Sum **So**")
    tab.allow_text()
    tab.wait_for_end()
    tab.page.reload()
    assert tab(".answer").inner_text() == answer
    tab("#plain").uncheck()
    expect(tab(".answer > *")).to_have_text(["Sum", "So 2*3*4 = 24"])


def test_the_figures_are_the_daemons_own_and_outlast_a_reload(tab):
    tab.allow_text(5)
    # The grammar leaves a choice, or else it would correct every draft.
    choices = {"guided_regex": "0123456789 01234[a-z5]{12}", "max_output_tokens": 40}
    tab.pass_on(tab.send("0123456789 " * 2), **choices, **BY_LOOKUP)
    expect(tab(".answer")).to_contain_text("0123")
    tab.page.wait_for_timeout(250)  # tokens that come together make only one point
    tab.allow_text()
    tab.wait_for_end()
    (turn,) = tab.page.evaluate("import('./conversation.js').then((turns) => turns.storedTurns())")
    timings = turn["timings"]
    assert 0 < timings["draft_n_accepted"] < timings["draft_n"]
    for _ in ("as it came", "as it was stored"):
        speed = float(tab("#speed").text_content())
        assert speed == pytest.approx(timings["predicted_per_second"], abs=0.06)
        percent = int(tab("#share").text_content().removesuffix("%"))
        assert abs(percent - 100 * timings["draft_n_accepted"] / timings["predicted_n"]) <= 0.5
        expect(tab("footer")).to_contain_text("{draft_n_accepted} of {draft_n} ".format(**timings))
        assert all(line.get_attribute("points") for line in tab("polyline").all())
        tab.page.reload()


def test_a_double_click_counts_once_and_typed_text_outlasts_a_reload(tab):
    tab("#question").fill("First")
    tab("#send").dblclick()
    expect(tab("#send")).to_have_text("Stop")
    tab.page.keyboard.type("Next")
    tab("#send").dblclick()
    expect(tab(".notice")).to_have_text(["Stopped."])
    expect(tab(".user")).to_have_text(["First"])
    tab.page.reload()
    expect(tab("#question")).to_have_value("Next")


def test_a_message_that_does_not_fit_is_given_back_with_advice_that_can_be_followed(tab):
    too_long = "0123456789" * 300
    tab.ask(too_long)
    expect(tab(".notice")).to_contain_text("This message is too long for the model's context of")
    tab.page.keyboard.type("Short")
    expect(tab("#question")).to_have_value("Short")
    tab("#new").click()
    expect(tab("#question")).to_have_value("Short")


def test_a_chat_that_outgrows_the_context_goes_on_and_says_what_the_model_did_not_see(tab):
    tab.ask("0123456789" * 120, "One")
    expect(tab(".notice")).to_have_count(0)
    tab.ask("9876543210" * 120, "Two")
    tab.page.reload()
    expect(tab(".answer")).to_have_text(["One", "Two"])
    expect(tab(".notice")).to_contain_text("the model did not see the oldest 2 messages.")


def test_tokens_are_coloured_by_origin_until_that_is_switched_off(tab):
    text = "- **Alpha** beta gamma delta\n- epsilon zeta eta theta iota kappa lambda\n" * 4
    tab.ask(text, text, **BY_LOOKUP)
    coloured = tab(".answer li .lookup").first
    expect(coloured).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    assert float(tab("#speed").text_content()) >= 0
    expect(tab("#tiers")).to_contain_text("disk")
    tab("#colours").uncheck()
    expect(coloured).to_have_css("background-color", "rgba(0, 0, 0, 0)")
    tab.page.reload()
    expect(coloured).to_have_css("background-color", "rgba(0, 0, 0, 0)")


# Returns the answer's element after growing it `step` characters at a time, and how many
# characters were parsed on the way. The text between each « and » comes from a draft.
GROW = """
async ([marked, step]) => {
  const { AnswerText } = await import("./answer_text.js");
  const { Lexer } = await import("./vendor/marked.esm.js");
  let source = "", numParsed = 0;
  const runs = marked.split(/[«»]/).map((part, index) => {
    source += part;
    return [source.length, index % 2 ? "draft" : "verifier"];
  });
  const lex = Lexer.prototype.lex;
  Lexer.prototype.lex = function (text) {
    numParsed += text.length;
    return lex.call(this, text);
  };
  const text = new AnswerText();
  for (let end = step; end < source.length; end += step) text.update(source.slice(0, end), runs);
  text.update(source, runs);
  Lexer.prototype.lex = lex;
  const drafted = Array.from(text.root.querySelectorAll(".draft"), (span) => span.textContent);
  return { html: text.root.innerHTML, drafted, numParsed };
}
"""


def test_a_growing_answer_is_parsed_in_linear_time_and_as_if_it_came_whole(tab):
    part = (
        "Title\n===\n\nA «b»old **«bo»ld** &copy; «word» \\*\n\n"
        "1. «one»\n\n2. two\n   - «in»ner\n\n"
        "```js\njs\n\n«j»s\n```\n\n> quoted\n> «more»\n\n| a |\n|---|\n| «a» |\n\n"
    )
    whole = tab.page.evaluate(GROW, [part, len(part)])
    assert whole["drafted"] == re.findall("«(.*?)»", part)
    assert tab.page.evaluate(GROW, [part, 1])["html"] == whole["html"]
    short, long = (tab.page.evaluate(GROW, [part * count, 23]) for count in (4, 32))
    assert long["html"] == whole["html"] * 32
    assert long["numParsed"] < 12 * short["numParsed"]


def test_what_users_and_models_write_stays_text(tab):
    html = (
        "<script>document.title = 'x'</script> <img src=/x onerror=\"document.title = 'x'\"> "
        "<style>* { display: none }</style> <form><input name=a></form> <p style=color:red id=ask>"
    )
    not_links = "[run](javascript:void(0)) [here](/cache)"
    links = f"{not_links} ![picture]({tab.url}/x.png)"
    tab.ask(html, f'{html}\n\n{links}\n\n```"><b class=user>\ncode\n```')
    for _ in ("as it came", "as it was stored"):
        expect(tab(".user")).to_have_text(html)
        expect(tab(".answer p")).to_have_text([html, f"{not_links} picture"])
        expect(tab(".answer a")).to_have_text(["picture"])
        expect(tab(".answer a")).to_have_attribute("rel", "noopener noreferrer")
        markup = "#turns :is(script, img, style, form, input, b, [style], [id])"
        assert not tab(markup).count() and tab.page.title() == "sdcpd"
        tab.page.reload()
    assert tab.page.evaluate(GROW, [">" * 20_000 + " deep", 30_000])["html"].count("deep") == 1


def test_reasoning_shows_while_it_runs_and_then_folds_away(own_tab):
    tab = own_tab
    tab.allow_text(5)
    tab.pass_on(tab.send("Think"), "Done", thinking_budget=100)
    expect(tab("summary")).to_have_text("Thinking…")
    expect(tab(".thought")).to_be_visible()
    tab.allow_text()
    tab.wait_for_end()
    expect(tab(".answer")).to_have_text("Done")
    expect(tab(".thought")).to_be_hidden()
    tab("summary").click()
    expect(tab(".thought")).to_be_visible()
    expect(tab(".thought")).to_have_text(re.compile("[A-Z]{10}"))


def test_stop_during_reasoning_leaves_the_box_empty(own_tab):
    tab = own_tab
    tab.allow_text(5)
    tab.pass_on(tab.send("Think"), "Done", thinking_budget=20)
    expect(tab("summary")).to_have_text("Thinking…")
    tab("#send").click()
    tab.page.keyboard.type("Next")
    expect(tab("#question")).to_have_value("Next")


def test_with_several_models_the_page_says_which_one_does_what(own_tab, open_tab, own_daemon):
    tab = own_tab
    tab("#model").select_option("second")
    tab.ask("Hi", "Hello", thinking_budget=3)
    tab("#model").select_option("first")
    route = tab.send("Again")
    process = verifier_of(own_daemon, "first")
    process.suspend()
    try:
        tab.pass_on(route, "Hello", thinking_budget=3)
        wait_for(lambda: own_daemon.status()["sessions"]["active"])
        own_daemon.client.completions.create(model="second", prompt="Hi", max_tokens=1)
        expect(tab("#health")).to_contain_text("1 active")
        busy = re.compile(r"first.*1 active, 0 queued, \d+ MiB")
        expect(tab("#models tr")).to_contain_text([busy, "second0 active"])
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):  # the daemon kills a frozen one
            process.resume()
    expect(tab("footer .model")).to_have_text(["second", "first"])
    new_tab = open_tab(own_daemon)
    new_tab.give_key(KEY)
    expect(new_tab("#model")).to_have_value("first")


def test_a_models_problem_and_caveats_are_shown_as_text(tab, tiny_daemon):
    (model,) = tiny_daemon.status()["models"]
    model |= {"state": "failing", "problem": "The <b>file</b> changed.", "caveats": ["No cache."]}
    tab.amend("/status", lambda status: status | {"models": [model], "default_model": "capitals"})
    tab.page.reload()
    expect(tab("#health")).to_contain_text("capitals is failing")
    expect(tab("#models")).to_contain_text("capitals (default)")
    expect(tab("#models small[class]")).to_have_text([model["problem"], "No cache."])


def test_a_tab_without_a_key_is_refused_only_once(open_tab, own_daemon):
    tab = open_tab(own_daemon)
    tab.page.clock.install()
    tab.page.reload()
    expect(tab("#key")).to_be_visible()
    tab.requested.clear()
    tab.page.clock.run_for(60_000)
    # Requests are reported in order, so any poll would come before this one.
    with tab.page.expect_request("**/v1/models"):
        tab.page.evaluate("void fetch('v1/models', {})")
    assert tab.requested == [f"{tab.url}/v1/models"]


def test_a_key_with_curly_quotes_is_called_wrong_and_asked_for_again(open_tab, own_daemon):
    tab = open_tab(own_daemon)
    expect(tab("#key-problem")).to_have_text("This daemon needs an API key.")
    tab.give_key("“secret”")
    expect(tab("#key-problem")).to_contain_text("key is wrong")
    tab.page.reload()
    expect(tab("#key-problem")).to_contain_text("key is wrong")
    expect(tab("#key")).to_be_focused()
    tab.give_key(" secret ")
    expect(tab("#key")).to_be_hidden()
    expect(tab("#question")).to_be_focused()
    tab.page.reload()
    expect(tab("#instances")).to_contain_text("verifier")


def test_an_answer_that_outlived_a_crash_says_so(own_tab, own_daemon):
    tab = own_tab
    own_daemon.wait_until_whole()
    route = tab.send("Hi")
    verifier = verifier_of(own_daemon, "first")
    verifier.suspend()  # or the answer would be over before the crash
    tab.pass_on(route, "Whole", thinking_budget=3)
    wait_for(lambda: own_daemon.status()["sessions"]["active"])
    with contextlib.suppress(psutil.NoSuchProcess):  # the daemon kills a frozen one too
        verifier.kill()
    tab.wait_for_end()
    expect(tab(".answer")).to_have_text("Whole")
    expect(tab(".notice")).to_contain_text("Carried through a restart")
    tab.ask("Again", "Calm", thinking_budget=3)
    expect(tab(".notice")).to_have_count(1)


def test_instances_go_grey_without_the_daemon_and_the_picker_follows_a_restart(own_tab, own_daemon):
    tab = own_tab

    def expect_grey():
        expect(tab("#health")).to_have_text("The daemon does not answer.")
        expect(tab("#instances .unknown")).not_to_have_count(0)
        expect(tab("#instances .good")).to_have_count(0)

    tab("#model").select_option("second")
    process = psutil.Process(own_daemon.process.pid)
    process.suspend()
    try:
        expect_grey()
    finally:
        process.resume()
    expect(tab("#instances .good")).not_to_have_count(0)

    own_daemon.stop()
    try:
        expect_grey()
        tab.ask("Anyone?")
        expect(tab(".notice")).to_have_text("The daemon does not answer.")
    finally:
        name_models(own_daemon, "third", "second")
        own_daemon.__enter__()
    expect(tab("#model option")).to_have_text(["third", "second"])
    expect(tab("#model")).to_have_value("second")
    expect(tab("#instances .unknown")).to_have_count(0)


def test_only_chat_models_are_offered(tab):
    others = [{"id": kind, "kind": kind} for kind in ("embedding", "chat", "reranker")]
    others += [{"id": name} for name in ("maker/one", "maker/two", "rival/two")]
    tab.amend("/v1/models", lambda models: {"data": [*models["data"], *others]})
    tab.page.reload()
    labels = ["capitals", "chat", "one", "maker/two", "rival/two"]
    expect(tab("#model option")).to_have_text(labels)


def test_a_turn_that_waits_for_its_model_says_so(tab, tiny_daemon):
    (model,) = tiny_daemon.status()["models"]
    # A tiny model loads between two looks at the status, so the report is amended instead.
    changes = {"status": "loading"}
    tab.amend("/status", lambda status: status | changes)
    route = tab.send("Hi")
    expect(tab(".notice")).to_have_text("Waiting for the model to load…")
    changes = {"models": [model | {"name": "another", "state": "recovering"}]}
    expect(tab("#health")).to_contain_text("another is recovering")
    expect(tab(".notice")).to_have_text("Waiting for the first token…")
    changes = {"models": [model | {"state": "loading"}]}
    expect(tab(".notice")).to_have_text("Waiting for the model to load…")
    tab.pass_on(route, "Hello")
    tab.wait_for_end()
    expect(tab(".notice")).to_have_count(0)


def test_an_answer_that_did_not_end_by_itself_says_why_even_after_a_reload(tab):
    def begin():
        tab.begin("0123456789" * 3, num_characters=5)
        expect(tab(".answer").last).to_contain_text("0123")

    tab.ask("Hi", max_output_tokens=3)
    begin()
    tab("#send").click()
    begin()
    failed = {"model": "capitals", "status": "failed", "error": {"message": "No memory."}}
    event = {"type": "response.failed", "sequence_number": 99, "response": failed}
    tab.page.evaluate("text => endWith(text)", f": waiting\n\ndata: {json.dumps(event)}\n\n")
    tab.wait_for_end()
    tab.page.reload()
    notices = ["Cut off at the length limit", "Stopped.", "Cut off. No memory."]
    expect(tab(".notice")).to_contain_text(notices)
    expect(tab(".answer").nth(2)).to_contain_text("0123")


def test_a_reload_keeps_the_conversation_and_new_chat_clears_it(tab):
    tab.ask("First", "**One**")
    tab.page.reload()
    expect(tab(".answer strong")).to_have_text("One")
    past = [*user_says("First"), {"role": "assistant", "content": "**One**"}]
    assert tab.ask("Second", "Two")["input"] == [*past, *user_says("Second")]

    tab.begin("Never seen", num_characters=0)
    tab("#new").click()
    expect(tab(".turn")).to_have_count(0)
    expect(tab("#question")).to_be_focused()
    expect(tab("#question")).to_have_value("")
    tab.page.reload()
    expect(tab("#hint")).to_be_visible()
    assert tab.ask("Third", "Three")["input"] == user_says("Third")


PAD_STORED_TURN = """
async (length) => {
  const { storedTurns, storeTurns } = await import("./conversation.js");
  const turns = storedTurns();
  turns[0].reasoning = "x".repeat(length - JSON.stringify(turns).length);
  // The page stores its own turns as it goes away, so this has to come after that.
  for (const name of ["pagehide", "visibilitychange"]) {
    window.addEventListener(name, () => storeTurns(turns));
  }
}
"""


def test_the_oldest_turns_are_not_stored_beyond_the_limit(tab):
    tab.ask("Old", "Answer")
    # Laying out a million characters takes seconds, so the bulk goes where it stays folded away.
    tab.page.evaluate(PAD_STORED_TURN, 999_900)
    tab.page.reload()
    expect(tab(".user")).to_have_text("Old")
    tab.ask("New", "Answer")
    expect(tab("#unsaved")).to_contain_text("the first turn: this tab stores at most 1,000,000")
    tab.page.reload()
    expect(tab(".user")).to_have_text(["New"])


RED, GREEN, BLUE = (picture(seed=seed) for seed in range(3))
# Returns what a drag of one file carries.
DRAGGED = """
([name, type, base64]) => {
  const dragged = new DataTransfer();
  const bytes = Uint8Array.from(atob(base64), (c) => c.charCodeAt(0));
  dragged.items.add(new File([bytes], name, { type }));
  return dragged;
}
"""
COPY_PICTURE = """
async (base64) => {
  const bytes = Uint8Array.from(atob(base64), (c) => c.charCodeAt(0));
  const type = "image/png";
  await navigator.clipboard.write([new ClipboardItem({ [type]: new Blob([bytes], { type }) })]);
}
"""
# Leaves about so many characters free in the tab's storage.
FILL_STORAGE = """
(room) => {
  sessionStorage.setItem("room", "x".repeat(room));
  for (let size = 2 ** 23; size; size >>= 1) {
    try { sessionStorage.setItem(`filler-${size}`, "x".repeat(size)); } catch {}
  }
  sessionStorage.removeItem("room");
}
"""


@pytest.fixture
def seeing_tab(open_tab, seeing_daemon):
    tab = open_tab(seeing_daemon)
    expect(tab("#model")).to_have_value("sighted")
    return tab


def file_of(image, kind="PNG"):
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


def noise(side, seed=0):
    """A PNG file of about three bytes a pixel."""
    return file_of(Image.frombytes("RGB", (side, side), random.Random(seed).randbytes(3 * side**2)))


def image_part(png):
    url = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return {"type": "input_image", "image_url": url}


def pictures_in(message):
    urls = [part["image_url"] for part in message["content"] if "image_url" in part]
    return [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]


def drop(tab, name, media_type, data):
    dragged = tab.page.evaluate_handle(DRAGGED, [name, media_type, base64.b64encode(data).decode()])
    tab("#pane").dispatch_event("dragover", {"dataTransfer": dragged})
    expect(tab("#box")).to_have_class("target")
    tab("#pane").dispatch_event("drop", {"dataTransfer": dragged})


def test_pictures_are_chosen_pasted_dropped_and_removed_and_reach_the_model(
    seeing_tab, seeing_daemon
):
    tab = seeing_tab
    tab.choose({"red.png": RED, "green.png": GREEN})
    tab.page.evaluate(COPY_PICTURE, base64.b64encode(BLUE).decode())
    tab("#question").press("ControlOrMeta+v")
    expect(tab("#tray img")).to_have_count(3)
    drop(tab, "old.bmp", "image/bmp", file_of(Image.new("RGB", (40, 30)), "BMP"))
    expect(tab("#attached")).to_have_text("Attached: red.png, green.png, image.png, old.bmp")
    tab.page.get_by_role("button", name="Remove green.png").press("Enter")
    expect(tab.page.get_by_role("button", name="Remove image.png")).to_be_focused()
    (first,) = tab.ask("", max_output_tokens=12)["input"]
    _, pasted, converted = pictures_in(first)
    assert first["content"][0] == image_part(RED) and len(first["content"]) == 3
    assert pasted.convert("RGB").tobytes() == Image.open(io.BytesIO(BLUE)).tobytes()
    assert (converted.format, converted.size) == ("JPEG", (40, 30))
    options = {"model": "sighted", "max_output_tokens": 12, "temperature": 0}
    expected = seeing_daemon.client.responses.create(input=[first], **options).output_text
    expect(tab(".answer")).to_have_text(expected)
    expect(tab("#tray img")).to_have_count(0)
    expect(tab("#unseen")).to_be_empty()

    tab.choose({"green.png": GREEN})
    expect(tab("#tray img")).to_have_count(1)
    tab.page.reload()
    expect(tab(".turn").get_by_role("img", name="red.png")).to_have_js_property("naturalWidth", 96)
    earlier, _, newest = tab.ask("And this?", "Green")["input"]
    assert earlier == first
    assert newest["content"] == [image_part(GREEN), {"type": "input_text", "text": "And this?"}]


def test_a_message_waits_for_the_picture_that_is_being_read(seeing_tab):
    tab = seeing_tab
    tab.page.evaluate("""() => {
      const decode = createImageBitmap;
      const allowed = new Promise((resolve) => { window.allowReading = resolve; });
      window.createImageBitmap = (file) => allowed.then(() => decode(file));
    }""")
    tab.choose({"red.png": RED})
    tab("#question").fill("What?")
    for _ in range(2):
        tab("#question").press("Enter")
    tab.page.evaluate("allowReading()")
    (message,) = tab.next_request().request.post_data_json["input"]
    assert message["content"][0] == image_part(RED)
    expect(tab(".turn")).to_have_count(1)


def test_a_bad_picture_is_named_and_given_back_and_the_chat_goes_on(seeing_tab):
    tab = seeing_tab
    tab.choose({"notes.png": b"Only text", "red.png": RED})
    expect(tab("#refused")).to_contain_text("notes.png is damaged, or is not a PNG")
    tab.ask("First", "One")
    expect(tab("#refused")).to_be_empty()
    # The browser reads this, and the daemon does not.
    tab.choose({"wide.png": file_of(Image.new("1", (66_000, 1))), "green.png": GREEN})
    tab.ask("Second")
    expect(tab(".notice.bad")).to_contain_text(
        "wide.png cannot be used. The picture has 66,000 x 1"
    )
    expect(tab("#question")).to_have_value("Second")
    tab.page.get_by_role("button", name="Remove wide.png").click()
    first, _, second = tab.ask("Second", "Two")["input"]
    assert [first["content"][:-1], second["content"][:-1]] == [
        [image_part(RED)],
        [image_part(GREEN)],
    ]
    expect(tab(".answer").last).to_have_text("Two")
    tab.choose({"blue.png": BLUE})
    tab.send("Third").fulfill(status=413, body="A proxy's own page")
    expect(tab(".notice.bad").last).to_contain_text("more than the server takes in one request")
    tab("#new").click()
    expect(tab("#attached")).to_have_text("Attached: blue.png")


def test_the_page_says_when_the_chosen_model_does_not_see(seeing_tab):
    tab = seeing_tab
    tab("#model").select_option("blind")
    expect(tab("#unseen")).to_be_empty()
    tab.choose({"red.png": RED})
    expect(tab("#unseen")).to_contain_text(
        "not see pictures. Choose one that does, such as sighted"
    )
    tab.ask("What?")
    expect(tab(".notice.bad")).to_contain_text("is not supported")
    tab("#model").select_option("sighted")
    expect(tab("#unseen")).to_be_empty()
    assert pictures_in(tab.ask("What?", "Red")["input"][0])
    tab("#model").select_option("blind")
    expect(tab("#unseen")).not_to_be_empty()
    tab("#new").click()
    expect(tab("#unseen")).to_be_empty()


def test_a_large_picture_is_stored_as_a_copy_and_no_picture_crowds_out_a_text(seeing_tab):
    tab = seeing_tab
    large = file_of(
        Image.open(io.BytesIO(noise(400))).resize((3200, 400), Image.Resampling.NEAREST)
    )
    tab.choose({"large.png": large})
    assert tab.ask("First", "One")["input"][0]["content"][0] == image_part(large)
    tab.page.reload()
    (copy,) = pictures_in(tab.ask("Second", "Two")["input"][0])
    assert (copy.format, copy.size) == ("JPEG", (1600, 200))

    tab.page.evaluate(FILL_STORAGE, 1000)
    long_draft = "word " * 2000
    tab("#question").fill(long_draft)
    tab.choose({"red.png": RED})
    expect(tab("#unsaved")).to_contain_text("A reload will lose 1 picture,")
    tab.page.reload()
    expect(tab("#question")).to_have_value(long_draft)
    expect(tab(".answer")).to_have_text(["One", "Two"])
    expect(tab(".lost")).to_have_text("large.png was lost in a reload.")
    first, *_, newest = tab.ask("Third", "Three")["input"]
    assert "A picture was here" in first["content"][0]["text"]
    assert newest["content"][0] == image_part(RED)


def test_it_fits_a_phone(browser, open_tab, tiny_daemon):
    tab = open_tab(tiny_daemon, browser.new_context(**PHONE))
    name = "Qwen3.5-35B-A3B-Instruct-2507-abliterated-GGUF:UD-Q4_K_XL"
    tab.amend("/v1/models", lambda models: {"data": [*models["data"], {"id": name}]})
    tab.page.reload()
    picker = tab("#model")
    picker.select_option("capitals")
    one_line = picker.bounding_box()["height"]
    picker.select_option(name)
    assert picker.bounding_box()["height"] > one_line
    picker.select_option("capitals")
    wide = "0123456789" * 8
    tab.ask(wide, f"{wide}\n\n```\n{wide}\n```\n\n| {wide} |\n|---|\n")
    tab.choose({f"{wide}{number}.png": RED for number in range(6)})
    expect(tab("#tray img")).to_have_count(6)
    for control in (
        "#model",
        "#new",
        "#attach",
        "#question",
        "#send",
        "#plain",
        "#colours",
        "footer",
    ):
        expect(tab(control)).to_be_in_viewport(ratio=0.99)
    for part in ("html", "#pane"):
        assert tab(part).evaluate("part => part.scrollWidth") <= PHONE["viewport"]["width"]
    expect(tab("#instances")).to_be_hidden()
    tab("#show-panel").tap()
    expect(tab("#instances")).to_be_in_viewport(ratio=0.99)
    tab("#new").tap()
    expect(tab("#instances")).to_be_hidden()
