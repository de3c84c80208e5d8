"""A provider's quotas, through the whole scheduler."""

import pytest

from support.dialects import Say, refuse
from tickwork.scheduler import NewTask, Waiting
from tickwork.scheduler.requests import run_request


@pytest.fixture(autouse=True)
def _no_patience(monkeypatch):
    monkeypatch.setattr(run_request, "HOLD_PATIENCE_MS", 0)


@pytest.mark.parametrize(
    ("fields", "held"),
    [
        ({"code": "credit_balance_exhausted"}, "is held: "),
        ({"details": {"error_code": "enforced_spend_limit_reached"}}, "is held until "),
    ],
)
def test_first_task_to_meet_a_spent_quota_waits_with_the_fix_and_loses_no_attempt(scheduler, model, fields, held):
    model.script = [refuse(429, "No more", **fields)]
    task = scheduler.create(NewTask(user_message="go", max_attempts=1))
    with pytest.raises(Waiting, match=f"{held}.*Add credit to the account, or raise its limit"):
        scheduler.run(task.id)
    assert (scheduler.get(task.id).status, len(model.requests)) == ("pending", 1)
    model.script = ["paid for"]
    assert scheduler.run(task.id).result == "paid for"


def test_output_limit_that_is_more_than_a_minutes_tokens_is_lowered_and_no_history_is_lost(scheduler, model, configure):
    def allowing_8000(request):
        wanted = 500 + (request.output_limit or 0)
        said = f"Request too large on tokens per minute (TPM): Limit 8000, Requested {wanted}"
        return refuse(413, said, {"Retry-After": "5"}) if wanted > 8000 else Say("fits")

    configure(agents={"default": {"url": model.url, "inputUsdPerMtok": 1, "outputUsdPerMtok": 1}})
    scheduler.run(scheduler.create(NewTask(user_message="earlier", session_id="s", agent="remind")).id)
    model.script = allowing_8000
    assert scheduler.run(scheduler.create(NewTask(user_message="go", session_id="s")).id).result == "fits"
    assert [(each.output_limit, "earlier" in str(each)) for each in model.requests] == [(8192, True), (4096, True)]
