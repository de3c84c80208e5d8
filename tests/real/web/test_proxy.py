"""A day's use from a phone, through a proxy with TLS."""

import pytest

from support.browser import PHONE, refresh, twice
from support.proxy import TlsProxy
from support.servers import eventually


@pytest.fixture
def proxy(service, tmp_path):
    proxy = TlsProxy(service[1], tmp_path / "proxy.pem")
    with proxy.serving() as proxy.url:
        yield proxy


@pytest.fixture
def link(link, proxy):
    return lambda: link().replace(proxy.upstream, proxy.url)


def test_task_is_made_approved_read_and_answered(sign_in, expect, scheduler, proxy, model):
    page = sign_in(ignore_https_errors=True, **PHONE)
    assert [cookie["secure"] for cookie in page.context.cookies()] == [True]
    model.script = ["It is **sunny**.", "Until six."]
    page.get_by_role("link", name="New task").click()
    page.get_by_label("Message").fill("How is the weather?")
    page.get_by_label("Name").fill("weather")
    page.get_by_text("Reports and approval").click()
    page.get_by_label("Ask me").select_option("run")

    proxy.cut_off = True
    page.button("Create the task").click()
    expect(page.locator("#refused")).to_contain_text("did not answer")
    proxy.cut_off = False
    page.button("Create the task").click()
    expect(page.locator("h1")).to_have_text("weather")

    eventually(scheduler.approvals)
    page.get_by_role("link", name="Inbox").click()
    twice(page, page.button("Approve"))
    expect(page.locator(".gone")).to_have_text("Approved.")
    expect(page.locator(".markdown strong")).to_have_text("sunny")
    page.locator("summary", has_text="Reply").click()
    page.get_by_label("Your reply").fill("For how long?")
    refresh(page)
    page.button("Send").click()
    expect(page.locator("#origin")).to_have_text("A reply to weather")
    page.button("Approve").click()
    expect(page.locator("#reply")).to_contain_text("Until six.")
    assert page.url.startswith(proxy.url) and len(scheduler.list().items) == 2
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_proxys_own_page_does_not_pass_for_an_answer(sign_in, expect, daily):
    page = sign_in(ignore_https_errors=True)
    page.open(f"/tasks/{daily('hi', agent='remind').id}")
    page.route("**", lambda route: route.fulfill(content_type="text/html", body="<h1>Sign in to the proxy</h1>"))
    page.button("Pause").click()
    expect(page.locator("#refused")).to_contain_text("did not answer")
    expect(page.locator("#stale")).to_contain_text("out of date")
    page.unroute("**")
    expect(page.locator("#stale")).to_be_hidden()
