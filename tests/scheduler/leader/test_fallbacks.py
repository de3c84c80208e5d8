"""Who takes over from a held agent, when, and for which tasks."""

import io
import json

import msgspec
import pytest

from support.simulated import DAY, HOUR, MINUTE, SECOND, START, UNREACHABLE, every, spending
from tickwork.common.errors import BadInput, Forbidden, Waiting
from tickwork.common.records import Step
from tickwork.scheduler import Scheduler
from tickwork.scheduler.requests import run_request, task_tools
from tickwork.scheduler.requests.rights import Caller
from tickwork.scheduler.settings import config
from tickwork.scheduler.settings.blocks import Settings
from tickwork.workers.protocol import Failure, TaskToolCall

BUSY = Failure("transport", "It answered 503.", hold="busy")
BAD_KEY = Failure("auth", "It answered 401.", hold="refused")
SPENT = Failure("transport", "It has reached its usage limit.", 5 * HOUR, hold="quota")
AGENTS = {
    "default": {"url": "http://model.invalid/v1", "inputUsdPerMtok": 1},
    "other": {"url": "http://other.invalid/v1", "inputUsdPerMtok": 1},
    "third": {"url": "http://third.invalid/v1", "inputUsdPerMtok": 1},
    "local": {"url": "http://127.0.0.1:9/v1"},
    "claude": {"cli": "claude"},
    "codex": {"cli": "codex"},
    "shell": {},
}


@pytest.fixture
def use(rig, monkeypatch):
    """Each keyword names an agent and its fallback."""
    monkeypatch.setattr("shutil.which", str)

    def use(blocks=None, **fallbacks):
        agents = {name: agent | {"fallback": fallbacks.get(name)} for name, agent in AGENTS.items()}
        rig.state.settings = msgspec.convert(
            {"agents": agents, "telegram": {"ownerUserId": 1}, **(blocks or {})}, Settings
        )
        rig.leader.ticker.configure(rig.state.settings)

    use()
    return use


def held(**failures):
    """Turns of these agents fail so, and the others reply."""
    return lambda flight: flight.fail(failures[agent]) if (agent := flight.turn.agent) in failures else flight.reply()


def answered_by(rig, task):
    return [run.agent for run in rig.runs(task) if run.outcome == "completed"]


@pytest.mark.parametrize(("failure", "after"), [(UNREACHABLE, 0), (SPENT, 0), (BUSY, MINUTE), (BAD_KEY, MINUTE)])
@pytest.mark.parametrize("named_by", ["task", "settings"])
def test_fallback_takes_over_at_once_or_after_a_minute_and_the_run_says_why(rig, use, failure, after, named_by):
    use(default="other" if named_by == "settings" else None)
    task = rig.create(fallback="other" if named_by == "task" else None, maxAttempts=1)
    rig.live(2 * MINUTE, held(default=failure))
    run = rig.runs(task)[-1]
    assert (run.outcome, run.agent, run.attempt, run.started_at) == ("completed", "other", 1, START + after)
    assert "other took over from default" in run.warnings[0] and failure.message in run.warnings[0]
    assert rig.task(task).agent == "default"


def test_short_announced_wait_is_sat_out(rig, use):
    task = rig.create(fallback="other")
    rig.settle(held(default=msgspec.structs.replace(SPENT, retry_after_ms=30 * SECOND)))
    rig.live(2 * MINUTE)
    assert answered_by(rig, task) == ["default"]


@pytest.mark.parametrize("category", ["model", "tool", "timeout", "transport", "check"])
def test_tasks_own_failure_never_moves_it(rig, use, category):
    rig.create(fallback="other")
    turns = rig.live(HOUR, lambda flight: flight.fail(category))
    assert {turn.turn.agent for turn in turns} == {"default"}


def test_each_task_goes_only_to_the_agent_that_was_named_for_it(rig, use):
    tasks = [rig.create(fallback=name) for name in (None, "other", "third") * 400]
    rig.live(MINUTE, held(default=UNREACHABLE))
    assert [answered_by(rig, task) for task in tasks] == [[], ["other"], ["third"]] * 400


def test_new_turns_go_back_once_the_first_agent_answers(rig, use):
    task = rig.create(schedule=every(2 * MINUTE), fallback="other")
    rig.live(5 * MINUTE, held(default=UNREACHABLE))
    rig.live(4 * MINUTE)
    assert answered_by(rig, task) == ["other", "other", "default", "default"]
    assert [bool(run.warnings) for run in rig.runs(task)] == [True, True, False, False]


