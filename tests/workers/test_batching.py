"""What a real turn keeps and hides when it leaves a call to a provider's batch."""

import pytest

from support.batch_api import BatchApi, last_text
from support.dialects import Say, call, call_ids

KEY = "sk-the-model-key-0123456789"


@pytest.mark.timeout(240)
def test_guard_runs_once_and_no_answer_with_a_secret_is_stored_or_run_in_its_redacted_form(
    deployment, scheduler, configure
):
    def answer(request):
        if call_ids(request)[1]:
            return Say(f"The key is {KEY}")
        return (
            Say(f"The key is {KEY}")
            if "Tell" in last_text(request)
            else call("shell", {"command": f"echo {KEY} >used"})
        )

    with BatchApi(answer) as api:
        configure(agents={"default": api.agent("openai")}, workers={"count": 1})
        (deployment.state_dir / "secrets.env").write_text(f"MODEL_KEY={KEY}\n")
        shared = {"by": "6h", "allow": ["shell"], "workdir": str(deployment.home)}
        rows = [{"userMessage": "Tell", "if": "echo ran >>guard"}, {"userMessage": "Use it"}]
        scheduler.create_many(rows, group="g", defaults=shared)
        assert scheduler.drain(group="g").completed == 2

    assert (deployment.home / "guard").read_text() == "ran\n"
    assert (deployment.home / "used").read_text() == f"{KEY}\n"
    assert [each.batched for each in api.ledger] == [True, True, False, False]
    assert not any(KEY.encode() in path.read_bytes() for path in deployment.state_dir.glob("tasks.sqlite*"))
