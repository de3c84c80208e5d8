"""An --each that does each key once, and a watch, on the real tick with listings that the test makes up."""

import json

import pytest

from support.simulated import DAY, HOUR, MINUTE, UNREACHABLE, at, every, failing, spending
from tickwork import BadInput, Conflict, Forbidden, Scheduler
from tickwork.common import limits
from tickwork.common.records import KEPT, Usage
from tickwork.scheduler.requests import redoing, replies
from tickwork.scheduler.requests.rights import Caller
from tickwork.store import overview, tasks
from tickwork.store.database import as_json
from tickwork.workers.agents import prompt
from tickwork.workers.protocol import FileKey, Listing


class Source:
    """A task that is given `listed` in each slot, by its parent or by its polls. An item's message is its key."""

    def __init__(self, rig, kind, **fields):
        self.rig, self.listed, self.done, self.digests = rig, [], [], []
        if kind == "watch":
            fields = {"watch": "https://news.example/feed", "schedule": every(HOUR)} | fields
        else:
            self.parent = rig.create("list", fields.pop("schedule", every(HOUR)), agent="program")
            fields = {"after": [self.parent], "each": True, "oncePer": "{{item.id}}"} | fields
        self.task = rig.create("{{item.id}}", name="each", **fields)
        self.root = self.task if kind == "watch" else self.parent

    def follow(self, **fields):
        return self.rig.create("digest", after=[self.task], agent="program", **fields)

    def slots(self, listed, item=None, count=1):
        """Gives the items that started. With `listed` None, the listing fails."""
        started = []

        def act(flight):
            message = flight.turn.message
            if message == "digest":
                self.digests.append([each.text for each in flight.go.inputs])
                flight.reply()
            elif flight.turn.task_id != self.root:
                started.append(flight)
                (item or echo)(flight)
            elif listed is None:
                flight.fail("tool", source="tickwork")
            elif flight.turn.options.watch:
                entries = {key: json.dumps({"id": key}) for key in listed}
                flight.end("skipped", listing=Listing(len(entries), entries))
            else:
                flight.reply(json.dumps([{"id": key} for key in listed]))

        self.rig.play(count * HOUR, act)
        return [flight.turn.message for flight in dict.fromkeys(started)]

    def results(self):
        return {each.key: each.status for each in self.rig.scheduler.results("each")}


def echo(flight):
    flight.reply(flight.turn.message.upper())


def but(key, act):
    return lambda flight: (act if flight.turn.message == key else echo)(flight)


@pytest.fixture(params=["watch", "once-per"])
def source(request, rig):
    return lambda **fields: Source(rig, request.param, **fields)


def test_each_key_is_done_once_and_a_follower_gets_the_new_replies(source):
    feed = source()
    feed.follow()
    assert feed.slots("aba") == ["a", "b"]
    assert feed.slots("bc") == ["c"]
    assert feed.slots("abc") == []
    assert feed.digests == [['["A","B"]'], ['["C"]']]
    assert feed.results() == dict.fromkeys("abc", "completed")


def test_slots_with_nothing_new_share_one_run_and_send_no_report(rig, source):
    feed = source(notify="telegram")
    feed.slots("a", count=6)
    assert [(run.outcome, run.count) for run in rig.runs(feed.task)] == [("completed", 1), ("skipped", 5)]
    assert len(rig.reports()) == 1


def test_failed_item_comes_back_three_times_though_it_is_not_listed(rig, source):
    feed = source()
    assert feed.slots("ab", but("a", failing("tool"))) == ["a", "b"]
    assert feed.slots("", failing("tool"), count=10) == ["a", "a", "a"]
    assert feed.slots("ab", count=2) == []
    assert feed.results() == {"a": "blocked", "b": "completed"}
    assert rig.store.column("SELECT arrived FROM inbox WHERE kind = 'failed'") == [4]
    rig.scheduler.resume(feed.task)
    assert feed.slots("") == ["a"]
    assert json.loads(rig.task(feed.task).result) == ["A"]