def test_drain_goes_back_in_mid_session_and_keeps_its_order(rig, use):
    for number in range(6):
        rig.create(str(number), session="one", fallback="other")
    done = []
    for seconds in range(8):
        for flight in rig.tick():
            if flight.turn.agent == "default" and seconds < 3:
                flight.fail(UNREACHABLE)
            else:
                done.append((flight.turn.message, flight.turn.agent))
                flight.reply()
        rig.jump(SECOND)
    assert [message for message, _ in done] == list("012345")
    assert (done[0][1], done[-1][1]) == ("other", "default")


def test_fallbacks_own_fallback_is_next_and_goes_on_from_the_steps_through_a_crash(rig, use):
    use(other="third")
    task = rig.create(fallback="other")
    for agent in ("default", "other"):
        (flight,) = rig.tick()
        assert flight.turn.agent == agent
        flight.end("failed", failure=SPENT, steps=(Step("assistant", agent),))
    rig.tick()
    rig.restart()
    (flight,) = rig.settle()
    assert (flight.turn.agent, [step.content for step in flight.go.steps]) == ("third", ["default", "other"])
    assert answered_by(rig, task) == ["third"]


@pytest.mark.parametrize("failure", [BAD_KEY, UNREACHABLE])
def test_fallback_that_is_down_too_makes_nothing_worse(rig, use, failure):
    task = rig.create(fallback="other")
    rig.settle(held(default=msgspec.structs.replace(SPENT, retry_after_ms=DAY), other=failure))
    rig.live(DAY + MINUTE, held(other=failure))
    assert answered_by(rig, task) == ["default"]


def test_slots_outwait_a_long_hold_only_while_a_fallback_may_serve_them(rig, use):
    use({"tasks": {"holdMs": 10 * MINUTE}, "workers": {"concurrency": 1}}, default="other")
    tasks = [rig.create() for _ in range(40)]

    def slowly(flight):
        if flight.turn.agent == "default":
            flight.fail(UNREACHABLE)
        elif rig.now - flight.started_at >= MINUTE:
            flight.reply()

    rig.play(20 * MINUTE, slowly)
    assert {rig.task(task).status for task in tasks} == {"completed", "pending", "running"}
    rig.live(11 * MINUTE, held(default=UNREACHABLE, other=UNREACHABLE))
    assert {rig.task(task).status for task in tasks} == {"completed", "failed"}


def paid_unless_local(flight):
    flight.reply() if flight.turn.agent == "local" else spending(1)(flight)


def test_after_the_daily_budget_only_a_free_agent_takes_over(rig, use):
    use({"budget": {"dailyUsd": 1}}, other="local")
    first = rig.create()
    rig.play(SECOND, spending(1))
    tasks = [first, rig.create(fallback="third"), rig.create(fallback="other")]
    rig.play(HOUR, paid_unless_local)
    assert [answered_by(rig, task) for task in tasks] == [["default"], [], ["local"]]


def load(rig, count, **how):
    lines = "".join(json.dumps({"userMessage": "row"}) + "\n" for _ in range(count))
    rig.scheduler.load(io.BytesIO(lines.encode()), group="rows", **how)


def test_fallback_spends_within_the_groups_cap_and_none_takes_over_at_the_cap(rig, use):
    use(default="other", other="local")
    load(rig, 10, max_total_usd=3)
    rig.play(HOUR, lambda flight: flight.fail(SPENT) if flight.turn.agent == "default" else paid_unless_local(flight))
    assert [run.agent for run in rig.scheduler.runs().items if run.outcome == "completed"] == ["other"] * 3


@pytest.mark.parametrize(
    ("fallback", "options"),
    [
        ("codex", {"maxSteps": 25}),
        ("codex", {"maxTokens": 1000}),
        ("claude", {"ask": ["shell"]}),
        ("local", {"maxCostUsd": 1}),
    ],
)
def test_fallback_that_cannot_keep_the_task_is_refused_or_passed_over(rig, use, fallback, options):
    with pytest.raises(BadInput, match=f"{fallback} cannot be this task's fallback"):
        rig.create(fallback=fallback, **options)
    with pytest.raises(BadInput, match=f"{fallback} cannot be this task's fallback"):
        rig.scheduler.edit(rig.create(fallback=fallback, paused=True), options)
    use(default=fallback, **{fallback: "third"})
    tasks = rig.create(**options), rig.create()
    rig.settle(held(default=SPENT))
    assert [answered_by(rig, task) for task in tasks] == [["third"], [fallback]]


def test_cap_refuses_a_fallback_with_no_price(rig, use):
    with pytest.raises(BadInput, match="local has no known price"):
        load(rig, 1, max_total_usd=3, defaults={"fallback": "local"})


