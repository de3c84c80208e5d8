"""The page in Firefox, behind a proxy with TLS. Playwright cannot drive a stock Firefox, so Selenium does."""

import pytest

from support.offline import offline
from support.outside import package, program
from support.proxy import TlsProxy
from support.servers import eventually

TEXTS = "return [...document.querySelectorAll(arguments[0])].filter((e) => e.checkVisibility()).map((e) => e.innerText)"


@pytest.fixture(autouse=True)
def _no_route_out():
    """Firefox calls its maker's servers when it starts."""
    with offline():
        yield


@pytest.fixture
def firefox(tmp_path):
    webdriver = package("selenium.webdriver")
    options = webdriver.FirefoxOptions()
    options.binary_location, options.accept_insecure_certs = program("firefox-esr"), True
    options.add_argument("-headless")
    service = webdriver.FirefoxService(program("geckodriver"), env={"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"})
    with webdriver.Firefox(options, service) as firefox:
        firefox.set_window_size(500, 900)
        yield firefox


def test_task_is_made_approved_read_and_answered(firefox, scheduler, service, link, model, deployment, tmp_path):
    def shown(selector, text):
        # A script that a navigation cuts short gives None.
        eventually(lambda: text in "\n".join(firefox.execute_script(TEXTS, selector) or ()), f"{text} on the page")

    def press(label):
        shown("a, button, summary", label)
        firefox.find_element("xpath", f"//*[self::a or self::button or self::summary][.='{label}']").click()

    def field(name):
        return firefox.find_element("name", name)

    model.script = ["It is **sunny**.", "Until six."]
    proxy = TlsProxy(service[1], tmp_path / "proxy.pem")
    with proxy.serving() as url:
        firefox.get(link().replace(service[1], url))
        press("New task")
        field("userMessage").send_keys("How is the weather?")
        field("when").send_keys("whenever")
        press("Reports and approval")
        field("ask").send_keys("Before each run")
        press("Create the task")
        shown("#error", "'whenever'")
        field("when").clear()
        field("when").send_keys("every 24 hours")
        shown("#preview", "Every")
        proxy.cut_off = True
        press("Create the task")
        shown("#refused", "did not answer")
        proxy.cut_off = False
        press("Create the task")
        press("Run now")
        shown(".question", "Approve")

        press("Inbox")
        press("Approve")
        shown(".gone", "Approved.")
        shown(".markdown strong", "sunny")
        press("Reply")
        field("userMessage").send_keys("For how long?")
        deployment.run("inbox", "--clear")
        shown(".gone", "Your reply is kept")
        assert firefox.execute_script("return document.documentElement.scrollWidth <= innerWidth")
        press("Send")
        shown("#origin", "A reply to")
        press("Approve")
        shown("#reply", "Until six.")
        assert [cookie["secure"] for cookie in firefox.get_cookies()] == [True]
    assert [task.user_message for task in scheduler.list().items] == ["For how long?", "How is the weather?"]
