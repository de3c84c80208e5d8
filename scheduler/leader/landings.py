"""What the leader does, in the same commit, when a landing or a reply on a branch ends."""

from msgspec.structs import replace

from ...common.locks import SERVE
from ...store import accounts, branches, inbox, tasks, threads, views
from ...store.database import as_json
from ...store.rows import Row
from ...store.tasks import Source
from ...workers.protocol import Finished
from ..lifecycle import policies, transitions
from ..lifecycle.branches import Plan, plan_of
from ..lifecycle.policies import Verdict
from ..requests import replies
from .unit_of_work import UnitOfWork


def after_turn(work: UnitOfWork, verdict: Verdict, turn: Finished) -> None:
    row, failure = verdict.row, verdict.failure
    plan = plan_of(work.store, row.seq)
    if not plan or plan.landing.is_repair:
        if verdict.outcome == "completed" and turn.branch:
            _complete_mended(work, row, turn, turn.branch[0])
    elif turn.end == "replied":
        branches.end(work.store, plan.written, "landed", work.now)
        # Remove the earlier failed landings from the inbox.
        inbox.forget(work.store, branches.landings_of(work.store, plan.landing.branch, row.payer or 0), ())
    elif failure and failure.category == "check":
        _start_repair(work, row, plan, failure.message)


def _start_repair(work: UnitOfWork, landing: Row, plan: Plan, cause: str) -> None:
    store, settings = work.store, work.settings.tasks
    if plan.repair_id or not plan.repair or not (mender := tasks.find(store, plan.mender or "")):
        return
    message = f"{plan.repair.message}\n\n{cause}"
    draft = replace(plan.repair, message=message, outside_json=as_json([(len(message) - len(cause), len(message))]))
    work.writer.insert(
        Source(work.now, views.tasks(store, [landing.seq])[0].origin, "user", parent=mender.seq), [draft]
    )
    repair = tasks.find(store, draft.id)
    assert repair
    accounts.inherit(store, repair.seq, mender, fresh=True)
    work.writer.change([repair.seq], lambda row: replace(row, backlog=False))
    replies.introduce(work.writer, repair.seq, mender, branch := plan.landing.branch)
    branches.assign(store, repair.seq, branch, as_json(Plan(replace(plan.landing, checks=[], is_repair=True))))
    branches.assign(store, landing.seq, branch, as_json(replace(plan, repair_id=repair.id)))
    if settings.enabled and not settings.scheduler_enabled:
        work.writer.request(SERVE, [(repair.session, work.now, repair.seq)])


def _complete_mended(work: UnitOfWork, reply: Row, turn: Finished, branch: str) -> None:
    """Complete the row or item whose failed check a reply has now passed.

    Not one with a schema, which a reply lacks.
    """
    store = work.store
    if not threads.replied_to(store, reply.seq):
        return
    first = threads.members(store, reply.seq)[0]
    for row in tasks.get_many(store, [first, *branches.items_on(store, first, branch)]):
        options = row.options
        if (
            row.group_id
            and row.status in ("failed", "blocked")
            and not (row.recurring or options.each or options.schema)
        ):
            work.writer.chains.resume(row.seq)
            done = policies.succeeded(row, turn.reply or "", row.digest, turn.started_at, turn.finished_at)
            work.writer.save(transitions.end(done, "completed", work.now))