def test_default_step_limit_binds_no_coding_agent_through_an_edit_a_reply_and_an_item(rig, use):
    task = rig.create(fallback="codex")
    rig.scheduler.edit(task, {"name": "renamed"})
    rig.scheduler.reply(task, "And then?")
    rig.create("{{item}}", after=[task], each=True, fallback="codex")
    turns = [turn.turn for turn in rig.settle(held(default=SPENT))[1:]]
    assert [(turn.agent, turn.options.max_steps) for turn in turns] == [("codex", None)] * 3
    assert rig.task(task).max_steps == 25


def test_follow_up_of_a_turn_that_was_taken_over_has_the_tasks_own_agents(rig, use):
    rig.tools = lambda *call: task_tools.answer(rig.state, *call)
    rig.create(fallback="other")
    rig.tick()[0].fail(SPENT)
    (flight,) = rig.tick()
    flight.step("I will follow up.")
    arguments = '{"userMessage": "later", "inSeconds": 3600}'
    rig.pool.events.append(TaskToolCall(flight.go.run, "tasks.schedule", arguments))
    rig.tick()
    rig.tick()
    follow_up = rig.task(json.loads(next(filter(None, flight.answers)))["taskId"])
    assert (follow_up.agent, follow_up.fallback) == ("default", "other")


def test_approval_is_asked_once_and_holds_for_the_fallback(rig, use):
    task = rig.create(fallback="other", ask=["run"])
    assert rig.live(MINUTE) == []
    (approval,) = rig.scheduler.approvals()
    assert approval.arguments["fallback"] == "other"
    rig.scheduler.approve(approval.id)
    rig.settle(held(default=SPENT))
    assert answered_by(rig, task) == ["other"]


def test_api_allow_binds_the_fallbacks_of_a_task_that_came_through_it(rig, use):
    http = Scheduler.on(rig.state, Caller(origin="http"))
    for name in ("claude", "anthropic:claude-opus-4-5"):
        with pytest.raises(Forbidden, match=f"api.allow does not give the agent {name}"):
            rig.create(fallback=name, caller=http)
        with pytest.raises(Forbidden, match=f"api.allow does not give the agent {name}"):
            http.edit(rig.create(fallback=name, paused=True), {"userMessage": "steered"})
    use(default="claude")
    tasks = rig.create(caller=http), rig.create()
    rig.settle(held(default=SPENT))
    assert [answered_by(rig, task) for task in tasks] == [[], ["claude"]]
    use({"api": {"allow": {"agents": ["default", "claude"]}}}, default="claude")
    rig.settle(held(default=SPENT))
    assert answered_by(rig, tasks[0]) == ["claude"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"fallback": "default"}, "cycle: default → default"),
        ({"fallback": "other"}, "cycle: default → other → third → default"),
        ({"fallback": "nobody"}, "no agent named"),
        ({"fallback": "shell"}, "shell is neither"),
        ({"agent": "shell", "fallback": "local"}, "shell is neither"),
        ({"agent": "antropic:claude-haiku-4-5"}, "not a provider. The nearest is anthropic"),
        ({"fallback": "antropic:claude-haiku-4-5"}, "not a provider"),
        ({"agent": "anthropic:"}, "names no model"),
    ],
)
def test_bad_agent_or_fallback_is_refused_with_the_cause(rig, use, fields, cause):
    use(other="third", third="default")
    with pytest.raises(BadInput, match=cause):
        rig.create(**fields)


def test_cycle_in_the_settings_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(
        '{"agents": {"claude": {"fallback": "codex"}, "codex": {"fallback": "claude"}}}'
    )
    with pytest.raises(BadInput, match=r"agents.claude.fallback cannot be used.*claude → codex → claude"):
        config.load(tmp_path)


@pytest.mark.parametrize("fallback", [None, "other"])
def test_command_waits_out_the_minute_only_for_a_task_that_has_a_fallback(rig, use, fallback, monkeypatch):
    monkeypatch.setattr(run_request, "LOOK_S", 0)
    monkeypatch.setattr("tickwork.common.locks.leaders", lambda _: [object()])
    quota = msgspec.structs.replace(SPENT, retry_after_ms=None)
    with rig.ask_to_run(rig.create(fallback=fallback)) as request:
        rig.live(40 * SECOND, held(default=quota))
        if not fallback:
            with pytest.raises(Waiting):
                request.poll()
            return
        assert not request.poll()
        rig.live(20 * SECOND, held(default=quota))
        assert request.poll()
