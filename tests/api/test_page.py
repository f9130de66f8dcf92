"""The page at /, in Chromium and against real daemons."""

import contextlib
import json
import re
import shutil
import string

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from sdcpd.api.page_files import PAGE_PATHS
from tests.support.daemon import BY_LOOKUP, Daemon, user_says, wait_for
from tests.support.tiny_checkpoint import TEMPLATE
from tests.support.tiny_gguf import write_gguf

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
WAIT_MS = 60_000
DESKTOP = {"viewport": {"width": 1000, "height": 600}}
PHONE = {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True}
KEY = "sésame"

# A tiny model is done before a test could act in mid-answer. This stands for a slow network: it
# passes on the daemon's own events, until they have brought as many characters as the test allows.
VALVE = """
(() => {
  const realFetch = window.fetch;
  let numAllowed = Infinity, wake = () => {};
  window.allowText = (count) => { numAllowed = count; wake(); };
  window.fetch = async (path, options) => {
    const response = await realFetch(path, options);
    if (!options.body || !response.ok || numAllowed === Infinity) return response;
    const events = (await response.text()).split(/(?<=\\n\\n)/);
    return new Response(new ReadableStream({
      start(stream) {
        options.signal.onabort = () => stream.error(options.signal.reason);
        window.endWith = (text) => { events.splice(0, Infinity, text); allowText(Infinity); };
      },
      async pull(stream) {
        while (numAllowed <= 0) await new Promise((resolve) => { wake = resolve; });
        if (options.signal.aborted) return;
        if (!events.length) return stream.close();
        numAllowed -= JSON.parse(events[0].match(/content": (".*?")/)?.[1] ?? '""').length;
        stream.enqueue(new TextEncoder().encode(events.shift()));
      },
    }));
  };
})();
"""

pytestmark = pytest.mark.slow


class Tab:
    """The page in a tab of its own, which is as far as its storage reaches."""

    def __init__(self, context, daemon):
        self.page = context.new_page()
        self.page.set_default_timeout(WAIT_MS)
        self.url = daemon.url
        self.requested, self.errors = [], []
        self._held = []
        self.page.on("request", lambda request: self.requested.append(request.url))
        self.page.on("pageerror", lambda error: self.errors.append(error))
        self.page.on("console", self._note_refusal)
        self.page.add_init_script(VALVE)
        self.page.route("**/chat/completions", lambda route: self._held.append(route))
        self.page.goto(daemon.url)

    def _note_refusal(self, message):
        if re.search("Content Security Policy|Trusted", message.text):
            self.errors.append(message.text)

    def __call__(self, selector):
        return self.page.locator(selector)

    def send(self, question):
        """Returns the request, which goes no further until it is given to `pass_on`."""
        self("#question").fill(question)
        self("#send").click()
        # Playwright runs our handlers only while it is being called.
        wait_for(lambda: self.page.title() and self._held)
        return self._held.pop()

    def pass_on(self, route, answer=None, **fields):
        """With an `answer`, a grammar makes the model write just that."""
        usual = {"guided_choice": [answer]} if answer else {"max_tokens": 5}
        body = route.request.post_data_json | {"temperature": 0} | usual | fields
        route.continue_(post_data=json.dumps(body))

    def ask(self, question, answer=None, **fields):
        """Returns the body that the page sent, once the turn has ended."""
        route = self.send(question)
        body = route.request.post_data_json
        self.pass_on(route, answer, **fields)
        self.wait_for_end()
        return body

    def begin(self, answer, num_characters):
        """The answer is held once about so many characters have come."""
        self.allow_text(num_characters)
        self.pass_on(self.send("Go on"), answer)

    def allow_text(self, count=float("inf")):
        self.page.evaluate("count => allowText(count)", count)

    def wait_for_end(self):
        expect(self("#send")).to_have_text("Send")

    def give_key(self, key):
        self("#key").fill(key)
        self("#key").press("Enter")

    def amend(self, path, change):
        """Changes what the daemon reports at `path`."""

        def answer(route):
            route.fulfill(json=change(route.fetch().json()))

        self.page.route(self.url + path, answer)

    def clipboard(self):
        return self.page.evaluate("navigator.clipboard.readText()")


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("needs Chromium on PATH")
    expect.set_options(timeout=WAIT_MS)
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture(scope="module")
def desktop(browser):
    return browser.new_context(permissions=["clipboard-read", "clipboard-write"], **DESKTOP)


