"""Give an attempt its checkout, its protected paths and its sandbox, and put its work on the branch when it ends."""

import re
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from datetime import datetime
from functools import partial
from pathlib import Path

from ...common import disk, limits
from ...common.disk import checkouts_directory, histories_directory, scratch_directory
from ...common.records import NO_REPLY, is_sandboxed
from ...common.text import one_line
from ..protocol import Failure
from ..worktrees import ignored
from ..worktrees.checkout import SUBJECT_CHARS, Checkout
from ..worktrees.repository import SLOT_TRAILER, TASK_TRAILER, GitError, Repository, branch_name
from .attempt import Attempt, Failed, Skipped, exit_failure, failed, zone
from .children import in_thread, sh
from .protection import Protection
from .sandbox import Sandbox, check_workdir

_CHECKOUT = (
    "You are in a checkout of your own. Leave your changes in its files: Tickwork commits them to a branch, with your "
    "final message, whose first line should sum up the change."
)
_CONTINUED = "You continue {branch}, which has the work of the task before. To see it: git diff {base}...HEAD"
_EARLIER_WORK = "Your files lack the changes of the tasks before this one. Those are on these git branches:"
_BRANCHES_CHARS = 2000
# Network errors in the words of the C library, curl, git, apt, pip, uv, npm, cargo and Go.
_NO_NETWORK = re.compile(
    r"temporary failure (in name resolution|resolving)|name or service not known|could(n't| not) resolve (host|proxy)"
    r"|network is unreachable|no route to host|connection (refused|reset|timed out)|(failed|unable) to connect"
    r"|failed to establish a new connection|dns error|dial tcp|\bE(AI_AGAIN|NOTFOUND|CONNREFUSED|CONNRESET|TIMEDOUT)\b",
    re.IGNORECASE,
)
_FIRST_RETRY_MS = 30_000
_LONGEST_RETRY_MS = 900_000


def _require_review(attempt: Attempt, repository: Repository) -> None:
    """Skip a slot while too many of the task's earlier branches wait for the owner."""
    go, most = attempt.go, limits.BRANCHES_UNREVIEWED
    waiting = repository.unreviewed(
        go.item_of or attempt.turn.task_id, base_of(attempt), at_least=most, but_slot=go.slot
    )
    if len(waiting) < most:
        return
    cause = f"{len(waiting)} branches of this task await review in {repository.top}, such as {waiting[0]}."
    if go.key:
        raise Skipped(f"{cause} Its new items wait until fewer than {most} do.")
    if go.item_of:
        # A skipped item would count as done, and its task as a success.
        raise failed("tool", f"{cause} No item runs until fewer than {most} do.", "guard")
    raise Skipped(f"{cause} Its slots are skipped until you merge or delete one.")


async def run(attempt: Attempt, work: Callable[[], Awaitable[str]]) -> str:
    """Put the checkout and the sandbox on the attempt, run `work`, and return its reply."""
    with ExitStack() as stack:
        try:
            if attempt.turn.options.worktree:
                await in_thread(stack.enter_context, disk.held_folder(folder_of(attempt)))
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
    stack.callback(lambda: attempt.warn(*protection.warnings))
    stack.enter_context(protection.around_turn(attempt.setup, scratch))
    attempt.read_only = tuple(map(Path, protection.read_only))


async def _in_checkout(attempt: Attempt, work: Callable[[], Awaitable[str]]) -> str:
    checkout = Checkout(folder_of(attempt))
    reply = None
    try:
        if not checkout.ready:
            await _prepare(attempt, checkout)
        await in_thread(ignored.put_back, checkout)
        await in_thread(checkout.sign, _trailers(attempt))
        attempt.sandbox = await enter(attempt, checkout)
        _brief(attempt, checkout)
        reply = await work()
        return reply
    finally:
        await in_thread(_finish, attempt, checkout, reply)


async def enter(attempt: Attempt, checkout: Checkout, *, net: bool = False) -> Sandbox | None:
    """Make the checkout the attempt's working directory, and return its sandbox if it has one."""
    attempt.checkout = checkout
    if _is_confined(attempt):
        repository = await in_thread(Repository, Path(attempt.turn.options.workdir or ""))
        base = await in_thread(repository.find, base_of(attempt))
        parents = (attempt.go.parent_branch or "").split()
        await in_thread(checkout.confine, histories_directory(attempt.setup.state_dir), base, parents)
    return await _sandbox(attempt, checkout.scratch, net=net)


def _is_confined(attempt: Attempt) -> bool:
    return attempt.kind.confined and "shell" not in attempt.turn.options.grants


async def _prepare(attempt: Attempt, checkout: Checkout) -> None:
    repository = await in_thread(Repository, attempt.workdir())
    earlier = await in_thread(_check_out, attempt, repository, checkout)
    await set_up(attempt, checkout)
    await in_thread(partial(checkout.begin, repository, fresh=not earlier))


