"""Give an attempt its checkout, its protected paths and its sandbox, and put its work on the branch when it ends."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from ...common import disk, limits
from ...common.disk import checkouts_directory, histories_directory, scratch_directory
from ...common.records import is_sandboxed
from ...common.text import cut, one_line
from ..worktrees.checkout import Checkout
from ..worktrees.repository import Repository, branch_name, slot_mark
from .attempt import Attempt, Skipped, exit_failure, failed
from .children import in_thread, sh
from .protection import Protection
from .sandbox import Sandbox, check_workdir

_SUBJECT_CHARS = 72
_BODY_CHARS = 4000


async def _require_review(attempt: Attempt) -> None:
    """Skip a slot while too many of the task's earlier branches wait for the owner."""
    task_id = attempt.go.item_of or attempt.turn.task_id
    if _folder(attempt).exists():
        return
    repository = await in_thread(Repository, attempt.workdir())
    most = limits.BRANCHES_UNREVIEWED
    but = slot_mark(task_id, attempt.go.slot)
    waiting = await in_thread(partial(repository.unreviewed, task_id, _base(attempt), at_least=most, but=but))
    if len(waiting) < most or await _exists(repository, _branch(attempt)):
        return
    cause = f"{len(waiting)} branches of this task await review in {repository.top}, such as {waiting[0]}."
    if attempt.go.key:
        raise Skipped(f"{cause} Its new items wait until fewer than {most} do.")
    if attempt.go.item_of:
        # A skipped item would count as done, and its task as a success.
        raise failed("tool", f"{cause} No item runs until fewer than {most} do.", "guard")
    raise Skipped(f"{cause} Its slots are skipped until you merge or delete one.")


async def run(attempt: Attempt, work: Callable[[], Awaitable[str]]) -> str:
    """The reply of `work`, which finds the checkout and the sandbox on the attempt."""
    with ExitStack() as stack:
        try:
            if attempt.turn.options.worktree:
                await _require_review(attempt)
                await in_thread(stack.enter_context, disk.held_folder(_folder(attempt)))
                return await _in_checkout(attempt, work)
            scratch = stack.enter_context(disk.temporary_folder(scratch_directory(attempt.setup.state_dir)))
            if _is_confined(attempt):
                await in_thread(_protect, attempt, scratch, stack)
            attempt.sandbox = await _sandbox(attempt, scratch / "sandbox")
            return await work()
        finally:
            await in_thread(stack.close)


def _protect(attempt: Attempt, scratch: Path, stack: ExitStack) -> None:
    workdir, state_dir = attempt.workdir().resolve(), Path(attempt.setup.state_dir).resolve()
    check_workdir(workdir, state_dir)
    protection = Protection(str(workdir), str(state_dir), attempt.turn.task_id, attempt.go.run_id)
    stack.callback(lambda: _warn(attempt, protection.warnings))
    stack.enter_context(protection.around_turn(attempt.setup, scratch))
    attempt.read_only = tuple(map(Path, protection.read_only))


async def _in_checkout(attempt: Attempt, work: Callable[[], Awaitable[str]]) -> str:
    checkout = Checkout(_folder(attempt))
    reply = None
    try:
        if not checkout.ready:
            await _prepare(attempt, checkout)
        attempt.sandbox = await _enter(attempt, checkout)
        reply = await work()
        return reply
    finally:
        await in_thread(_finish, attempt, checkout, reply)


async def _enter(attempt: Attempt, checkout: Checkout, *, net: bool = False) -> Sandbox | None:
    """Make the checkout the attempt's working directory, and give its sandbox if it has one."""
    attempt.checkout = checkout
    if _is_confined(attempt):
        repository = await in_thread(Repository, Path(attempt.turn.options.workdir or ""))
        base = await in_thread(repository.find, _base(attempt))
        parents = (attempt.go.parent_branch or "").split()
        await in_thread(checkout.confine, histories_directory(attempt.setup.state_dir), base, parents)
    return await _sandbox(attempt, checkout.scratch, net=net)


def _is_confined(attempt: Attempt) -> bool:
    name = attempt.turn.agent
    return attempt.setup.agents[name].kind(name).confined and "shell" not in attempt.turn.options.grants


async def _prepare(attempt: Attempt, checkout: Checkout) -> None:
    turn = attempt.turn
    repository = await in_thread(Repository, attempt.workdir())
    subject = attempt.surroundings.storable(one_line(turn.message, _SUBJECT_CHARS, "…"), _SUBJECT_CHARS)
    branch = await _branch_of_reply(attempt, repository) or _branch(attempt)
    await in_thread(checkout.create, repository, _base(attempt), branch, subject)
    if command := turn.options.setup:
        sandbox = await _enter(attempt, checkout, net=True)
        ended = await attempt.run(sh(command), source="--setup", sandbox=sandbox)
        if ended.code:
            raise exit_failure("The --setup command", ended, source="guard")
        await in_thread(lambda: checkout.disown(checkout.changed()))
    await in_thread(checkout.begin, repository)


async def _branch_of_reply(attempt: Attempt, repository: Repository) -> str | None:
    if (branch := attempt.go.branch) and not await _exists(repository, branch):
        attempt.warn(f"The branch {branch} is gone, so this reply started again from {_base(attempt)}.")
        return None
    return branch


async def _exists(repository: Repository, branch: str) -> bool:
    commit = await in_thread(repository.git.commit_of, f"refs/heads/{branch}")
    return commit is not None


def _finish(attempt: Attempt, checkout: Checkout, reply: str | None) -> None:
    """Save the work. Without a reply the slot may be retried, so the checkout is left for the leader to remove."""
    if checkout.ready:
        attempt.branch = checkout.save(cut(attempt.surroundings.storable(reply or "", limits.REPLY_CHARS), _BODY_CHARS))
        if (earlier := attempt.go.branch) and attempt.branch and attempt.branch[0].startswith(f"{earlier}-"):
            attempt.warn(f"You have {earlier} checked out or have moved it, so the work is on {attempt.branch[0]}.")
        _warn(attempt, checkout.warnings)
    if reply is not None or not checkout.ready:
        with suppress(OSError):  # The work is safe, and the leader tries again.
            checkout.remove()


def _warn(attempt: Attempt, warnings: list[str]) -> None:
    for warning in warnings:
        attempt.warn(warning)


async def _sandbox(attempt: Attempt, scratch: Path, *, net: bool = False) -> Sandbox | None:
    grants, checkout = attempt.turn.options.grants, attempt.checkout
    if not is_sandboxed(grants):
        return None
    read = [Path(path).expanduser() for path in attempt.setup.sandbox.read]
    sandbox = await in_thread(
        partial(
            Sandbox,
            workdir=attempt.workdir(),
            scratch=scratch,
            state_dir=Path(attempt.setup.state_dir),
            environ=attempt.secrets.environment(tool=True),
            task_env=attempt.env,
            read=[*checkout.readable(), *read] if checkout else read,
            read_only=attempt.read_only,
            hide=await in_thread(checkout.originals) if checkout else (),
            net=net or "net" in grants,
        )
    )
    sandbox.variables |= attempt.variables()
    return sandbox


def _folder(attempt: Attempt) -> Path:
    return checkouts_directory(attempt.setup.state_dir) / f"{attempt.turn.task_id}@{attempt.go.slot}"


def _base(attempt: Attempt) -> str:
    return attempt.turn.options.base or "HEAD"


def _branch(attempt: Attempt) -> str:
    task_id, go = attempt.turn.task_id, attempt.go
    return branch_name(go.item_of or task_id, go.name, go.slot, task_id if go.item_of else None)
