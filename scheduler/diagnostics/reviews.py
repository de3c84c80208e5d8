"""The tasks whose slots are skipped because too many of their branches await review. Git is asked each time."""

from functools import lru_cache
from pathlib import Path

from msgspec import Struct

from ...common.errors import TickworkError
from ...common.limits import BRANCHES_UNREVIEWED
from ...common.records import Task
from ...store import inbox, views
from ..state import State


class Review(Struct):
    task: Task
    at: int
    sentence: str


def due(state: State) -> list[Review]:
    found = []
    for seq, skipped in inbox.skipped_with_branches(state.store):
        for task in views.tasks(state.store, [seq]):
            if (run := views.run(state.store, skipped)) and (sentence := _ask_git(task)):
                found.append(Review(task, run.started_at, sentence))
    return found


def _ask_git(task: Task) -> str | None:
    from ...workers.worktrees.repository import Repository

    if not task.worktree or not task.workdir:
        return None
    try:
        repository = Repository(Path(task.workdir))
        tips = repository.git("for-each-ref", "--format=%(objectname) %(refname)") + repository.current()
        waiting = _unreviewed(repository.top, task.id, task.base or "HEAD", hash(tips))
    except (TickworkError, OSError):
        return None  # Its next slot fails with the cause, which reaches the inbox that way.
    if len(waiting) < BRANCHES_UNREVIEWED:
        return None
    where = f"{len(waiting)} branches await review in {repository.top}"
    return f"{where}, and slots are skipped until you merge or delete one: {', '.join(waiting)}"


@lru_cache(maxsize=256)
def _unreviewed(top: Path, task_id: str, base: str, _tips: int) -> list[str]:
    """Looking for squashed branches takes many calls of git, so the answer is kept until a ref moves."""
    from ...workers.worktrees.repository import Repository

    return Repository(top).unreviewed(task_id, base, at_least=BRANCHES_UNREVIEWED)
