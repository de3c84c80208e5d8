"""A real `serve` watches a real folder, and is killed at each stage of its work."""

import os
import signal
from hashlib import sha256

from support.servers import eventually


def test_each_file_is_done_once_through_kills_renames_and_a_slow_writer(deployment, scheduler):
    def results():
        return {each.key: each.result for each in scheduler.results("scans") if each.status == "completed"}

    def polls():
        return sum(run.count for run in scheduler.runs("scans").items if run.outcome == "skipped")

    (folder := deployment.home / "scans").mkdir()
    for number in range(6):
        (folder / f"{number}.txt").write_text(f"scan {number}")
    gate = deployment.home / "open"
    command = f'touch started; until test -e {gate}; do sleep 0.05; done; cat "{{{{item.path}}}}" && echo scan >> done'
    deployment.task("create", "--name", "scans", "--agent", "shell", "--watch", "scans", "--every", "1s", command)

    with (folder / "slow.txt").open("w", buffering=1) as slow:

        def while_writing(probe):
            slow.write("\n")
            return probe()

        for stage in (lambda: scheduler.get("scans").status == "running", (deployment.home / "started").exists):
            with deployment.serving() as (serve, _):
                eventually(lambda stage=stage: while_writing(stage))
                os.kill(serve.pid, signal.SIGKILL)
        # Whichever of these have an item already, it fails on the old name and comes back under the new one.
        for number in range(3):
            (folder / f"{number}.txt").rename(folder / f"renamed {number}.txt")
        slow.write("whole")
    with deployment.serving():
        eventually(lambda: scheduler.list(group="scans", status=["running"]).items)
        gate.touch()
        eventually(lambda: len(results()) == 7)
        before = polls()
        eventually(lambda: polls() > before + 1)
    assert sorted(reply.strip() for reply in results().values()) == [*(f"scan {n}" for n in range(6)), "whole"]
    assert (deployment.home / "done").read_text().count("scan") == 7


def test_file_that_changes_while_its_item_waits_is_known_by_the_content_that_was_read(deployment, scheduler):
    def write(text):
        (file := folder / "a.txt").write_text(text)
        os.utime(file, (0, 0))

    (folder := deployment.home / "scans").mkdir()
    write("first")
    fields = {"name": "scans", "agent": "shell", "watch": "scans", "ask": ["run"], "userMessage": 'cat "{{item.path}}"'}
    scheduler.create(fields | {"schedule": {"kind": "every", "everyMs": 3_600_000}})
    with deployment.serving(), scheduler.ask_to_run(scheduler.find("scans")):
        (approval,) = eventually(scheduler.approvals)
        write("second")
        scheduler.approve(approval.id)
        eventually(lambda: [each.result for each in scheduler.results("scans")] == ["second"])
    assert [each.key for each in scheduler.results("scans")] == [sha256(b"second").hexdigest()[:32]]
