"""A watch or a --once-per does each key once and loses none, and its follower gets each reply once.

Which slot has which item is left to the product, so these tasks have a store and leaders of their own, beside the
model's. The listings are real ones, of a feed or a folder that keeps changing.
"""

import json
from collections import Counter
from contextlib import ExitStack, suppress
from unittest import mock

from support.simulated import UNREACHABLE, Rig, every
from support.simulation.feature import Feature, move
from support.simulation.model import DAY, HOUR, MINUTE, SECOND, require
from tickwork.common.errors import Conflict, StoreError
from tickwork.workers.agents import listing
from tickwork.workers.protocol import Finished

_FEED = "http://news.invalid/feed"
_TRIES = 4
_NEVER_WORKS = "kk"


def _key_in(message):
    return message.split()[0].rpartition("/")[2].partition(".")[0]


class Watches(Feature):
    def __init__(self, world):
        super().__init__(world)
        self._rig, self._stack = None, ExitStack()
        self._listed, self._all = set(), []
        self._owed, self._done, self._replied = set(), set(), set()
        self._failures, self._forgiven = Counter(), set()
        self._received, self._polls = [], set()
        self._unheard = {}
        """By run: the keys that a poll has found, or the key of an item that has ended."""
        self._handed = {}
        self._calm = False

    def _open(self):
        (state := self.world.directory / "watches").mkdir(0o700)
        self._folder = self.world.directory / "watched"
        self._folder.mkdir()
        self._rig = rig = Rig(state, budget={"dailyCausedTurns": self.pick.choice((3, 500))})
        self._stack.enter_context(rig.scheduler)
        self._stack.enter_context(mock.patch.object(listing, "SETTLED_S", 0))
        self._kind, schedule = self.pick.choice(("feed", "folder", "parent")), every(10 * MINUTE)
        self._message = "{{item.path}}" if self._kind == "folder" else "{{item.id}}"
        own = {"watch": _FEED if self._kind == "feed" else str(self._folder), "schedule": schedule}
        if self._kind == "parent":
            self._root = rig.create("list", schedule, agent="program")
            own = {"after": [self._root], "each": True, "oncePer": "{{item.id}}"}
        self._task = rig.create(self._message, ask=["shell"], maxAttempts=1, **own)
        self._root = self._root if self._kind == "parent" else self._task
        self._follower = rig.create("digest", after=[self._task], on="any", agent="remind")

    @move(0.6)
    def watch_spell(self):
        if not self._rig:
            self._open()
        moves = {self._tick: 8, self._turn: 8, self._wait: 4, self._change_source: 3, self._fault: 1.5, self._owner: 1}
        for each in self.pick.choices(list(moves), list(moves.values()), k=60):
            each()

    # The source

    def _change_source(self):
        how = self.pick.choice(("add", "add", "add", "drop", "empty", "return", "rename"))
        if how == "add":
            self._all.append("k" * (len(self._all) + 1))
            self._listed.add(self._all[-1])
        elif how != "rename" and self._kind != "folder":
            kept = {"drop": 0.5, "empty": 0, "return": 1}[how]
            self._listed = {key for key in self._all if self.chance(kept)}
        if self._kind == "folder":
            files = {path.read_text(): path for path in self._folder.iterdir()}
            for key in sorted(self._listed):
                path = self._folder / f"{key}.{self.pick.getrandbits(32)}"
                if key not in files:
                    path.write_text(key)
                elif how == "rename":
                    files[key].rename(path)

    def _poll(self, flight):
        items = [{"id": key} for key in sorted(self._listed)]
        self._unheard[flight.go.run] = set(self._listed)
        if self._kind == "parent":
            flight.reply(json.dumps(items))
            return
        feed = listing.Feed(_FEED, None, json.dumps({"items": items}).encode()) if self._kind == "feed" else None
        cache = str(self.world.directory / "listing")
        request = listing.Request(flight.turn.options.watch, None, None, cache, flight.turn.digest, feed)
        flight.end("skipped", listing=listing.changes(request))
        if self.chance(0.2) and not self._calm:
            self.machine_restarted()

    # Turns

    def _turn(self):
        if flights := self._rig.pool.flights:
            self._end(self.pick.choice(flights))

    def _end(self, flight):
        task = flight.turn.task_id
        if task == self._follower:
            flight.reply()
        elif task == self._root:
            flight.fail("tool", source="tickwork") if self.chance(0.1) and not self._calm else self._poll(flight)
        else:
            self._unheard[flight.go.run] = key = _key_in(flight.turn.message)
            ends = [lambda: flight.reply(key)] * 3 + [lambda: flight.fail("tool")] * 2
            ends += [flight.ask, lambda: flight.end("skipped"), lambda: flight.fail(UNREACHABLE)]
            ends += [lambda: flight.end("skipped", skip_cause="Branches await review.")]
            (ends[3] if key == _NEVER_WORKS else ends[0] if self._calm else self.pick.choice(ends))()

    def _tick(self, *, commits=True):
        rig = self._rig
        self._received += [event for event in rig.pool.events if type(event) is Finished]
        if not commits:
            with suppress(StoreError), rig.failing_commits():
                rig.tick()
            return
        started = rig.tick()
        for event in self._received:
            self._committed(event, self._unheard.pop(event.run, None))
        self._received = []
        for flight in started:
            self._started(flight)
        self._check_polling()

    def _committed(self, event, about):
        if type(about) is set:
            self._owed |= about if event.run in self._polls else set()
        elif about and event.end in ("replied", "skipped") and not event.skip_cause:
            self._done.add(about)
            self._replied |= {about} if event.reply else set()
        elif about and event.failure and not event.failure.hold:
            self._failures[about] += 1

    def _started(self, flight):
        task = flight.turn.task_id
        if task == self._follower:
            replies = [each.text for each in flight.go.inputs if each.text and not each.failed]
            self._handed[flight.go.slot] = [reply for text in replies for reply in json.loads(text) if reply]
            handed = Counter(reply for each in self._handed.values() for reply in each)
            require(max(handed.values(), default=1) == 1, "inputs", "the follower of a watch got", handed)
        elif task == self._root:
            self._polls |= {flight.go.run} if self._rig.task(self._task).status != "paused" else set()
        else:
            self._owed.add(key := _key_in(flight.turn.message))
            self.tally["items of watches"] += 1
            require(key not in self._done, "doubled", "the item", key, "of a watch")
            require(self._failures[key] < _TRIES or key in self._forgiven, "bounds", key, "came back once more")

    def _check_polling(self):
        """No slot stays open for items that all wait for the owner."""
        waits = self._rig.store.column("SELECT wait_kind FROM tasks WHERE item_of AND completed_at IS NULL")
        query = "SELECT 1 FROM tasks w JOIN tasks i ON i.id = w.wait_key AND i.item_of = w.seq"
        require(set(waits) != {"approval"} or not self._rig.store.all(query), "idle", "a watch has stopped polling")

    # All else that happens

    def _wait(self):
        rig = self._rig
        rig.jump(self.pick.choice((SECOND, *[max(rig.leader.wake_at - rig.now, 0)] * 2, 10 * MINUTE, 5 * HOUR)))
        self._tick()

    def _fault(self):
        how = self.pick.choice(("restart", "restart", "worker", "commit", "cache", "prune"))
        if how == "restart":
            self.machine_restarted()
        elif how == "worker":
            self._rig.pool.kill(self._rig.pool.workers[0], "lost")
        elif how == "commit":
            self._tick(commits=False)
        elif how == "cache":
            (self.world.directory / "listing").unlink(missing_ok=True)
        else:
            self._rig.scheduler.prune(-DAY)

    def machine_restarted(self):
        if self._rig:
            self._rig.restart()
            self._received, self._unheard = [], {}

    def _owner(self):
        scheduler, how = self._rig.scheduler, self.pick.choice(("decide", "decide", "run", "pause", "edit"))
        if how == "decide":
            self._approve()
        elif self._rig.task(self._task).status == "paused":
            self._revive(scheduler.resume)
        elif how == "run":
            with suppress(Conflict):
                self._rig.run_now(self._root)
        elif how == "pause":
            self._polls.clear()
            scheduler.pause(self._task)
        else:
            self._revive(scheduler.edit, {"userMessage": f"{self._message} {self.pick.getrandbits(32)}"})

    def _revive(self, change, *arguments):
        """A poll in flight may be dropped, and an item that was given up is tried again."""
        self._polls.clear()
        self._forgiven |= {key for key, failures in self._failures.items() if failures >= _TRIES}
        change(self._task, *arguments)

    def _approve(self):
        for approval in self._rig.scheduler.approvals():
            self._rig.scheduler.approve(approval.id)

    def calm(self):
        if not self._rig or self._calm:
            return
        self._calm, rig = True, self._rig
        rig.configure(budget={"dailyCausedTurns": 500})
        if rig.task(self._task).status == "paused":
            self._revive(rig.scheduler.resume)
        for _ in range(40):
            self._approve()
            for flight in list(rig.pool.flights):
                self._end(flight)
            rig.jump(0 if rig.pool.events else 10 * MINUTE)
            self._tick()
        # A turn that is interrupted too often fails too, with no word from its worker.
        query = "SELECT t.message FROM runs JOIN tasks t ON t.seq = task WHERE item_of AND error_category = 'crash'"
        cut_off = Counter(map(_key_in, rig.store.column(f"{query} AND outcome = 'failed'")))
        given_up = {key for key, failures in (self._failures + cut_off).items() if failures >= _TRIES}
        require(not (lost := (self._owed | self._listed) - self._done - given_up), "lost", "a watch never did", lost)
        handed = {reply for each in self._handed.values() for reply in each}
        require(handed == self._replied, "inputs", "the follower of a watch missed", self._replied - handed)

    def close(self):
        self._stack.close()
