"""The owner's Telegram chat: a button decides an approval, a reply continues a task, and /status gives an overview."""

from typing import TYPE_CHECKING

from ..common.errors import NotFound
from ..common.text import one_line
from ..scheduler.schedules.times import format_local
from ..scheduler.service import Scheduler, chat_handler, request_in_words, task_named_in
from .wording import against_budget, tally

# `import tickwork` loads this file, so the Bot API's client is imported only once an update comes.
if TYPE_CHECKING:
    from ..scheduler.reports.telegram import Incoming, Update

_HELP = "Reply with text to a task's report to continue that task, or send /status."
_NOT_A_REPORT = "That is not the report of a run, so nothing was done. An approval is decided with its buttons."
_APPROVALS_SHOWN = 5


@chat_handler
def answer(scheduler: Scheduler, update: "Update") -> str:
    message = update.message
    if update.callback_query:
        return _decide(scheduler, update.callback_query.data)
    assert message
    if message.text.strip().lower().partition("@")[0] == "/status":
        return _status(scheduler)
    if message.reply_to_message and message.text.strip():
        return _continue(scheduler, message.reply_to_message, message.text)
    return _HELP


def _decide(scheduler: Scheduler, data: str) -> str:
    from ..scheduler.reports.telegram import APPROVE, DENY

    word, _, approval_id = data.partition(":")
    if word not in (APPROVE, DENY):
        return "That button is not Tickwork's, so nothing was done."
    approval = scheduler.approve(approval_id) if word == APPROVE else scheduler.deny(approval_id)
    may = "may" if word == APPROVE else "may not"
    return f"{approval.state.capitalize()}: {_label(scheduler, approval.task_id)} {may} {request_in_words(approval)}."


def _continue(scheduler: Scheduler, report: "Incoming", text: str) -> str:
    """Reply to the report's task. Its id is read from the report's own text, so a reply to an old report works too."""
    task_id = task_named_in(report.text or report.caption) if report.is_written_by_bot() else None
    if not task_id:
        return _NOT_A_REPORT
    try:
        task = scheduler.reply(task_id, text)
    except NotFound:
        return "That task has been pruned, so there is no conversation to continue. Nothing was done."
    where = "comes here" if task.notify == "telegram" else f"will be in `tickwork task show {task.id}`"
    return f"Passed on to {_label(scheduler, task_id)}. The answer {where}."


def _status(scheduler: Scheduler) -> str:
    from ..scheduler.diagnostics.status import look

    seen, asked = look(scheduler), scheduler.approvals()
    lines = [
        f"Tasks: {tally(seen.tasks) or 'none'}",
        f"Today: {against_budget(seen.today, seen.budget_usd)}",
        *(f"⚠️ {text}" for text in (seen.warning, *seen.stalled) if text),
        *(f"⏸ {hold.message}" for hold in seen.holds),
        *([f"Approvals that wait: {len(asked):,}"] if asked else []),
        *(
            f"❓ {_label(scheduler, each.task_id)} asks to {request_in_words(each)}"
            for each in asked[:_APPROVALS_SHOWN]
        ),
        *(f"Next: {format_local(slot.at)}, {slot.label}" for slot in seen.next_slots if slot.at),
    ]
    return "\n".join(lines)


def _label(scheduler: Scheduler, task_id: str) -> str:
    return one_line(scheduler.get(task_id).name or task_id, 60)
