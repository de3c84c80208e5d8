"""Find the branches that tasks have left, show their changes, and land or discard one."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ...common import limits
from ...common.errors import BadInput, Conflict, Forbidden, NotFound, TickworkError
from ...common.records import NewTask, Options
from ...common.text import clean, one_line
from ...store import accounts, branches, groups, runs, sessions, tasks, threads
from ...store.branches import Fate, Written
from ...store.database import Store, as_json
from ...store.rows import Row
from ...store.tasks import Draft
from ...workers.protocol import Check, Landing
from ...workers.worktrees import landing as git
from ...workers.worktrees.repository import Repository
from ..lifecycle import inputs
from ..lifecycle.branches import Plan, author
from ..state import State
from ..validation.spelling import quote
from ..writer import writing
from . import actions, creation, lookup
from .admission import Admission
from .rights import Caller

_NAMED = 20
_REASON_CHARS = 1000
_GIT_MS = 600_000
_REPAIR = (
    "Your branch could not be landed, for the reason below. Its base has now been merged into your files, with git's "
    "markers wherever the two conflict. Resolve those and mend what fails, keeping the intent of both sides."
)


class Branch(NamedTuple):
    """An existing branch. `written` has a record for each task that worked on it, oldest first."""

    name: str
    tip: str
    repository: Repository
    written: list[Written]

    @property
    def base(self) -> str:
        return self.written[0].options.base or self.repository.current()


def _repository(options: Options) -> Repository:
    return Repository(Path(options.workdir or ""))


def fates(written: Sequence[Written]) -> dict[int, Fate]:
    """What git says has become of each waiting branch, by the record's seq. Unreadable repositories are left out."""
    places, found = defaultdict(list), dict[int, Fate]()
    for each in written:
        places[each.options.workdir or "", each.options.base or "HEAD"].append(each)
    for (workdir, base), rows in places.items():
        with suppress(TickworkError, OSError):
            refs = Repository(Path(workdir)).git("for-each-ref", "--format=%(objectname) %(refname) %(HEAD)")
            by_name = _fates(workdir, base, tuple((each.name, each.commit) for each in rows), hash(refs))
            found |= {each.seq: by_name[each.name] for each in rows}
    return found


@lru_cache(maxsize=256)
def _fates(workdir: str, base: str, commits: tuple[tuple[str, str | None], ...], _refs: int) -> dict[str, Fate]:
    """Detecting a squash merge takes many git calls. `_refs` is in the cache key, so a moved ref ends the caching."""
    return git.fates(Repository(Path(workdir)), base, dict(commits))


def awaiting_review(store: Store, *, task: int | None = None, group_id: str | None = None) -> list[Written]:
    found = fates(written := branches.waiting(store, task=task, group_id=group_id))
    return [each for each in written if found.get(each.seq, "waiting") == "waiting"]


def reconcile(state: State) -> None:
    """Record the branches that the owner has merged or deleted with plain git."""
    written = branches.waiting(state.store)
    ended = {seq: fate for seq, fate in fates(written).items() if fate != "waiting"}
    if ended:
        with state.store.transaction():
            # Read them again, since a turn may have committed to a branch meanwhile.
            for each in branches.waiting(state.store):
                if each.seq in ended and each in written:
                    branches.end(state.store, [each.seq], ended[each.seq], state.clock())


def _named(state: State, caller: Caller, name: str) -> Branch:
    """Find a branch by name. If several repositories have it, take the one that holds the caller's directory."""
    if caller.parent or not (written := branches.named(state.store, clean(name))):
        raise NotFound(f"{quote(name)} is not a branch that a task made, or that task has been pruned.", "id")
    # The name of a landed or discarded branch can be reused, so prefer the records that still wait.
    written = [each for each in written if each.state == "waiting"] or written
    found: dict[Path, Branch] = {}
    for each in written:
        with suppress(BadInput):
            repository = _repository(each.options)
            if tip := repository.git.tip_of(name):
                found.setdefault(repository.top, Branch(name, tip, repository, [])).written.append(each)
    if not found:
        was = "" if (fate := written[-1].state) == "waiting" else f" It was {fate}."
        raise NotFound(f"The branch {name} is no longer in {written[-1].options.workdir}.{was}", "id")
    meant = [each for top, each in found.items() if Path(caller.workdir or "/").is_relative_to(top)]
    if len(found) > 1 and len(meant) != 1:
        raise BadInput(f"{name} is in {' and '.join(map(str, found))}. Run this in the one that you mean.", "id")
    return (meant or list(found.values()))[0]


