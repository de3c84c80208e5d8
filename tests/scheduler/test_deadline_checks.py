"""`--by` is checked, and warned about, in the same way wherever a task gets it."""

import pytest

from support.simulated import DAY, every
from tickwork.scheduler import BadInput
from tickwork.scheduler.files import applying

pytestmark = pytest.mark.filterwarnings("ignore:.*batch")

DATE = "2027-01-06 08:00"


@pytest.fixture
def notes(rig):
    rig.scheduler.note = (notes := []).append
    return notes


@pytest.fixture
def apply(rig, tmp_path):
    def apply(*lines, **how):
        (path := tmp_path / "tasks.toml").write_text("\n".join(["[tasks.once]", 'message = "go"', *lines]))
        return [change.action for change in applying.apply(rig.scheduler, path, **how)]

    return apply


def test_edit_warns_when_it_bears_on_the_deadline(rig, notes):
    rig.scheduler.edit(task := rig.create(), {"by": "6h"})
    rig.scheduler.edit(task, {"maxAttempts": 2})
    rig.scheduler.edit(task, {"agent": "anthropic:claude-haiku-4-5"})
    rig.scheduler.edit(task, {"by": "5m"})
    assert len(notes) == 2 and "no batch API" in notes[0] and "too little time" in notes[1]


def test_edit_of_a_group_warns_once_and_counts_every_row_against_the_cap(rig, notes):
    rows, defaults = [{"text": "one"}] * 100, {"agent": "anthropic:claude-haiku-4-5"}
    rig.scheduler.load(rows, group="g", message="Say {{text}}", defaults=defaults, max_total_usd=0.01)
    with pytest.warns(UserWarning, match="will not fit"):
        rig.scheduler.edit_group("g", {"by": "6h"})
    assert len(notes) == 1 and "--max-total-usd leaves before the deadline" in notes[0]


def test_task_file_warns_of_what_it_creates_or_changes(notes, apply):
    for by, dry_run, count in (("6h", True, 1), ("6h", False, 2), ("6h", False, 2), ("7h", False, 3)):
        apply(f'by = "{by}"', dry_run=dry_run)
        assert len(notes) == count and "no batch API" in notes[-1]


def test_ensure_warns_of_what_it_creates_or_changes(rig, notes):
    for by, count in (("6h", 1), ("6h", 1), ("7h", 2)):
        rig.scheduler.ensure({"userMessage": "go", "key": "k", "by": by})
        assert len(notes) == count


def test_edit_cannot_give_a_recurring_task_one_date_as_its_deadline(rig):
    with pytest.raises(BadInput, match="is one date"):
        rig.scheduler.edit(rig.create(schedule=every(DAY)), {"by": DATE})
    with pytest.raises(BadInput, match="is one date"):
        rig.scheduler.edit(rig.create(by=DATE), {"schedule": every(DAY)})


def test_task_file_can_be_applied_again_after_its_deadline(rig, apply):
    apply(f'by = "{DATE}"')
    rig.jump(9 * DAY)
    assert apply(f'by = "{DATE}"') == ["keep"]
    with pytest.raises(BadInput, match="not after the start"):
        apply('by = "2027-01-07 08:00"')


def test_ensure_can_be_repeated_after_its_deadline(rig):
    task = rig.scheduler.ensure(new := {"userMessage": "go", "key": "k", "by": DATE})
    rig.jump(9 * DAY)
    assert rig.scheduler.ensure(new).id == task.id
    for other in ({"key": "other"}, {"by": "2027-01-07 08:00"}):
        with pytest.raises(BadInput, match="not after the start"):
            rig.scheduler.ensure(new | other)


def test_copy_drops_only_a_deadline_that_has_passed(rig):
    tasks = [rig.create(by=by) for by in (DATE, "6h")]
    rig.jump(9 * DAY)
    assert [rig.scheduler.copy(task).by for task in tasks] == [None, "6h"]