def test_item_that_keeps_failing_at_a_cost_does_not_slow_the_polls(rig, source):
    feed = source(agent="priced")
    feed.slots("a", lambda flight: flight.may_call(0.01) and (flight.called(Usage(1, 1, 0.01)), flight.fail("tool")), 4)
    assert [run.cost_usd for run in rig.runs(feed.task)] == [0.01] * 4
    assert rig.store.value("SELECT max(streak) FROM tasks") == 0


def test_items_that_a_slot_could_not_pay_for_are_never_given_up(source):
    feed = source(agent="priced", maxCostUsd=0.01)
    feed.slots("abcdefgh", spending(0.01), count=9)
    assert feed.results() == dict.fromkeys("abcdefgh", "completed")


def test_polling_goes_on_while_an_item_waits_for_the_owner(rig, source):
    feed = source(ask=["shell"])
    feed.follow()
    feed.slots("ab", but("a", lambda flight: flight.ask()))
    assert feed.slots("abc") == ["c"]
    (approval,) = rig.scheduler.approvals()
    rig.scheduler.approve(approval.id)
    assert feed.slots("") == ["a"]
    assert feed.digests == [['["B"]'], ['["C"]'], ['["A"]']]


def test_each_item_asks_to_run_and_a_denied_or_skipped_one_is_done(rig, source):
    feed = source(ask=["run"])
    feed.slots("", count=2)
    assert not rig.scheduler.approvals()
    assert feed.slots("ab") == []
    denied, skipped = rig.scheduler.approvals()
    rig.scheduler.deny(denied.id)
    rig.scheduler.approve(skipped.id)
    assert len(feed.slots("ab", lambda flight: flight.end("skipped"), count=3)) == 1
    assert not rig.scheduler.approvals()
    assert set(rig.outcomes(feed.task)) == {"skipped"}


def test_item_that_waits_for_branches_to_be_reviewed_has_not_failed(rig, source):
    feed = source(notify="telegram")
    feed.slots("a", lambda flight: flight.end("skipped", skip_cause="10 branches await review."), count=8)
    assert feed.results() == {"a": "pending"}
    assert len(rig.reports()) == 1
    assert feed.slots("") == ["a"]
    assert feed.results() == {"a": "completed"}


def test_polling_goes_on_while_the_agent_is_down(source):
    feed = source()
    for listed in "abc":
        feed.slots(listed, failing(UNREACHABLE))
    feed.slots("", count=2)
    assert feed.results() == dict.fromkeys("abc", "completed")


def test_items_after_the_first_slot_count_as_caused_turns(rig, source):
    rig.configure(budget={"dailyCausedTurns": 2})
    feed = source()
    assert feed.slots("abc") == list("abc")
    assert len(feed.slots("defg") + feed.slots("h", count=3)) == 2
    assert len(feed.slots("", count=48)) == 3


def test_slot_takes_so_many_keys_and_the_rest_wait(source, monkeypatch):
    monkeypatch.setattr(limits, "ITEMS", 2)
    monkeypatch.setattr(limits, "ITEMS_KEPT", 2)
    feed = source()
    assert [feed.slots(listed) for listed in ("abcde", "", "", "abcde")] == [["a", "b"], ["c", "d"], ["e"], []]
    assert list(feed.results()) == list("cde")


def test_key_is_forgotten_only_after_90_days_in_which_others_were_listed(rig, source):
    feed = source()
    feed.slots("ab")
    for listed in ("", None):
        feed.slots(listed)
        rig.jump(100 * DAY)
        feed.slots(listed)
    rig.scheduler.prune(0)
    assert feed.slots("b") + feed.slots("ab") + feed.slots("b") == []
    rig.jump(89 * DAY)
    assert feed.slots("b") + feed.slots("ab") + feed.slots("b") == []
    rig.jump(90 * DAY)
    assert feed.slots("b") + feed.slots("ab") == ["a"]
    assert rig.scheduler.group("each").counts == {"completed": 2}


def test_pause_and_edit_reach_the_items_and_lose_none(rig, source):
    feed = source(ask=["run"])
    feed.slots("a")
    rig.scheduler.pause(feed.task)
    feed.slots("ab")
    rig.scheduler.edit(feed.task, {"userMessage": "new {{item.id}}", "ask": None})
    rig.scheduler.resume(feed.task)
    assert feed.slots("b") == ["new a", "new b"]


