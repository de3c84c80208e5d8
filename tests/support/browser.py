"""Chromium, and the web page in it."""

from contextlib import contextmanager

from .outside import package, program
from .servers import PATIENCE_SECONDS

PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True}
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
_REFRESH = """() => {
    document.getElementById("obstacles").dataset.old = "";
    document.dispatchEvent(new Event("visibilitychange"));
}"""


@contextmanager
def launched():
    with package("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium-headless-shell"), args=_QUIET)


def patient_expect():
    expect = package("playwright.sync_api").expect
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    return expect


def signed_in(browser, link, faults, **options):
    """A page on the inbox, whose `open` goes to a path under the secret root. `faults` gets its scripts' errors."""
    page = browser.new_context(**options).new_page()
    page.on("pageerror", faults.append)
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    page.goto(link)
    page.root = page.url.rstrip("/")
    page.open = lambda path: page.goto(page.root + path)
    page.button = lambda name: page.get_by_role("button", name=name, exact=True)
    page.card = lambda name: page.locator(".entry", has=page.get_by_role("heading", name=name, exact=True))
    return page


def refresh(page):
    """Has the page refresh itself now, as on a return to its tab, and waits until it has."""
    page.evaluate(_REFRESH)
    page.locator("#obstacles:not([data-old])").wait_for(state="attached")


def twice(page, button, pause_ms=900):
    """Presses one spot, slowly enough for the page to change in between."""
    button.scroll_into_view_if_needed()
    box = button.bounding_box()
    page.mouse.click(*(spot := (box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)))
    page.wait_for_timeout(pause_ms)
    page.mouse.click(*spot)
