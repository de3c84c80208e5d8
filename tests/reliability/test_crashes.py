"""Kill and freeze real processes at random moments, and judge by the log that the turns write."""

import os
import random
import time

import pytest

from support.chain_crashes import ITEMS, ChainJudge, ChainRig, asking_model
from support.crash_judge import Judge
from support.crash_rig import Rig, stepping_model, survivors
from support.servers import eventually

SOAK = bool(os.environ.get("TICKWORK_SOAK"))
SEED = int(os.environ.get("CRASH_SEED", "1"))
KINDS = ("leader", "worker", "writer", "freeze", "leader+workers")
LEADING = {"serve": (("serve", "--port", "0"), 1), "commands": (("task", "run", "--all-pending"), 2)}


def inflict_faults(rig, kinds):
    """A soak makes 250 or more."""
    chance = random.Random(SEED)
    faults = list(kinds) * (-(-250 // len(kinds)) if SOAK else 1)
    chance.shuffle(faults)
    with rig.running():
        for number, kind in enumerate(faults):
            # The others come hard upon the last fault, during start-up and recovery.
            if number % 4 != 3:
                rig.await_progress()
            time.sleep(chance.uniform(0, 0.2))
            eventually(lambda kind=kind: rig.inflict(kind, chance), f"a victim for {kind}")


@pytest.mark.parametrize("leading", LEADING if SOAK else ["serve"])
def test_crashes_lose_nothing_overlap_nothing_and_repeat_only_the_step_in_flight(
    deployment, scheduler, configure, model, leading
):
    model.script = stepping_model
    configure(
        agents={"default": {"url": model.url}, "step": {"command": ["sh", "step.sh"]}},
        api={"workdir": str(deployment.home), "allow": {"agents": ["step", "default"], "grants": ["shell"]}},
        tasks={"maxAttempts": 1000, "backoffMaxMs": 20, "staleAfterMs": 1500 if SOAK else 1000},
        workers={"count": 2},
    )
    command, copies = LEADING[leading]
    rig = Rig(deployment, scheduler, command, copies=copies, seed=SEED)
    inflict_faults(rig, KINDS)

    tasks = {task.id: task for task in scheduler.list(limit=10**6).items}
    runs = scheduler.runs(limit=10**6).items
    silenced = [int(tasks[run.task_id].user_message.split()[1]) for run in runs if "silent" in (run.error or "")]
    given_up = [
        tasks.pop(task.id) for task in list(tasks.values()) if "interrupted 10 times" in (task.last_error or "")
    ]
    assert all(count >= 10 for count in scheduler.state.store.column(CUT_OFF_TOO_OFTEN))  # That is the stated limit.
    judge = Judge(rig.log.read_text(), silenced, [int(task.user_message.split()[1]) for task in given_up])
    print(judge.figures(), {"runs": len(runs), "runs on silent workers": len(silenced)})
    assert judge.breaches == []
    assert {(task.status, task.last_error) for task in tasks.values()} == {("completed", None)}
    assert sorted(run.task_id for run in runs if run.outcome == "completed") == sorted(tasks)
    assert scheduler.state.store.column("PRAGMA integrity_check") == ["ok"]
    eventually(lambda: not survivors(deployment), "every process to end")
    # A worker whose leader dies in the act of starting it ends in the library's EOFError.
    errors = rig.errors.read_text()
    assert errors.count("Traceback") == errors.count("EOFError: Ran out of input"), errors


FIRST, SECOND = "begin s 1 0 10; end s 1 0 10", "begin s 2 0 20; end s 2 0 20"
AGAIN, CRASH = "begin s 1 0 11; end s 1 0 11", "fault worker; done worker"


@pytest.mark.parametrize(
    ("log", "breaches"),
    [
        (f"ack a; {FIRST}; {CRASH}; {AGAIN}; {SECOND}", []),
        (CRASH, []),
        (f"ack a; {FIRST}", ["lost"]),
        (f"ack a; begin s 1 0 10; {CRASH}; {SECOND}", ["lost"]),
        (FIRST, ["partial"]),
        (f"{SECOND}; {FIRST}", ["order"]),
        (f"begin s 1 0 10; {CRASH}; {AGAIN}; end s 1 0 10; {SECOND}", ["overlap"]),
        (f"{FIRST}; clash s 2 0 20; {SECOND}", ["overlap"]),
        (f"{FIRST}; {AGAIN}; {SECOND}", ["repeat"]),
        (f"{FIRST}; {CRASH}; {AGAIN}; {AGAIN}; {SECOND}", ["repeat"]),
        (f"{CRASH}; {FIRST}; {SECOND}; {SECOND}", ["repeat"]),
        (f"{FIRST}; fault writer; done writer; {AGAIN}; {SECOND}", ["repeat"]),
    ],
)
def test_judge_finds_each_kind_of_breach(log, breaches):
    judge = Judge(f"offer a s 1 1; offer a s 2 1; {log}".replace("; ", "\n"))
    assert [breach.partition(":")[0] for breach in judge.breaches] == breaches


ENDINGS = """
SELECT status, count(*) FILTER (WHERE outcome = 'completed'), t.message, last_error
FROM tasks t LEFT JOIN runs r ON task = t.seq GROUP BY t.seq
"""
CUT_OFF_TOO_OFTEN = """
SELECT count(*) FROM runs r JOIN tasks t ON task = t.seq WHERE last_error LIKE 'The turn was interrupted 10 times%'
GROUP BY task
"""


@pytest.mark.parametrize("leading", LEADING if SOAK else ["serve"])
def test_crashes_lose_no_item_start_no_join_early_and_run_only_approved_calls_once(
    deployment, scheduler, configure, model, leading
):
    model.script = asking_model
    configure(tasks={"maxAttempts": 1000, "backoffMaxMs": 20, "staleAfterMs": 1500}, workers={"count": 2})
    command, copies = LEADING[leading]
    rig = ChainRig(deployment, scheduler, command, copies=copies, seed=SEED)
    inflict_faults(rig, [kind for kind in KINDS if kind != "writer"])

    # Ten crashes can hit one turn before its next step. That is the stated limit, and it stops the turn's chain.
    store = scheduler.state.store
    unfinished = [ending for ending in store.all(ENDINGS) if ending[:2] != ("completed", 1)]
    assert [ending for ending in unfinished if ending[1] or "interrupted 10 times" not in ending[3]] == []
    assert all(runs >= 10 for runs in store.column(CUT_OFF_TOO_OFTEN))
    stopped = {message.split()[2] for _, _, message, _ in unfinished if message.startswith('echo "join')}
    judge = ChainJudge(rig.log.read_text(), stopped)
    print(dict(judge.counts))
    assert judge.breaches == []
    assert judge.counts["call"] and judge.counts["join"]
    eventually(lambda: not survivors(deployment), "every process to end")


ENDS = "; ".join(f"begin 1 {item} r{item}; end 1 {item} r{item}" for item in range(1, ITEMS + 1))
JOIN = "join 1 [" + ",".join(f'"1{item}"' for item in range(1, ITEMS + 1)) + "]"


@pytest.mark.parametrize(
    ("log", "breaches"),
    [
        (f"begin 1 1 r0; {ENDS}; {JOIN}; approve c; call c; deny d", []),
        (ENDS, ["lost"]),
        (f'{ENDS}; join 1 ["11"]', ["lost"]),
        (f"{ENDS}; begin 1 1 r1; {JOIN}", ["doubled"]),
        (f"{ENDS}; {JOIN}; begin 1 1 r9", ["doubled"]),
        (f"begin 1 1 r1; {JOIN}", ["early"]),
        (f"{ENDS}; {JOIN}; approve c; call c; call c", ["twice"]),
        (f"{ENDS}; {JOIN}; deny c; call c", ["unapproved"]),
    ],
)
def test_chain_judge_finds_each_kind_of_breach(log, breaches):
    judge = ChainJudge(f"offer 1; {log}".replace("; ", "\n"))
    assert [breach.partition(":")[0] for breach in judge.breaches] == breaches
