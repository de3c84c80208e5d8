"""The web page in Chromium, against a real `tickwork serve`."""

import pytest

from support.outside import package, program
from support.servers import PATIENCE_SECONDS

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    with package("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium-headless-shell"), args=QUIET)


@pytest.fixture
def expect():
    expect = package("playwright.sync_api").expect
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    return expect


@pytest.fixture
def service(deployment, model, configure):
    configure(tasks={"backoffInitialMs": 10, "stopGraceMs": 1})
    with deployment.serving() as process_and_url:
        yield process_and_url


@pytest.fixture
def link(deployment, service):
    return lambda: deployment.run("open").stdout.strip()


@pytest.fixture
def sign_in(browser, link):
    """Gives a page on the inbox, whose `open` goes to a path under the secret root. No script may fail on it."""
    faults = []

    def sign_in(**options):
        page = browser.new_context(**options).new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.goto(link())
        page.root = page.url.rstrip("/")
        page.open = lambda path: page.goto(page.root + path)
        page.button = lambda name: page.get_by_role("button", name=name, exact=True)
        return page

    yield sign_in
    for context in browser.contexts:
        context.close()
    assert faults == []


@pytest.fixture
def page(sign_in):
    return sign_in()


@pytest.fixture
def daily(scheduler, service):
    """Makes a task that fires only when the test runs it."""
    return lambda message, **more: scheduler.create({"userMessage": message, "when": "every 24 hours", **more})
