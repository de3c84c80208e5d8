from support.model_server import status, tool_call
from support.repositories import Repo


def open_run(page, scheduler, task):
    page.open(f"/tasks/{task.id}/runs/{scheduler.runs(task.id).items[0].id}")


def test_attempts_at_a_slot_read_as_one_story(page, expect, scheduler, daily, model, configure):
    configure(agents={"default": {"url": model.url, "inputUsdPerMtok": 1000, "outputUsdPerMtok": 0}})
    model.script = [tool_call("files_list"), tool_call("files_read", {"path": "absent"}), status(500, "overheated")]
    task = scheduler.run(daily("look around").id)
    open_run(page, scheduler, task)
    expect(page.locator(".call b")).to_have_text(["files_list", "files_read"])
    expect(page.locator(".log details", has=page.locator(".tag"))).to_contain_text("absent")
    expect(page.locator(".ending .badge")).to_have_text(["retried", "retried", "failed"])
    expect(page.locator(".ending").last).to_contain_text("overheated")
    expect(page.locator(".facts")).to_contain_text("$0.20")


def test_output_is_followed_while_it_comes_and_each_line_is_shown_once(page, expect, daily, deployment):
    wait = "until test -e {}; do sleep 0.05; done"
    task = daily(f"echo one; {wait.format('a')}; echo '<b>two' >&2; {wait.format('b')}; echo three", agent="shell")
    page.open(f"/tasks/{task.id}")
    page.button("Run now").click()
    expect(page.locator("#live samp")).to_have_text("one")
    page.get_by_role("link", name="Details").click()
    # With the whole page's refresh cut off, only following can bring the next line.
    page.route(page.url, lambda route: route.abort())
    (deployment.home / "a").touch()
    expect(page.locator("samp")).to_have_text("one <b>two")
    page.unroute(page.url)
    (deployment.home / "b").touch()
    expect(page.locator(".lede")).to_contain_text("completed")
    expect(page.locator("samp")).to_have_text("one <b>two three")


def test_branch_is_a_coloured_diff_beside_the_warnings(page, expect, scheduler, daily, model, tmp_path):
    repo = Repo(tmp_path / "repo", {"a.txt": "old\n"})
    write = tool_call("files_write", {"path": "a.txt", "content": "<new>\n"})
    model.script = [tool_call("fetch", {"url": model.url}), write, "done"]
    scheduler.run(daily("change it", worktree=True, workdir=str(repo.path), allow=["read", "write"]).id)
    page.get_by_role("link", name="See the diff").click()
    added, removed = page.locator(".diff .added"), page.locator(".diff .removed")
    expect(added).to_have_text("+<new>")
    expect(removed).to_have_text("-old")
    assert len({line.evaluate("each => getComputedStyle(each).backgroundColor") for line in (added, removed)}) == 2
    expect(page.locator("#notices")).to_contain_text("denied fetch")
    repo.git("branch", "-D", *repo.branches())
    page.reload()
    expect(page.locator("#branch")).to_contain_text("no longer in")


def test_chain_shows_the_state_of_each_part_and_what_a_task_waits_for(page, expect, scheduler, daily, deployment):
    feeds = daily("echo a; echo b", agent="shell", name="feeds")
    read = {"agent": "shell", "userMessage": "until test -e go; do sleep 0.05; done; echo ok", "each": True}
    scheduler.create(read | {"name": "read", "after": ["feeds"]})
    digest = scheduler.create({"agent": "remind", "userMessage": "all read", "name": "digest", "after": ["read"]})
    scheduler.start(feeds.id)
    page.open(f"/tasks/{digest.id}")
    expect(page.locator(".chain .name")).to_have_text(["feeds", "read", "digest"])
    expect(page.locator(".chain .badge")).to_have_text(["completed", "running", "waiting"])
    expect(page.locator("#notices")).to_contain_text("It waits for read")
    (deployment.home / "go").touch()
    expect(page.locator(".chain .badge")).to_have_text(["completed"] * 3)


def test_discarded_branch_is_no_longer_offered_for_landing(page, expect, scheduler, daily, tmp_path):
    repo = Repo(tmp_path / "repo", {"a.txt": "old\n"})
    task = scheduler.run(daily("echo new > a.txt", agent="shell", worktree=True, workdir=str(repo.path)).id)
    open_run(page, scheduler, task)
    page.locator("summary", has_text="Discard").click()
    page.button("Discard the branch").click()
    expect(page.button("Land")).to_have_count(0)
    assert repo.branches() == []
