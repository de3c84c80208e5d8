"""The owner reads a coding agent's branch on the web page, and answers there."""

import pytest

from support.browser import PHONE, launched, patient_expect, signed_in


@pytest.mark.parametrize("agent", ["claude", "codex"], indirect=True)
def test_reply_from_the_page_goes_on_with_the_branch_and_both_link_to_it(site):
    api, expect, faults = site.api, patient_expect(), []
    site.server.script = [each for word in ("one", "two") for each in (api.run(f"echo {word} >>log"), api.say(word))]
    with site.deployment.serving(), launched() as browser:
        site.create("--worktree", "--name", "fix")
        (branch,) = site.repo.branches()
        page = signed_in(browser, site.deployment.run("open").stdout.strip(), faults, **PHONE)
        page.get_by_role("link", name="See the diff").click()
        expect(page.locator(".diff .added")).to_have_text(["+one"])
        page.locator("summary", has_text="Reply").click()
        page.get_by_label("Your reply").fill("And two.")
        page.button("Send").dblclick()
        expect(page.locator("#origin")).to_have_text("A reply to fix")
        expect(page.locator("#reply")).to_contain_text("two")
        page.locator("#origin a").click()
        expect(page.locator("#replies .name")).to_have_text(["And two."])
        page.get_by_role("link", name=branch).click()
        expect(page.locator(".diff .added")).to_have_text(["+one", "+two"])
    assert (site.repo.branches(), len(site.results()), faults) == ([branch], 2, [])
    assert site.repo.git("show", f"{branch}:log").split() == ["one", "two"]
