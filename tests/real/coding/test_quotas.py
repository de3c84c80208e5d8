"""A program that meets a rate limit or a spent quota holds its agent, and its task waits."""

import pytest

CLAUDE = pytest.mark.parametrize("agent", ["claude"], indirect=True)
CODEX = pytest.mark.parametrize("agent", ["codex"], indirect=True)


def hold_after(site, refusal):
    """Why the task waits, once a command has given up on it."""
    site.server.script = [refusal]
    flags = ("--name", "job", "--agent", site.agent, "--workdir", site.repo.path, "--max-attempts", "1")
    stopped = site.deployment.run("task", "create", *flags, "--message", "Work.", code=1)
    task = site.deployment.task("show", "job")
    assert (task["status"], task["attempts"]) == ("pending", 0), stopped.stderr
    return stopped.stderr


@CODEX
def test_a_rate_limit_inside_the_stream_costs_no_attempt(site):
    limit = site.api.fail("rate_limit_exceeded", "Rate limit reached on tokens per min. Please try again in 1s.")
    site.server.script = [limit, site.api.say("Done.")]
    assert site.create("--max-attempts", "1")["result"] == "Done."


@CODEX
@pytest.mark.parametrize("kind", ["workspace_owner_credits_depleted", "workspace_member_usage_limit_reached"])
def test_a_workspace_with_no_credits_or_at_its_spend_cap_is_held(site, kind):
    assert "Add credit" in hold_after(site, site.api.workspace_limit(kind))


@CODEX
@pytest.mark.parametrize("code", ["insufficient_quota", "credit_balance_exhausted", "project_spend_limit_exceeded"])
def test_a_spent_quota_inside_the_stream_is_held(site, code):
    assert "Add credit" in hold_after(site, site.api.fail(code, "You have no credits remaining."))


@CLAUDE
def test_a_spend_limit_is_held_until_its_end(site):
    said = "You have reached your API usage limits. You will regain access on 2099-03-01 at 00:00 UTC."
    refusal = site.api.error(429, "rate_limit_error", said, details={"error_code": "enforced_spend_limit_reached"})
    assert "is held until" in hold_after(site, refusal)
    assert len(site.server.requests) == 1


@CLAUDE
def test_an_account_with_no_credit_is_held(site):
    refusal = site.api.error(400, "invalid_request_error", "Your credit balance is too low to access the API.")
    assert "Add credit" in hold_after(site, refusal)