@pytest.fixture
def open_tab(desktop):
    """Whatever the test, the page may neither throw, break its policy, nor ask another host."""
    tabs = []

    def opened(daemon, context=desktop):
        tabs.append(Tab(context, daemon))
        return tabs[-1]

    yield opened
    for tab in tabs:
        tab.page.unroute_all(behavior="ignoreErrors")
        tab.page.close()
        assert not tab.errors
        known = {*PAGE_PATHS, "/status", "/v1/models", "/v1/chat/completions"}
        assert {url.removeprefix(tab.url) for url in tab.requested} <= known


@pytest.fixture
def tab(open_tab, tiny_daemon):
    tab = open_tab(tiny_daemon)
    expect(tab("#model")).to_have_value("capitals")
    return tab


def name_models(daemon, *names):
    """Takes effect when the daemon next starts."""
    folder = daemon.log.parent
    tables = (f'[[models]]\nname = "{name}"\nmodel = "{folder}/thinker.gguf"\n' for name in names)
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


@pytest.fixture
def own_tab(open_tab, own_daemon):
    tab = open_tab(own_daemon)
    tab.give_key(KEY)
    expect(tab("#instances")).to_contain_text("verifier")
    return tab


def test_the_files_of_the_page_need_no_key_and_allow_no_other_source(own_daemon):
    for path in PAGE_PATHS:
        with own_daemon.send(path, headers={"Authorization": ""}) as response:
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
    expect(tab(".notice.bad")).to_contain_text("context")
    expect(tab(".notice.bad")).to_be_in_viewport(ratio=0.99)
    expect(tab("#question")).to_have_value(too_long)
    # The refused question must not spoil the next one.
    asked = [message["content"] for message in tab.ask("Shorter", "Yes")["messages"]]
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
    expect(tab(".answer ol[start='3'] li")).to_have_text(["Copy it", "Run it"])
    expect(tab(".answer td")).to_have_text(["1", "2"])
    expect(tab(".answer ul")).to_have_text("☑ See the docs")
    expect(tab(".answer a")).to_have_attribute("href", "https://a.test/")
    expect(tab(".code-bar span")).to_have_text("python")
    tab(".code .copy").click()
    wait_for(lambda: tab.clipboard() == CODE)
    # Over plain HTTP from another machine, a browser has no such method.
    tab.page.evaluate("navigator.clipboard.writeText = undefined")
    tab("footer .copy").click()
    wait_for(lambda: tab.clipboard() == MARKDOWN)


def test_tokens_are_coloured_by_origin_until_that_is_switched_off(tab):
    text = "- **Alpha** beta gamma delta\n- epsilon zeta eta theta iota kappa lambda\n" * 4
    tab.ask("Hi", text, prediction={"type": "content", "content": text}, **BY_LOOKUP)
    coloured = tab(".answer li .lookup").first
    expect(coloured).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    assert float(tab("#speed").text_content()) >= 0
    assert all(line.get_attribute("points") for line in tab("polyline").all())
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
    links = f"[run](javascript:void(0)) [here](/cache) ![picture]({tab.url}/x.png)"
    tab.ask(html, f'{html}\n\n{links}\n\n```"><b class=user>\ncode\n```')
    for _ in ("as it came", "as it was stored"):
        expect(tab(".user")).to_have_text(html)
        expect(tab(".answer p")).to_have_text([html, "run here picture"])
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
    verifier = psutil.Process(own_daemon.instances("verifier")[0]["pid"])
    verifier.suspend()  # or the answer would be over before the crash
    tab.pass_on(route, "Whole", thinking_budget=3)
    wait_for(lambda: own_daemon.status()["sessions"]["active"])
    with contextlib.suppress(psutil.NoSuchProcess):  # the daemon kills a frozen one too
        verifier.kill()
    tab.wait_for_end()
    expect(tab(".answer")).to_have_text("Whole")
    expect(tab(".notice")).to_contain_text("Carried through a crash")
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


