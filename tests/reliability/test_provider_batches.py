"""`--by` with real leaders and workers and both real SDKs, judged by the scripted provider's own ledger."""

import base64
import json
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager

import pytest

from support.batch_api import MODELS, BatchApi, echo, last_text, with_times
from support.dialects import Say, call, call_ids, refuse
from support.documents import has, image, pdf
from support.model_server import drop, status
from support.servers import eventually

pytestmark = pytest.mark.timeout(400)
KEY = "sk-the-model-key-0123456789"
COMMAND = with_times(sys.executable, DOUBT_MS=300, RETRY_MS=300, QUIET_MS=200, LONGEST_POLL_MS=200)
ROWS = 10

only_anthropic = pytest.mark.parametrize("provider", ["anthropic"])
only_openai = pytest.mark.parametrize("provider", ["openai"])


@pytest.fixture(params=MODELS)
def provider(request):
    return request.param


@pytest.fixture
def api(deployment, configure, provider):
    with BatchApi() as api:
        configure(agents={"default": api.agent(provider)}, workers={"count": 1}, tasks={"backoffMaxMs": 10})
        (deployment.state_dir / "secrets.env").write_text(f"MODEL_KEY={KEY}\n")
        yield api


@pytest.fixture
def leading(deployment):
    """A leader for the length of a block: `serve`, or the given command."""

    @contextmanager
    def leading(*arguments):
        command, log = [*COMMAND, *(arguments or ("serve", "--port", "0"))], deployment.home / "leader.log"
        with log.open("a") as output:
            leader = subprocess.Popen(command, env=deployment.env, cwd=deployment.home, stdout=output, stderr=output)
        try:
            yield leader
        finally:
            leader.terminate()
            leader.wait(60)
            print(log.read_text()[-3000:])
        assert "Traceback" not in log.read_text()

    return leading


@pytest.fixture
def load(scheduler):
    def load(count=ROWS, group="rows", **more):
        rows = ({"userMessage": f"{group} {n}", "allow": [], "by": "6h", **more} for n in range(count))
        scheduler.create_many(rows, group=group)

    return load


@pytest.fixture
def settled(scheduler, api):
    """Waits until no task or batch is left. Then the provider must have nothing left, and its bill be on record."""

    def unfinished():
        return scheduler.list(status=["pending", "running"], limit=1).items

    def settled():
        eventually(lambda: not unfinished() and not scheduler.state.store.all("SELECT 1 FROM batches"), "the end")
        assert (api.running, api.our_files, api.paid_twice) == ([], {}, [])
        assert not any(batch.cancelled_at for batch in api.batches.values() if batch.foreign)
        assert sum(run.cost_usd or 0 for run in scheduler.runs(limit=10**6).items) == pytest.approx(api.usd)

    return settled


def replies(scheduler, group="rows"):
    return [(each.status, each.result) for each in scheduler.results(group)]


def answered(count=ROWS, group="rows"):
    return [("completed", f"re: {group} {n}") for n in range(count)]


def ways(api):
    """How many calls were billed in a batch, and how many alone."""
    counted = Counter(each.batched for each in api.ledger)
    return counted[True], counted[False]


def await_sent(api, count=ROWS):
    """Until that many calls have reached the provider, and the leader has begun to poll for them."""
    eventually(lambda: api.sent.total() >= count, "the calls to be sent")
    polls = api.points.count("after poll")
    eventually(lambda: api.points.count("after poll") > polls, "a poll")


def kill_at(api, leading, point, *arguments):
    with leading(*arguments) as leader:
        played = api.at(point, lambda _: (leader.kill(), leader.wait()))
        eventually(lambda: played.is_set() or leader.poll() is not None, point)
        assert played.wait(10), f"the leader ended with no request at {point}"


def test_file_of_rows_costs_half_and_one_command_waits_for_it(deployment, scheduler, api, leading, settled):
    (deployment.home / "rows.csv").write_text("text\n" + "".join(f"rows {n}\n" for n in range(ROWS)))
    deployment.run("task", "create", "--from", "rows.csv", "--group", "rows", "--by", "6h", "{{text}}")
    api.finishes = 0
    with leading("task", "run", "--group", "rows") as command:
        await_sent(api)
        assert {(task.status, task.waiting_for) for task in scheduler.list().items} == {("pending", "batch")}
        api.finishes = 1
        api.finish()
        assert command.wait(100) == 0
    settled()
    assert (replies(scheduler), ways(api), api.keys) == (answered(), (ROWS, 0), {f"Bearer {KEY}"})


def test_leader_killed_at_each_point_of_a_batch_sends_no_call_twice(scheduler, api, provider, leading, load, settled):
    load()
    api.page = 2
    api.add_foreign(provider, ROWS + 1)
    points = {
        "anthropic": "before create, after create, after list, after poll, before results, during results",
        "openai": "after upload, after delete, before create, after create, after list, after poll, during results, "
        "before delete, after delete",
    }
    for point in points[provider].split(", "):
        api.add_foreign(provider, ROWS, ended=provider == "anthropic")
        kill_at(api, leading, point)
    with leading():
        settled()
    assert (replies(scheduler), ways(api), set(api.sent.values())) == (answered(), (ROWS, 0), {1})


