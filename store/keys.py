"""Idempotency keys, which let a repeated request find the task that it made before.

A key is used once within its scope: a caller, a webhook, a task file or an import. A task has at most one.
"""

from collections.abc import Sequence

from .database import Store, as_json, each_of
from .models import Keys

FILE_SCOPE = "file:"
"""The start of a task file's scope. The file's path follows."""


def find(store: Store, scope: str, keys: Sequence[str]) -> dict[str, int]:
    """The tasks that hold any of these keys."""
    query = "SELECT key, task FROM keys WHERE scope = ? AND key IN (SELECT value FROM json_each(?))"
    return dict(store.all(query, [scope, as_json(keys)]))


def add(store: Store, scope: str, keys: Sequence[tuple[int, str | None]]) -> None:
    """Each entry is a task that has no key yet, and its key if it is to have one."""
    store.each("INSERT INTO keys VALUES (?, ?, ?)", [(task, scope, key) for task, key in keys if key])


def assign(store: Store, scope: str, keys: Sequence[tuple[int, str | None]]) -> None:
    """Replace these tasks' keys. All old keys go first, since two tasks may be swapping theirs."""
    store.all(Keys.delete().where(Keys.task.in_(each_of(task for task, _ in keys))))
    add(store, scope, keys)


def free(store: Store, task: int) -> None:
    store.all(Keys.delete().where(Keys.task == task))