async def set_up(attempt: Attempt, checkout: Checkout) -> None:
    """Run `--setup` in a new checkout, and note what it made."""
    options = attempt.turn.options
    if options.setup:
        sandbox = await enter(attempt, checkout, net=True)
        ended = await attempt.run(sh(options.setup), source="--setup", sandbox=sandbox)
        if ended.code:
            failure = exit_failure("The --setup command", ended, source="guard").failure
            offline = failure.category == "transport" or _NO_NETWORK.search(f"{ended.stdout_end}\n{ended.stderr}")
            raise _until_online(attempt, failure.message) if offline else Failed(failure)
    if options.check:
        await in_thread(ignored.note_setup, checkout)
    if options.setup:
        await in_thread(lambda: checkout.disown(checkout.changed()))


def fetch_base(attempt: Attempt, repository: Repository) -> None:
    try:
        repository.fetch(base := base_of(attempt))
    except GitError as error:
        attempt.warn(f"{base} could not be fetched, so the turn began from an older commit of it. {error}")


def _check_out(attempt: Attempt, repository: Repository, checkout: Checkout) -> str | None:
    """Check out the base. Returns the branch that the turn is to continue, if there is one."""
    base = base_of(attempt)
    repository.require_prefix()
    fetch_base(attempt, repository)
    if not (earlier := _earlier_branch(attempt, repository)):
        _require_review(attempt, repository)
    try:
        for commit in filter(None, (repository.commit(base), earlier and repository.find(earlier))):
            repository.download(commit)
    except GitError as error:
        raise _until_online(attempt, f"{repository.top} is a partial clone, and lacks files. {error}") from None
    branch = earlier or repository.free_name(_branch(attempt), attempt.go.used_branches)
    subject = one_line(attempt.surroundings.storable(attempt.turn.message, limits.REPLY_CHARS), SUBJECT_CHARS, "…")
    checkout.create(repository, base, branch, subject)
    return earlier


def _until_online(attempt: Attempt, cause: str) -> Failed:
    """A retryable failure with a growing pause. A machine that has just woken may take minutes to get online."""
    pause = min(_FIRST_RETRY_MS * 4 ** (attempt.go.attempt - 1), _LONGEST_RETRY_MS)
    return Failed(Failure("transport", cause, pause, source="guard"))


def _earlier_branch(attempt: Attempt, repository: Repository) -> str | None:
    """The branch of an earlier attempt at this slot, or else the branch that a reply or a follower continues."""
    go, task_id, base = attempt.go, attempt.turn.task_id, base_of(attempt)
    if own := repository.branches_of(go.item_of or task_id, base, go.slot, task_id if go.item_of else None):
        return go.branch if go.branch in own else own[0]
    # A parent may have worked in another repository.
    if not go.branch or (go.parent_commit and not repository.git.commit_of(go.parent_commit)):
        return None
    if repository.git.tip_of(go.branch):
        return go.branch
    what = "task" if go.parent_commit else "reply"
    attempt.warn(f"The branch {go.branch} is gone, so this {what} started again from {base}.")
    return None


def _brief(attempt: Attempt, checkout: Checkout) -> None:
    attempt.briefing.append(_CHECKOUT)
    if (branches := attempt.go.parent_branch) == checkout.branch:
        attempt.briefing.append(_CONTINUED.format(branch=branches, base=base_of(attempt)))
    elif branches:
        attempt.briefing.append(f"{_EARLIER_WORK} {one_line(branches, _BRANCHES_CHARS)}")


def _trailers(attempt: Attempt) -> dict[str, str]:
    turn, go = attempt.turn, attempt.go
    return {
        "Tickwork-Agent": turn.agent,
        "Tickwork-Run": go.run_id,
        TASK_TRAILER: go.item_of or turn.task_id,
        SLOT_TRAILER: f"{turn.task_id}@{go.slot}",
    }


def _finish(attempt: Attempt, checkout: Checkout, reply: str | None) -> None:
    """Save the work. Without a reply the slot may be retried, so the checkout is left for the leader to remove."""
    if checkout.ready:
        is_summary = reply and reply.strip() != NO_REPLY and attempt.turn.options.schema is None
        summary = attempt.surroundings.storable(reply or "", limits.REPLY_CHARS) if is_summary else ""
        began_on, attempt.branch = checkout.branch, checkout.save(summary)
        if began_on == attempt.go.branch != checkout.branch:
            attempt.warn(f"{began_on} is checked out or has moved, so the work is on {checkout.branch}.")
        attempt.warn(*checkout.warnings)
    if reply is not None or not checkout.ready:
        with suppress(OSError):  # The work is safe, and the leader tries again.
            checkout.remove()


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


def folder_of(attempt: Attempt) -> Path:
    return checkouts_directory(attempt.setup.state_dir) / f"{attempt.turn.task_id}@{attempt.go.slot}"


def base_of(attempt: Attempt) -> str:
    return attempt.turn.options.base or "HEAD"


def _branch(attempt: Attempt) -> str:
    go = attempt.go
    day = datetime.fromtimestamp(go.slot // 1000, zone(attempt.turn.tz or attempt.setup.tz)).date().isoformat()
    return branch_name(*(day if word is None else attempt.secrets.redact(word) for word in go.branch_words))