def of_task(state: State, row: Row) -> list[Written]:
    """The task's branches that await review. For an item, only its own; for a reply, those of the task it answers."""
    waiting = awaiting_review(state.store, task=author(state.store, row))
    own = runs.latest_branch(state.store, row.seq)
    return [each for each in waiting if each.name == own] if row.item_of else waiting


def which(ref: str, waiting: Sequence[Written]) -> BadInput:
    names = "\n".join(each.name for each in waiting[:_NAMED]) + "\n…" * bool(waiting[_NAMED:])
    count = f"{len(waiting):,} branches that await" if waiting[1:] else "a branch that awaits"
    return BadInput(f"{ref} has {count} review. Name the one you mean:\n{names}", "id")


def find(state: State, caller: Caller, ref: str, name: str | None = None) -> Branch:
    """Resolve `ref`: a branch, or a task with exactly one. With `name`, find that branch in the task's repository."""
    if name is None and lookup.is_branch(state, ref):
        return _named(state, caller, ref)
    try:
        row = tasks.get(state.store, lookup.task(state, caller, ref))
    except NotFound:
        if caller.owner and (waiting := awaiting_review(state.store, group_id=groups.named_group(clean(ref)))):
            raise which(f"The group {quote(ref)}", waiting) from None
        raise NotFound(f"{quote(ref)} is neither a task nor a branch that a task made.", "id") from None
    if name is None:
        if not (waiting := of_task(state, row)):
            raise NotFound(f"{row.id} has no branch that awaits review.", "id")
        if waiting[1:]:
            raise which(row.id, waiting)
        name = waiting[0].name
    return _named(state, replace(caller, workdir=row.options.workdir), name)


def to_answer(state: State, branch: Branch) -> Written:
    """The work that a reply to the branch continues: the last task's, preferring an agent to a shell command."""
    kept = [each for each in branch.written if each.task]
    if not kept:
        raise NotFound(f"The task that made {branch.name} has been pruned.", "id")
    kinds = {each.seq: state.settings.kind_of(tasks.get(state.store, each.task or 0).agent) for each in kept}
    return max(reversed(kept), key=lambda each: not kinds[each.seq].runs_message)


def latest_diff(state: State, seq: int) -> str:
    """The change on the task's latest branch, or on each branch of its items."""
    row = tasks.get(state.store, seq)
    options, branch = row.options, runs.latest_branch(state.store, seq)
    if options.each and (waiting := of_task(state, row)):
        return "\n".join(f"Branch: {each.name}\n{diff(options, each.name)[0]}" for each in waiting)
    if options.each and groups.item_branches(state.store, seq):
        raise NotFound(f"The branches of the items of {row.id} are merged, or no longer in {options.workdir}.")
    if not branch or not options.workdir:
        cause = "none of its runs has changed a file" if options.worktree else "it does not have --worktree"
        raise NotFound(f"{row.id} has no branch: {cause}.")
    return diff(options, branch)[0]


def diff(options: Options, branch: str) -> tuple[str, str]:
    """Return the branch's diff against its base, and the branch's tip."""
    repository = _repository(options)
    base, tip = options.base or repository.current(), repository.git.tip_of(branch)
    with suppress(Conflict):
        # A repair merges in the local target branch, which may be ahead of `origin/main`, so diff against that.
        git.require_level(repository, base, target := git.target_of(repository, base), tip or base)
        base = target.onto or base
    # The tip was read before the diff. If the branch moves in between, landing that stale tip is refused.
    return repository.diff(base, branch), tip or ""