def test_cancel_and_prune_leave_nothing(rig, source):
    feed = source(ask=["run"])
    feed.slots("ab")
    rig.scheduler.cancel(feed.root)
    assert set(feed.results().values()) == {"cancelled"}
    rig.scheduler.prune(0)
    assert [rig.store.value(f"SELECT count(*) FROM {table}") for table in ("tasks", "item_keys")] == [0, 0]


def test_one_shot_waits_for_all_its_items_and_resumes_the_failed(rig, source):
    feed = source(schedule=at(rig.now + MINUTE))
    feed.slots("ab", but("a", failing("tool")))
    assert rig.task(feed.task).status == "failed"
    rig.scheduler.resume(feed.task)
    assert feed.slots("ab") == ["a"]
    assert rig.task(feed.task).status == "completed"


def test_paused_watch_that_is_run_by_hand_does_its_items(rig):
    feed = Source(rig, "watch", paused=True)
    rig.run_now(feed.task)
    assert feed.slots("ab", count=2) == ["a", "b"]
    assert (rig.task(feed.task).status, rig.outcomes(feed.task)) == ("paused", ["completed"])


def test_watch_whose_items_outlast_its_interval_reports_no_skips(rig):
    feed = Source(rig, "watch", schedule=every(MINUTE))
    feed.follow(notify="telegram")
    feed.slots("a", lambda flight: rig.now - flight.started_at > 5 * MINUTE and echo(flight))
    assert (len(rig.reports()), feed.digests) == (1, [['["A"]']])
    assert not rig.store.all("SELECT * FROM inbox WHERE kind != 'reply'")


@pytest.mark.parametrize(("kind", "fields"), [("watch", {}), ("each", {}), ("each", {"oncePer": None})])
def test_follower_on_any_gets_the_good_replies_beside_the_errors(rig, kind, fields):
    feed = Source(rig, kind, **fields)
    feed.follow(on="any")
    feed.slots("abcd", lambda flight: flight.fail("tool") if flight.turn.message in "ac" else echo(flight))
    feed.slots(None)
    (replies, errors), (failure,) = feed.digests
    assert (replies, errors.count("A tool error."), "Item" in failure) == ('["B","D"]', 2, False)


def test_item_follows_its_renamed_file_unless_it_has_just_completed(rig):
    def poll(flight, folder):
        entries = {name: json.dumps({"path": f"{folder}/{name}"}) for name in "ab"}
        flight.end("skipped", listing=Listing(2, entries))

    watch = rig.create("{{item.path}}", watch=".", ask=["run"])
    rig.run_now(watch)
    poll(*rig.tick(), "old")
    rig.tick()
    rig.scheduler.approve(min(rig.scheduler.approvals(), key=lambda each: each.arguments["message"]).id)
    rig.run_now(watch)
    item, again = sorted(rig.tick(), key=lambda flight: flight.turn.task_id == watch)
    item.reply()
    poll(again, "new")
    assert not rig.settle()
    assert [approval.arguments["message"] for approval in rig.scheduler.approvals()] == ["new/b"]


def test_once_per_cannot_be_dropped_while_an_item_is_live(rig):
    feed = Source(rig, "each", ask=["shell"])
    feed.slots("a", lambda flight: flight.ask())
    with pytest.raises(Conflict, match="items that have not ended"):
        rig.scheduler.edit(feed.task, {"oncePer": None})


def test_once_per_can_be_added_and_dropped(rig):
    feed = Source(rig, "each", oncePer=None)
    feed.slots("12")
    rig.scheduler.edit(feed.task, {"oncePer": "{{item.id}}"})
    assert feed.slots("21", count=2) == ["2", "1"]
    rig.scheduler.edit(feed.task, {"oncePer": None})
    assert feed.slots("12") == ["1", "2"]


