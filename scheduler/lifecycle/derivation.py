"""Which options a derived task inherits from its source.

The table lists what is dropped, and all else is passed on, so that a new right or restriction cannot be forgotten.
"""

from typing import Literal, get_args

from msgspec.structs import replace

from ...common.records import ASK_RUN, Options

Derived = Literal["item", "follow-up", "reply", "copy", "trial"]

_ALL: tuple[Derived, ...] = get_args(Derived)
_OTHER_WORK: tuple[Derived, ...] = ("follow-up", "reply")
"""The kinds that have a message of their own. An item, a copy and a trial do their source's work."""
_UNCHAINED: tuple[Derived, ...] = ("item", "trial", *_OTHER_WORK)
_OTHER_WORK_OR_TRIAL: tuple[Derived, ...] = ("trial", *_OTHER_WORK)

DROPPED_BY: dict[str, tuple[Derived, ...]] = {
    # When the source runs.
    "catch_up": _ALL,
    "max_late_ms": _ALL,
    "except_holidays": _ALL,
    "after": _UNCHAINED,
    "on": _UNCHAINED,
    "each": _UNCHAINED,
    "once_per": _UNCHAINED,
    "watch": _UNCHAINED,
    # What the source's own work needs, and must give.
    "run_if": _OTHER_WORK,
    "if_changed": _OTHER_WORK,
    "check": _OTHER_WORK_OR_TRIAL,
    "schema": _OTHER_WORK,
    "rounds": _OTHER_WORK,
    "fresh": _OTHER_WORK,
    "notify_on": _OTHER_WORK_OR_TRIAL,
    "by": _OTHER_WORK_OR_TRIAL,
    "attach": _OTHER_WORK,
    # A trial sends no report, and tests only the agent that it names.
    "notify": ("trial",),
    "fallback": ("trial",),
    # A model cannot give a task a command or a value, even one that its own task has.
    "setup": ("follow-up", "trial"),
    "env": ("follow-up",),
    "context": ("follow-up",),
}

_UNSET = Options()


def options_for(kind: Derived, source: Options) -> Options:
    options = replace(source, **{name: getattr(_UNSET, name) for name, kinds in DROPPED_BY.items() if kind in kinds})
    if kind == "reply" and source.worktree:
        # The reply adds to the same branch, which must still pass the check.
        options.check, options.rounds = source.check, source.rounds
    elif kind in ("item", "trial"):
        options.fresh = True
        if source.asks_to_start or kind == "trial":
            # The approval of their task's slot covers all items, and the owner starts a trial in person.
            options.ask = tuple(grant for grant in source.ask or () if grant != ASK_RUN) or None
    return options