def _require_free(state: State, caller: Caller, branch: Branch, commit: str | None) -> None:
    if not caller.in_person:
        raise Forbidden("Only the owner can land or discard a branch: in a terminal, in Python or on the page.")
    if commit is not None and commit != branch.tip:
        raise Conflict(f"{branch.name} has moved since you read it. Read it again. Nothing was changed.")
    git.require_not_checked_out(branch.repository, branch.name)
    store = state.store
    for row in tasks.get_many(store, branches.live_with_checkouts(store)):
        names = [threads.branch(store, row.seq)]
        if row.begun or row.phase == "ready" or runs.is_running(store, row):
            names += [branches.left_by(store, row.seq, row.slot), *(each.name for each in inputs.branches(store, row))]
        if branch.name in names and Path(row.options.workdir or "").is_relative_to(branch.repository.top):
            raise Conflict(f"{row.id} has a turn under way on {branch.name}. Wait for it, or cancel it.")


def discard(state: State, caller: Caller, branch: Branch, reason: str | None, commit: str | None) -> None:
    if len(reason := one_line(clean(reason or ""), _REASON_CHARS + 1)) > _REASON_CHARS:
        raise BadInput(f"The reason is longer than {_REASON_CHARS:,} characters. Shorten it.", "reason")
    _require_free(state, caller, branch, commit)
    merged = git.fates(branch.repository, branch.base, {branch.name: None})[branch.name] == "landed"
    with state.store.transaction():
        seqs = [each.seq for each in branch.written]
        branches.end(state.store, seqs, "landed" if merged else "discarded", state.clock(), reason or None)
        git.delete(branch.repository, branch.name, branch.tip)


def land(state: State, caller: Caller, branch: Branch, commit: str | None) -> int:
    """Store the one-shot that lands the branch, and return its seq. A repository's landings share one session."""
    _require_free(state, caller, branch, commit)
    git.target_of(branch.repository, branch.base)
    store = state.store
    sources = [(tasks.get(store, each.task), each) for each in branch.written if each.task]
    source = tasks.get(store, to_answer(state, branch).task or 0)
    new = NewTask(
        # `remind` calls no model, so a hold on the task's agent cannot stop the landing.
        agent="remind",
        user_message=f"Land {branch.name}",
        session_id=f"landings-{sha256(bytes(branch.repository.top)).hexdigest()[:12]}",
        worktree=True,
        base=branch.base,
        max_attempts=source.options.max_attempts,
        timeout_ms=min(
            sum(_time_limit(state, row) for row, _ in sources if row.options.check) or _GIT_MS, limits.AHEAD_MS
        ),
    )
    owner = replace(caller, owner=True, workdir=str(branch.repository.top))
    plan = Plan(Landing(branch.name, branch.tip, _checks(store, branch)), [each.seq for each in branch.written])
    if menders := [each for each in sources if _can_mend(state, each[0])]:
        mender, written = max(reversed(menders), key=lambda each: bool(each[0].options.check))
        plan.mender, plan.repair = mender.id, _repair(state, owner, mender, written, branch.base)
    with writing(store, state.clock) as writer:
        seq, _ = creation.create(state, owner, new)
        branches.assign(store, seq, branch.name, as_json(plan))
        accounts.count_under(store, seq, source)
        writer.change([seq], lambda each: actions.hurry(state, owner, each, writer))
    state.wake_leaders()
    return seq


def _checks(store: Store, branch: Branch) -> list[Check]:
    written = (each for each in branch.written if each.options.check)
    return [Check(each.options, each.values, branches.reply_of(store, each)) for each in written]


def _time_limit(state: State, row: Row) -> int:
    return row.options.timeout_ms or state.settings.timeout_ms(state.settings.kind_of(row.agent))


def _can_mend(state: State, row: Row) -> bool:
    writes = not {"write", "sandbox", "shell"}.isdisjoint(row.options.grants)
    return writes and row.options.worktree and state.settings.kind_of(row.agent).tools


def _repair(state: State, owner: Caller, row: Row, written: Written, base: str) -> Draft:
    """Draft the reply that mends a failed landing. It is checked now, while there is a caller to report an error to."""
    new = creation.derived(state.store, row, "reply", _REPAIR, session_id=sessions.id_of(state.store, row.session))
    new.base = base
    draft = Admission(state, replace(owner, workdir=row.options.workdir), state.clock()).draft(new, kept=row.options)
    draft.cells_json = written.placeholders_json if written.values else None
    return draft