def test_leader_killed_around_the_cancel_for_a_deadline_pays_for_no_answer_twice(
    scheduler, api, provider, leading, load, settled
):
    load()
    api.finishes, api.cancel_s, api.answers_while_cancelling = 0.7, 3600, 1
    api.add_foreign(provider, ROWS)
    kill_at(api, leading, "before poll")
    scheduler.edit_group("rows", {"by": "5m"})
    for point in ("before cancel", "after cancel"):
        kill_at(api, leading, point)
    assert ways(api) == (8, 0)
    api.cancel_s = 0
    kill_at(api, leading, "during results")
    with leading():
        settled()
    assert (replies(scheduler), ways(api)) == (answered(), (8, 2))


@only_anthropic
@pytest.mark.parametrize("point", ["before create", "after create"])
def test_batch_in_doubt_is_neither_cancelled_nor_sent_again_until_it_shows_whose_it_is(
    scheduler, api, leading, load, settled, point
):
    load()
    api.finishes = 0
    kill_at(api, leading, point)
    theirs, sent = api.add_foreign("anthropic", ROWS), api.sent.total()
    scheduler.edit_group("rows", {"by": "5m"})
    with leading():
        eventually(lambda: api.points.count("after list") >= 3, "a few searches")
        assert api.sent.total() == sent and "before cancel" not in api.points
        api.finish() if sent else api.expire(theirs)
        settled()
    assert (replies(scheduler), set(api.sent.values())) == (answered(), {1})


def test_provider_that_errs_at_each_point_loses_no_row_and_gets_no_call_twice(scheduler, api, leading, load, settled):
    load()
    api.at("before create", status(429))
    api.at("before create", status(500))
    api.at("after create", status(504))
    for point in ("before list", "before poll", "before results", "during results", "before delete"):
        api.at(point, drop())
    with leading():
        settled()
    assert (replies(scheduler), ways(api), set(api.sent.values())) == (answered(), (ROWS, 0), {1})


@only_openai
def test_key_that_is_refused_for_a_while_does_not_cost_the_discount(scheduler, api, leading, load, settled):
    api.script = [refuse(401, "Incorrect API key")]
    api.at("before upload", status(401, "Incorrect API key"))
    load()
    with leading():
        api.wait_for(1)
        api.script = echo
        settled()
    assert replies(scheduler) == answered() and ways(api)[1] <= 1


def test_attached_image_goes_in_the_batch(deployment, scheduler, api, leading, settled):
    pixel = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
    (image := deployment.home / "dot.png").write_bytes(base64.b64decode(pixel))
    api.script = [Say("A dot")]
    task = scheduler.create({"userMessage": "Describe it", "attach": [str(image)], "allow": [], "by": "6h"})
    with leading():
        settled()
    assert (scheduler.get(task.id).result, ways(api)) == ("A dot", (1, 0)) and pixel in str(api.requests)


def test_batch_that_is_rejected_expires_or_is_answered_in_part_loses_no_row(scheduler, api, leading, load, settled):
    fates = {
        "rejected": {"rejects": True},
        "expired": {"finishes": 0, "the_rest": "expired"},
        "part-expired": {"finishes": 0.7, "the_rest": "expired"},
        "part-lost": {"finishes": 0.7, "the_rest": "answered"},
    }
    with leading():
        for group, fate in fates.items():
            vars(api).update({"rejects": False, "finishes": 1, "the_rest": None} | fate)
            load(group=group)
            settled()
            assert replies(scheduler, group) == answered(group=group)
    warned = [run for run in scheduler.runs(limit=1000).items if "The batch is not valid" in str(run.warnings)]
    assert len({run.task_id for run in warned}) == ROWS


def test_row_that_the_provider_refuses_fails_alone_and_a_cut_one_is_asked_again(scheduler, api, leading, load):
    overloaded = [refuse(529, "Overloaded", type="overloaded_error")]

    def answer(request):
        return {
            "rows 1": lambda: refuse(400, "That is not allowed", type="invalid_request_error"),
            "rows 2": lambda: overloaded.pop() if overloaded else echo(request),
            "rows 3": lambda: Say("re: rows 3", output=9000),
        }.get(last_text(request), lambda: echo(request))()

    api.script = answer
    load(5)
    with leading("task", "run", "--group", "rows") as command:
        assert command.wait(100) == 1
    assert replies(scheduler) == [("blocked", None) if n == 1 else row for n, row in enumerate(answered(5))]
    assert "That is not allowed" in scheduler.list(status=["blocked"]).items[0].last_error
    assert api.paid_twice == ["rows 3"] and all(each.batched for each in api.ledger if each.call == "rows 3")


