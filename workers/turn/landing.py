"""Run a landing, prepare its repair, and tell an agent about its task's earlier branches."""

from contextlib import ExitStack, suppress

from msgspec.structs import replace

from ...common import disk, limits
from ...common.errors import Conflict, TickworkError
from ...common.templates import marked
from ...common.text import exit_note, one_line
from ..protocol import Check, Landing
from ..worktrees import landing as git
from ..worktrees.checkout import Checkout
from ..worktrees.repository import Repository
from . import guards, workplace
from .attempt import Attempt, exit_failure, failed, last_words, paragraphs
from .children import in_thread, sh
from .workplace import base_of

_SUBJECT_CHARS = 100


async def land(attempt: Attempt, landing: Landing) -> str:
    """Land a branch. A failure that an agent could mend has the category `check`. It is safe to rerun after a kill."""
    repository, branch = await in_thread(Repository, attempt.workdir()), landing.branch
    await in_thread(workplace.fetch_base, attempt, repository)
    target, commit = await in_thread(_candidate, repository, base_of(attempt), landing)
    if commit != target.onto:
        for check in landing.checks:
            await _require_pass(attempt, check, commit, landing)
    await in_thread(_finish, attempt, repository, target, commit, landing)
    if commit == target.onto:
        return f"{target.name} has all of {branch} already, so only the branch was deleted."
    return f"Landed {branch} on {target.name} as {commit[:12]}."


def _candidate(repository: Repository, base: str, landing: Landing) -> tuple[git.Target, str]:
    """The commit that the base would become."""
    git.undo_partial_advance(repository)
    target = git.target_of(repository, base)
    repository.download(target.onto or landing.commit)
    merged = git.merge(repository, target.onto, landing.commit)
    commit = git.squash(repository, target.onto, landing.commit, merged.tree)
    if commit != target.onto or repository.git.tip_of(landing.branch):
        _require_unmoved(repository, landing)
    git.require_level(repository, base, target, landing.commit)
    if merged.conflicts:
        raise failed(
            "check", f"{landing.branch} conflicts with {target.name} in {git.listed(merged.conflicts)}.", "guard"
        )
    git.require_clear_way(repository, target, commit)
    return target, commit


def _require_unmoved(repository: Repository, landing: Landing) -> None:
    if repository.git.tip_of(landing.branch) != landing.commit:
        raise Conflict(f"{landing.branch} has moved since you asked to land it. Read it, and land it again.")
    git.require_not_checked_out(repository, landing.branch)


def _finish(attempt: Attempt, repository: Repository, target: git.Target, commit: str, landing: Landing) -> None:
    if commit != target.onto:
        _require_unmoved(repository, landing)
    if commit != target.old:
        git.advance(repository, target, commit)
    if repository.git.tip_of(landing.branch):
        try:
            git.delete(repository, landing.branch, landing.commit)
        except TickworkError as error:
            attempt.warn(f"The branch was kept. {error}")


async def _require_pass(outer: Attempt, check: Check, commit: str, landing: Landing) -> None:
    """Each check gets a new checkout, with the setup, the sandbox and the variables of its own task."""
    turn = replace(outer.turn, options=replace(check.options, base=commit))
    attempt = Attempt(outer.surroundings, outer.session_id, turn, replace(outer.go, values=check.values))
    attempt.output = outer.output
    guards.fill_placeholders(attempt)
    repository = await in_thread(Repository, attempt.workdir())
    with ExitStack() as stack:
        folder = workplace.folder_of(attempt)
        await in_thread(stack.enter_context, disk.held_folder(folder))
        # `begin` is never called, so nothing in this checkout is saved to a branch, even after a kill.
        checkout = Checkout(folder)
        try:
            await in_thread(checkout.create, repository, commit, landing.branch, "")
            await workplace.set_up(attempt, checkout)
            sandbox = await workplace.enter(attempt, checkout)
            command, limit = attempt.turn.options.check or "", limits.TOOL_OUTPUT_CHARS
            ended = await attempt.run(sh(command), source="--check", stdin=check.reply, limit=limit, sandbox=sandbox)
        finally:
            await in_thread(checkout.remove)
            outer.warn(*attempt.warnings)
    if ended.code < 0:
        raise exit_failure("The --check command", ended, source="guard")
    if ended.code:
        said = last_words(paragraphs(ended.stdout_end.strip(), ended.stderr.strip())) or "It printed nothing."
        what = f"Merged with its base, {landing.branch} fails `{one_line(check.options.check or '', 200, '…')}`"
        raise failed("check", f"{what} {exit_note(ended.code)}: {said}", "guard")


def prepare(attempt: Attempt) -> None:
    """Merge the base for a repair, or else brief the agent on earlier branches. Call it in a thread."""
    landing, repository = attempt.go.landing, Repository(attempt.workdir())
    if landing and not attempt.go.steps and not Checkout(workplace.folder_of(attempt)).ready:
        if conflicts := git.catch_up(repository, landing.branch, base_of(attempt)):
            attempt.guard_output = f"The files that conflict now: {git.listed(conflicts)}"
    elif not landing:
        with suppress(TickworkError):  # If git fails, the checkout says why.
            attempt.briefing += _review(attempt, repository)


def _review(attempt: Attempt, repository: Repository) -> list[str]:
    earlier = attempt.go.earlier
    open_ones = {each.name: each.commit for each in earlier if not each.discarded}
    fates = git.fates(repository, base_of(attempt), open_ones) if open_ones else {}
    waiting, discarded = [], []
    for each in earlier:
        fate = "discarded" if each.discarded else fates[each.name]
        subject = repository.git.maybe("log", "-1", "--no-merges", "--format=%s", each.commit or each.name, "--")
        line = f"- {each.name} {marked(one_line(subject, _SUBJECT_CHARS, '…')) if subject else ''}"
        if fate == "waiting":
            waiting.append(line)
        elif fate == "discarded":
            discarded.append(f"{line} The owner's reason: {each.reason or 'none was given.'}")
    lines = ["This task's earlier branches await review. Your files lack their changes, but do not redo them:"]
    lines = [*lines, *waiting] if waiting else []
    return [*lines, "The owner discarded these branches of this task:", *discarded] if discarded else lines