def test_a_turn_that_waits_for_its_model_says_so(tab):
    # A tiny model loads between two looks at the status, so the report is amended instead.
    changes = {"status": "loading"}
    tab.amend("/status", lambda status: status | changes)
    route = tab.send("Hi")
    expect(tab(".notice")).to_have_text("Waiting for the model to load…")
    changes = {"models": [{"name": "another", "kind": "chat", "state": "loading"}]}
    expect(tab(".notice")).to_have_text("Waiting for the first token…")
    changes = {"models": [{"name": "capitals", "kind": "chat", "state": "loading"}]}
    expect(tab(".notice")).to_have_text("Waiting for the model to load…")
    tab.pass_on(route, "Hello")
    tab.wait_for_end()
    expect(tab(".notice")).to_have_count(0)


def test_an_answer_that_did_not_end_by_itself_says_why_even_after_a_reload(tab):
    def begin():
        tab.begin("0123456789" * 3, num_characters=5)
        expect(tab(".answer").last).to_contain_text("0123")

    tab.ask("Hi", max_tokens=3)
    begin()
    tab("#send").click()
    begin()
    failure = ': loading\n\ndata: {"error": {"message": "No memory."}}\n\n'
    tab.page.evaluate("text => endWith(text)", failure)
    tab.wait_for_end()
    begin()
    tab.page.evaluate("endWith('data: {')")
    tab.wait_for_end()
    broke = "Cut off. The connection broke"
    notices = ["Cut off at the length limit", "Stopped.", "Cut off. No memory.", broke]
    expect(tab(".notice")).to_contain_text(notices)
    begin()
    tab.page.reload()
    expect(tab(".notice")).to_contain_text([*notices, broke])
    expect(tab(".answer").last).to_contain_text("0123")


def test_a_reload_keeps_the_conversation_and_new_chat_clears_it(tab):
    tab.ask("First", "**One**")
    tab.page.reload()
    expect(tab(".answer strong")).to_have_text("One")
    past = [*user_says("First"), {"role": "assistant", "content": "**One**"}]
    assert tab.ask("Second", "Two")["messages"] == [*past, *user_says("Second")]

    tab.begin("Never seen", num_characters=0)
    tab("#new").click()
    expect(tab(".turn")).to_have_count(0)
    expect(tab("#question")).to_be_focused()
    expect(tab("#question")).to_have_value("")
    tab.page.reload()
    expect(tab("#hint")).to_be_visible()
    assert tab.ask("Third", "Three")["messages"] == user_says("Third")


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


def test_it_fits_a_phone(browser, open_tab, tiny_daemon):
    tab = open_tab(tiny_daemon, browser.new_context(**PHONE))
    wide = "0123456789" * 8
    tab.ask(wide, f"{wide}\n\n```\n{wide}\n```\n\n| {wide} |\n|---|\n")
    for control in ("#model", "#new", "#question", "#send", "#colours", "footer"):
        expect(tab(control)).to_be_in_viewport(ratio=0.99)
    for part in ("html", "#pane"):
        assert tab(part).evaluate("part => part.scrollWidth") <= PHONE["viewport"]["width"]
    expect(tab("#instances")).to_be_hidden()
    tab("#show-panel").tap()
    expect(tab("#instances")).to_be_in_viewport(ratio=0.99)
    tab("#new").tap()
    expect(tab("#instances")).to_be_hidden()