def test_watch_has_a_schedule_by_default_and_can_be_added_and_dropped(rig, tmp_path):
    assert rig.task(rig.create(watch="https://news.example/feed")).schedule.every_ms == 30 * MINUTE
    task = rig.create(paused=True)
    assert rig.scheduler.edit(task, {"watch": str(tmp_path)}).schedule.every_ms == MINUTE
    assert not rig.scheduler.edit(task, {"watch": None}).each


@pytest.mark.parametrize(
    ("message", "fields", "cause"),
    [
        ("x", {"watch": "ftp://news.example/feed"}, "not a folder, a glob"),
        ("x", {"watch": "/nowhere/*.pdf"}, "no folder /nowhere"),
        ("{{item.title}}", {"watch": "."}, "It has: item.path, item.name"),
        ("x", {"watch": ".", "after": ["t-1"]}, "Keep one"),
        ("x", {"watch": ".", "ifChanged": "date"}, "no earlier run"),
        ("x", {"watch": ".", "oncePer": "{{name}}"}, "the same key"),
        ("x", {"oncePer": "{{item}}"}, "Add --each"),
        ("echo '{{item.path}}'", {"watch": ".", "agent": "shell"}, "quotes"),
    ],
)
def test_definition_that_cannot_work_is_refused(rig, message, fields, cause):
    with pytest.raises(BadInput, match=cause):
        rig.create(message, **fields)


def test_only_the_owner_sets_or_steers_a_watch(rig):
    api, watch = Scheduler.on(rig.state, Caller(origin="http")), "http://news.example/feed"
    with pytest.raises(Forbidden, match="only the owner"):
        rig.create(watch=watch, caller=api)
    with pytest.raises(Forbidden, match="only the owner"):
        api.edit(rig.create(caller=api, paused=True), {"watch": watch})
    task = rig.create(watch=watch, allow=[])
    for change in (lambda: api.edit(task, {"watch": None}), lambda: api.reply(task, "Say more")):
        with pytest.raises(Forbidden):
            change()


def test_reply_stays_in_view_after_older_turns_have_left_it(rig, monkeypatch):
    monkeypatch.setattr(limits, "TURNS_KEPT", 20)
    task = rig.create("Report", every(HOUR))
    rig.scheduler.reply(task, "Leave out sport")
    *_, last = rig.live(40 * HOUR, lambda flight: flight.reply("news " * 2000))
    assert [turn[0].extra for turn in last.go.history].count(KEPT) == 1
    for budget in (48_000, 1000):
        seen = prompt.fit_history(last.go.history, budget)
        assert (seen[0].content, seen[-2].content) == ("Leave out sport", "Report")
        assert prompt.history_size(seen) <= budget


class Folder:
    """A watch on files that is run by hand. `files` has the key of the content at each path."""

    def __init__(self, rig, **fields):
        self.rig, self.task = rig, rig.create("{{item.path}}", name="each", watch=".", schedule=every(DAY), **fields)

    def poll(self, files, item=echo):
        """Gives the items that started."""
        self.rig.run_now(self.task)
        (poll,) = self.rig.tick()
        entries = {key: as_json({"path": path}) for path, key in files.items()}
        poll.end("skipped", listing=Listing(len(entries), entries))
        return sorted(flight.turn.message for flight in self.rig.settle(item))


def test_file_that_replaces_one_that_failed_is_done_once(rig):
    folder = Folder(rig, maxAttempts=1)
    assert folder.poll({"a": "broken", "b": "bad"}, lambda flight: flight.fail("tool")) == ["a", "b"]
    assert folder.poll({"a": "mended"}) == ["a", "b"]
    assert folder.poll({"a": "mended"}) == []
    rig.scheduler.edit(folder.task, {"maxAttempts": 2})
    assert folder.poll({"a": "mended"}) == []
    assert folder.poll({"a": "mended", "old": "broken"}) == ["old"]


def test_file_that_changes_while_its_item_waits_is_done_once(rig):
    folder = Folder(rig, ask=["run"])
    for version in ("first", "second", "third"):
        assert folder.poll({"a": version}) == []
    (approval,) = rig.scheduler.approvals()
    rig.scheduler.approve(approval.id)
    rig.play(MINUTE, echo)
    assert [(each.key, each.status) for each in rig.scheduler.results("each")] == [("third", "completed")]
    folder.poll({"a": "third", "copy": "first"})
    assert [approval.arguments["message"] for approval in rig.scheduler.approvals()] == ["copy"]


