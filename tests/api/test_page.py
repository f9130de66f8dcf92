import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.daemon import Daemon

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH")
def test_the_page_chats_with_a_key_and_shows_where_tokens_came_from(tmp_path, model_135m):
    question = "Repeat this exactly: <img src=x onerror=alert(1)> red green blue cyan pink gold"
    with (
        Daemon(tmp_path, model_135m, api_keys="secret", context=1024) as daemon,
        sync_playwright() as driver,
    ):
        page = driver.chromium.launch(executable_path=CHROMIUM).new_page()
        errors, urls = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(daemon.url)
        expect(page.locator("#health")).to_contain_text("API key")
        page.fill("#key", "secret")
        page.press("#key", "Enter")
        expect(page.locator("#instances")).to_contain_text("verifier")
        expect(page.locator("#tiers")).to_contain_text("disk")
        expect(page.locator("#model")).to_have_value(model_135m.stem)

        def steady(route):
            """The page samples, and this test needs an answer that repeats the question."""
            route.continue_(
                post_data=route.request.post_data_json | {"temperature": 0, "max_tokens": 60}
            )

        page.route("**/chat/completions", steady)
        page.fill("#question", question)
        page.press("#question", "Enter")
        expect(page.locator(".note")).to_contain_text("tokens;", timeout=60_000)
        assert page.locator(".answer").text_content() == daemon.say(question, max_tokens=60)
        assert page.locator(".answer .lookup").count() and page.locator(".answer .verifier").count()
        assert page.locator(".user").text_content() == question and not page.locator("img").count()
        assert float(page.locator("#speed").text_content()) > 0
        for chart in page.locator("svg polyline").all():
            assert len(chart.get_attribute("points").split()) > 2
        assert not errors and all(url.startswith(daemon.url) for url in urls)
