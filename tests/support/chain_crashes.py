"""Chains and approvals for the crash test, and their judge. Every process appends whole lines to one log:

offer CHAIN                  the chain is stored
begin CHAIN ITEM RUN         written by an item's command, as is the next
end CHAIN ITEM RUN
join CHAIN INPUT             written by the task after the items, with what it was handed
approve CALL, deny CALL      just before the decision is stored
call CALL                    written by the command that the model asked to run
"""

import itertools
import json
import random
import time
import uuid
from collections import Counter, defaultdict

from .crash_rig import Rig
from .model_server import tool_call

ITEMS = 6
_LIVE_TASKS = 24
_LOG = '>> "$HOME/turns.log"'
_ITEM = f"""echo begin {{{{item}}}} $TICKWORK_RUN_ID {_LOG}; sleep 0.05
echo end {{{{item}}}} $TICKWORK_RUN_ID {_LOG}; echo {{{{item}}}} | tr -d ' '"""


def asking_model(request):
    """Makes two calls. Each is unlike any other, so that one which ran twice shows."""
    if sum(message["role"] == "tool" for message in request.messages) >= 2:
        return "finished"
    return tool_call("shell", {"command": f"echo call {uuid.uuid4().hex} {_LOG}; sleep 0.1"})


class ChainRig(Rig):
    def _keep_writing(self):
        chance, numbers = random.Random(self._seed), itertools.count(1)
        while not self._loaded.is_set() or self._unfinished(1):
            if not self._loaded.is_set() and not self._unfinished(_LIVE_TASKS):
                self._add_chain(next(numbers))
            for approval in self._scheduler.approvals():
                word = "approve" if chance.random() < 0.8 else "deny"
                self._note(f"{word} {approval.arguments['command'].split()[2]}")
                getattr(self._scheduler, word)(approval.id)
            time.sleep(0.02)

    def _add_chain(self, number):
        def create(message, agent="shell", **more):
            return self._scheduler.create({"userMessage": message, "agent": agent, **more}).id

        root = create(f"for item in $(seq {ITEMS}); do echo {number} $item; done")
        each = create(_ITEM, after=[root], each=True)
        join = create(f'echo "join {number} $(cat)" {_LOG}', after=[each])
        create("Clean up.", "default", after=[join], ask=["shell"], allow=[])
        self._note(f"offer {number}")


class ChainJudge:
    def __init__(self, log, stopped=frozenset()):
        """`stopped` has the chains that ended in a recorded failure before their join."""
        self.breaches = []
        self.counts = Counter()
        self._offered, self._joined = set(), set()
        self._ended = defaultdict(set)
        self._runs, self._approved, self._called = set(), set(), set()
        for line in log.splitlines():
            self.counts[line.split()[0]] += 1
            if breach := self._read(*line.split()):
                self.breaches.append(f"{breach}: {line}")
        self.breaches += [
            f"lost: chain {chain} never joined" for chain in sorted(self._offered - self._joined - stopped)
        ]

    def _read(self, *words):
        match words:
            case "offer", chain:
                self._offered.add(chain)
            case "begin", chain, _, run:
                repeated = run in self._runs or chain in self._joined
                self._runs.add(run)
                return "doubled" if repeated else None
            case "end", chain, item, _:
                self._ended[chain].add(item)
            case "join", chain, handed:
                self._joined.add(chain)
                if len(self._ended[chain]) < ITEMS:
                    return "early"
                return "lost" if json.loads(handed) != [f"{chain}{item}" for item in range(1, ITEMS + 1)] else None
            case "approve", call:
                self._approved.add(call)
            case "call", call:
                breach = "unapproved" if call not in self._approved else "twice" if call in self._called else None
                self._called.add(call)
                return breach
        return None