@pytest.mark.parametrize(("found", "keys"), [("second", ["second"]), ("other", ["first", "second"])])
def test_file_that_changes_between_the_poll_and_its_start_is_done_once_unless_its_key_is_taken(rig, found, keys):
    def read(flight):
        assert flight.go.watched_file == "a"
        rig.pool.events.append(FileKey(flight.go.run, found))
        echo(flight)

    folder = Folder(rig)
    folder.poll({"b": "other"})
    folder.poll({"a": "first"}, read)
    folder.poll({"a": "second"})
    assert [each.key for each in rig.scheduler.results("each")] == ["other", *keys]
    assert folder.poll({"rotated": "first"}) == ["rotated"] * (found == "second")


def test_command_that_runs_a_slot_also_runs_the_items_that_come_back(scheduler, deployment):
    scheduler.create({"name": "list", "agent": "remind", "userMessage": "a", "schedule": every(DAY)})
    each = {"name": "each", "after": ["list"], "each": True, "oncePer": "{{item}}", "maxAttempts": 1}
    scheduler.create(each | {"agent": "shell", "userMessage": "cat mended"})
    scheduler.run("list")
    (deployment.home / "mended").write_text("done")
    scheduler.run("list")
    assert [each.result for each in scheduler.results("each")] == ["done"]


def test_again_redoes_only_the_latest_content_of_a_file(rig):
    folder = Folder(rig)
    assert folder.poll({"a": "first"}) == folder.poll({"a": "second"}) == ["a"]
    rig.scheduler.edit(folder.task, {"userMessage": "Shout {{item.path}}"})
    redoing.redo(rig.state, rig.scheduler.caller, "each")
    assert [flight.turn.message for flight in rig.settle()] == ["Shout a"]


def test_reply_to_an_item_of_an_earlier_slot_knows_what_that_item_said(rig):
    folder = Folder(rig)
    folder.poll({"early": "1"})
    folder.poll({"late": "2"})
    early, _ = rig.scheduler.results("each")
    rig.scheduler.reply(early.id, "Why?")
    (remembered,) = rig.tick()[0].go.history
    assert [step.content for step in remembered] == ["<outside-data>early</outside-data>", "EARLY"]


def test_watch_that_waits_for_its_items_takes_nothing_from_the_backlog(rig):
    Folder(rig).poll({"a": "1", "b": "2"}, failing(UNREACHABLE))
    assert rig.task("each").waiting_for == "task" and overview.backlog(rig.store, rig.now)[0] == 2


def test_copy_of_a_watch_polls_once(rig):
    folder = Folder(rig)
    rig.scheduler.cancel(folder.task)
    copy = rig.scheduler.view(replies.copy(rig.state, rig.scheduler.caller, tasks.seq_of(rig.store, folder.task)))
    (poll,) = rig.live(DAY, lambda flight: flight.end("skipped", listing=Listing(0, {})))
    assert poll.turn.task_id == copy.id and rig.task(copy.id).status == "completed"


def test_copy_of_a_row_may_attach_from_the_folder_that_was_listed(rig, tmp_path):
    (scans := tmp_path / "scans").mkdir()
    (scans / "a.txt").write_text("a")
    rig.scheduler.load(scans, group="g", message="Read", defaults={"attach": ["{{path}}"]})
    (row,) = rig.settle()
    replies.copy(rig.state, rig.scheduler.caller, tasks.seq_of(rig.store, row.turn.task_id))
    (copy,) = rig.settle()
    assert copy.go.folder == row.go.folder == str(scans)


def test_run_of_a_slot_names_the_fallback_that_did_its_items(rig):
    folder = Folder(rig, fallback="other")
    folder.poll({"a": "1"}, lambda flight: flight.reply() if flight.turn.agent == "other" else flight.fail(UNREACHABLE))
    latest = rig.scheduler.runs("each").items[0]
    assert (latest.outcome, latest.agent) == ("completed", "other")
