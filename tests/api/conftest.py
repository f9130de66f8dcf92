"""The browser for the tests of the page."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from sdcpd.api.page_files import PAGE_PATHS
from tests.support.browser import WAIT_MS, Tab

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
DESKTOP = {"viewport": {"width": 1000, "height": 600}}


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
        known = {*PAGE_PATHS, "/status", "/v1/models", "/v1/responses"}
        paths = {re.sub("/resp_.*", "", url.removeprefix(tab.url)) for url in tab.requested}
        assert paths <= known
