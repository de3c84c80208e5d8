"""Judges a crash test by its log alone. Every process appends whole lines, so the log's order is the real order.

offer BATCH SESSION TASK STEPS    a writer is about to store this task; tasks are numbered as they are offered
ack BATCH                         the writer was told that the batch is stored
begin SESSION TASK STEP PID       written by the turn itself, as are the next two
end SESSION TASK STEP PID
clash SESSION TASK STEP PID       the step found its session's file lock taken
fault KIND, done KIND             just before a signal is sent, and just after
"""

from collections import Counter, defaultdict
from typing import NamedTuple


class Begin(NamedTuple):
    line: int
    step: tuple[int, int]
    pid: str


class Judge:
    """`silenced` counts, by task, the runs whose worker the leader itself killed: each is a crash too.

    The tasks that are `given_up` have a recorded failure, so they are not lost.
    """

    def __init__(self, log, silenced=(), given_up=()):
        self.breaches = []
        self.repeats = 0
        self.faults = Counter()
        self.acknowledged = set()
        self.batches = defaultdict(set)
        self.begins = defaultdict(list)
        self._ended = set()
        self._crashes = []
        self._silenced = Counter(silenced)
        for line, text in enumerate(log.splitlines()):
            self._read(line, *text.split())
        self._check_batches(given_up)
        for session, begins in self.begins.items():
            self._check_session(session, begins)

    def figures(self):
        tasks = {task for batch in self.acknowledged for task, _ in self.batches[batch]}
        steps = sum(map(len, self.begins.values()))
        return {"faults": dict(self.faults), "acknowledged tasks": len(tasks), "steps": steps, "repeats": self.repeats}

    def _read(self, line, *words):
        match words:
            case "offer", batch, _, task, steps:
                self.batches[batch] |= {(int(task), step) for step in range(int(steps))}
            case "ack", batch:
                self.acknowledged.add(batch)
            case "begin", session, task, step, pid:
                self.begins[session].append(Begin(line, (int(task), int(step)), pid))
            case "end", session, task, step, pid if self.begins[session][-1].pid == pid:
                self._ended.add((int(task), int(step)))
            case "end" | "clash", session, task, _, _:
                self.breaches.append(f"overlap: task {task} ran beside another turn of {session} (line {line})")
            case "fault", kind:
                self.faults[kind] += 1
                self._crashes += [[line, line]] if kind != "writer" else []
            case "done", kind:
                if kind != "writer":
                    self._crashes[-1][1] = line
            case _:
                raise ValueError(f"line {line} of the log is {words}")

    def _check_batches(self, given_up):
        for batch, offered in self.batches.items():
            steps = {step for step in offered if step[0] not in given_up}
            if (missing := steps - self._ended) and batch in self.acknowledged:
                self.breaches.append(f"lost: the acknowledged steps {sorted(missing)} never ran to their end")
            elif missing and missing != steps:
                self.breaches.append(f"partial: only some of batch {batch} ran")

    def _check_session(self, session, begins):
        unused = list(self._crashes)
        for index, (earlier, begin) in enumerate(zip(begins, begins[1:], strict=False)):  # noqa: RUF007
            if begin.step < earlier.step:
                self.breaches.append(f"order: {session} ran {begin.step} after {earlier.step} (line {begin.line})")
            elif begin.step == earlier.step:
                self.repeats += 1
                # A worker may start one more step after its leader's death, so the crash may precede `earlier`.
                since = begins[index - 1].line if index else 0
                if crash := next((each for each in unused if each[1] > since and each[0] < begin.line), None):
                    unused.remove(crash)
                elif self._silenced[begin.step[0]]:
                    self._silenced[begin.step[0]] -= 1
                else:
                    self.breaches.append(f"repeat: no crash explains {begin.step} of {session} (line {begin.line})")
