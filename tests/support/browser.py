"""The page at / in a tab of Chromium."""

import json
import re

from playwright.sync_api import expect

from tests.support.daemon import wait_for

WAIT_MS = 60_000

# A tiny model is done before a test could act in mid-answer. This stands for a slow network: it
# passes on the daemon's own events, until they have brought as many characters as the test allows.
VALVE = """
(() => {
  const realFetch = window.fetch;
  let numAllowed = Infinity, wake = () => {};
  window.allowText = (count) => { numAllowed = count; wake(); };
  window.fetch = async (path, options) => {
    const response = await realFetch(path, options);
    if (!path.includes("stream=true") || !response.ok || numAllowed === Infinity) return response;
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
        numAllowed -= JSON.parse(events[0].match(/"delta": ?(".*?")/)?.[1] ?? '""').length;
        stream.enqueue(new TextEncoder().encode(events.shift()));
      },
    }));
  };
})();
"""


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
        self.page.route("**/v1/responses", lambda route: self._held.append(route))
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
        return self.next_request()

    def next_request(self):
        # Playwright runs our handlers only while it is being called.
        wait_for(lambda: self.page.title() and self._held)
        return self._held.pop()

    def pass_on(self, route, answer=None, **fields):
        """With an `answer`, a grammar makes the model write just that."""
        usual = {"guided_choice": [answer]} if answer else {"max_output_tokens": 5}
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

    def choose(self, files):
        """Picks files, given by name, as a user of the keyboard would."""
        with self.page.expect_file_chooser() as chooser:
            self("#attach").press("Enter")
        kind = {"mimeType": "image/png"}
        chooser.value.set_files([kind | {"name": n, "buffer": data} for n, data in files.items()])

    def clipboard(self):
        return self.page.evaluate("navigator.clipboard.readText()")
