"""The change that a task has left on a branch."""

from contextlib import suppress
from pathlib import Path

from ...common.errors import NotFound
from ...common.records import Options
from ...store import groups, runs, tasks
from ...workers.worktrees.repository import Repository
from ..state import State


def latest(state: State, seq: int) -> str:
    row = tasks.get(state.store, seq)
    options, branch = row.options, runs.latest_branch(state.store, seq)
    if options.each and (branches := groups.item_branches(state.store, seq)):
        return _of_items(row.id, options, branches)
    if not branch or not options.workdir:
        cause = "none of its runs has changed a file" if options.worktree else "it does not have --worktree"
        raise NotFound(f"{row.id} has no branch: {cause}.")
    return of_branch(options, branch)


def _of_items(task_id: str, options: Options, branches: list[str]) -> str:
    """Each change under the name of its branch. The owner may have merged and deleted some."""
    changes = []
    for branch in branches:
        with suppress(NotFound):
            changes.append(f"Branch: {branch}\n{of_branch(options, branch)}")
    if not changes:
        raise NotFound(f"The branches of the items of {task_id} are no longer in {options.workdir}.")
    return "\n".join(changes)


def of_branch(options: Options, branch: str) -> str:
    repository = Repository(Path(options.workdir or ""))
    return repository.diff(options.base or repository.current(), branch)
