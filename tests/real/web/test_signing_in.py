from urllib.parse import urlsplit

from support.proxy import serving


def lapse(scheduler):
    for file in (scheduler.state.directory / "passes").iterdir():
        if file.read_text().isdigit():
            file.write_text("1")


def test_server_on_another_port_gets_no_cookie_and_not_the_root(page, scheduler, daily, model, expect):
    heard = []
    with serving(lambda asked: heard.append(f"{asked.path} {asked.headers}") or (200, [], b"next door")) as neighbour:
        model.script = [f"[a link]({neighbour}/linked)"]
        scheduler.run(daily("go").id)
        with page.expect_popup() as popup:
            page.get_by_role("link", name="a link").click()
        expect(popup.value.locator("body")).to_have_text("next door")
        for path in ("/", "/tasks", "/sign-in", f"/p{'0' * 24}/"):
            page.goto(neighbour + path)
        assert page.evaluate("localStorage.length") == 0
    assert len(heard) >= 5
    assert not any("cookie" in each.lower() or urlsplit(page.root).path in each for each in heard)


def test_form_on_another_port_changes_nothing_even_if_it_knows_the_root(page, expect, scheduler, daily):
    task = daily("hello")
    form = f'<form method="post" action="{page.root}/tasks/{task.id}/cancel"><button>Go'.encode()
    with serving(lambda _: (200, [("Content-Type", "text/html")], form)) as neighbour:
        page.goto(neighbour)
    page.button("Go").click()
    expect(page.locator("#cause")).to_contain_text("Nothing was changed")
    assert scheduler.get(task.id).status == "pending"


def test_plain_address_leads_a_signed_in_browser_on_and_a_mistyped_one_gets_a_page(page, expect, service):
    page.goto(f"{service[1]}/tasks?sort=name")
    expect(page).to_have_url(f"{page.root}/tasks?sort=name")
    assert page.open("/taks").status == 404
    expect(page.locator("#cause")).to_contain_text("no page at this address")
    page.button("Sign out").click()
    expect(page.get_by_role("heading")).to_have_text("Sign in to Tickwork")
    assert page.open("/").status == 401
    page.goto(f"{service[1]}/taks")
    expect(page.locator("#cause")).to_contain_text("no page at this address")


def test_form_sent_after_the_sign_in_lapsed_is_kept_and_can_be_sent_again(page, expect, scheduler, link):
    page.open("/new")
    page.get_by_label("Message").fill("long\nthought")
    page.get_by_label("When", exact=True).fill("in 2 hours")
    lapse(scheduler)
    page.button("Create the task").click()
    expect(page.get_by_label("What you typed")).to_have_value("long\nthought")
    assert scheduler.list().items == []
    page.context.new_page().goto(link())
    page.button("Send it again").click()
    expect(page.locator("#heading")).to_contain_text("Once, at")
    assert [task.user_message for task in scheduler.list().items] == ["long\nthought"]


def test_open_page_says_that_its_sign_in_lapsed_and_keeps_a_half_written_reply(page, expect, scheduler, daily, link):
    scheduler.run(daily("hello").id)
    page.reload()
    page.locator("summary", has_text="Reply").click()
    page.get_by_label("Your reply").fill("half")
    lapse(scheduler)
    expect(page.locator("#stale")).to_contain_text("signed out")
    page.context.new_page().goto(link())
    page.bring_to_front()
    expect(page.locator("#stale")).to_be_hidden()
    expect(page.get_by_label("Your reply")).to_have_value("half")
