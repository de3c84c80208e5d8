"""The web page in Chromium, against a real `tickwork serve`."""

import pytest

from support.browser import PHONE, launched, patient_expect, signed_in


@pytest.fixture(scope="module")
def browser():
    with launched() as browser:
        yield browser


@pytest.fixture
def expect():
    return patient_expect()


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
    """No script may fail on the pages that it gives."""
    faults = []
    yield lambda **options: signed_in(browser, link(), faults, **options)
    for context in browser.contexts:
        context.close()
    assert faults == []


@pytest.fixture
def page(sign_in):
    return sign_in()


@pytest.fixture
def screens(sign_in):
    """The page on a desktop and on a phone."""
    return [sign_in(), sign_in(**PHONE)]


@pytest.fixture
def daily(scheduler, service):
    """Makes a task that fires only when the test runs it."""
    return lambda message, **more: scheduler.create({"userMessage": message, "when": "every 24 hours", **more})