@only_openai
def test_rows_go_in_smaller_batches_where_few_tokens_may_be_queued(scheduler, api, leading, load, settled):
    api.queued_tokens = 100 * 15
    load(40)
    with leading():
        settled()
    assert (replies(scheduler), ways(api)) == (answered(40), (40, 0))


def test_each_step_of_a_turn_goes_in_a_batch_and_its_tools_run_once(deployment, scheduler, api, leading, settled):
    def answer(request):
        step = len(call_ids(request)[1])
        return (
            call("shell", {"command": f"echo step {step} | tee -a log"}, thought="go on") if step < 2 else Say("Done")
        )

    api.script = answer
    task = scheduler.create({"userMessage": "Work", "allow": ["shell"], "workdir": str(deployment.home), "by": "6h"})
    api.at("after create", drop())  # The next one is the second step's.
    kill_at(api, leading, "after create")
    with leading():
        settled()
    assert (scheduler.get(task.id).status, ways(api)) == ("completed", (3, 0))
    assert (deployment.home / "log").read_text() == "step 0\nstep 1\n"


@only_anthropic
def test_items_of_an_each_share_a_batch_and_reach_their_follower(deployment, scheduler, api, leading, settled):
    create = ("create", "--detach", "--name")
    deployment.task(*create, "list", "--agent", "remind", "--paused", json.dumps(["a", "b", "c"]))
    deployment.task(*create, "each", "--after", "list", "--each", "--by", "6h", "--allow", "none", "Rate {{item}}")
    deployment.task(*create, "sum", "--after", "each", "--allow", "none", "Sum up")
    scheduler.resume("list")
    with leading():
        settled()
    assert (scheduler.get("sum").status, ways(api), len(api.ours)) == ("completed", (3, 1), 1)
    assert last_text(api.requests[-1]).count("re: ") == 3


@only_anthropic
def test_cap_holds_over_waves_and_crashes_and_the_rest_follows_once_it_is_raised(scheduler, api, leading, load):
    api.script = lambda request: Say(f"re: {last_text(request)}", output=1000)
    cap = 0.05
    load(40)
    scheduler.edit_group("rows", {"maxTotalUsd": cap})
    for point in ("after create", "during results"):
        kill_at(api, leading, point, "task", "run", "--group", "rows")
    with leading("task", "run", "--group", "rows") as command:
        assert command.wait(100) == 1
    assert cap / 2 < api.usd <= cap + max(each.usd for each in api.ledger) and len(api.ours) > 1
    scheduler.edit_group("rows", {"maxTotalUsd": 100})
    with leading("task", "run", "--group", "rows") as command:
        assert command.wait(100) == 0
    assert replies(scheduler) == answered(40) and ways(api)[1] == 0


def test_cancel_reaches_the_provider_and_what_was_billed_is_recorded(scheduler, api, leading, load, settled):
    api.finishes = 0.7
    load()
    with leading():
        await_sent(api)
        scheduler.cancel_group("rows")
        settled()
    assert ({status for status, _ in replies(scheduler)}, ways(api)) == ({"cancelled"}, (7, 0))


@only_openai
def test_pause_still_collects_and_an_edit_reaches_only_calls_that_are_not_sent(scheduler, api, leading, load, settled):
    api.finishes = 0
    load(2)
    first, second = (each.id for each in scheduler.results("rows"))
    with leading():
        await_sent(api, 2)
        scheduler.edit(first, {"userMessage": "edited"})
        scheduler.pause_group("rows")
        api.finish()
        settled()
        assert {scheduler.get(id).status for id in (first, second)} == {"paused"}
        scheduler.resume_group("rows")
        settled()
    assert (replies(scheduler), api.sent.total()) == (answered(2), 2)


@only_openai
def test_deadline_in_the_past_is_refused_and_one_too_near_is_met_by_ordinary_calls(deployment, api):
    refused = deployment.run("task", "create", "--by", "2020-01-01T08:00", "hello", code=1)
    assert "--by" in refused.stderr and "not after the start" in refused.stderr and not api.requests
    done = deployment.run("task", "create", "--by", "2m", "hello")
    assert "ordinary" in done.stderr and "re: hello" in done.stdout and ways(api) == (0, 1)


def test_files_go_in_a_batch_as_they_were_when_their_tasks_began(api, deployment, scheduler, load, leading, settled):
    files = {"scan.png": image(), "bill.pdf": pdf("Invoice 7")}
    for name, data in files.items():
        (deployment.home / name).write_bytes(data)
    api.script = lambda request: Say("whole" if all(has(request, data) for data in files.values()) else "lacking")
    api.at("before create", lambda handler: [(deployment.home / "scan.png").unlink(), status(429)(handler)])
    load(1, attach=list(files))
    with leading():
        settled()
    assert [each.result for each in scheduler.results("rows")] == ["whole"]
    assert [each.batched for each in api.ledger] == [True]
