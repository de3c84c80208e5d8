import random
from datetime import UTC, datetime
from itertools import pairwise

import pytest

from support.simulated import HOUR, at, every, failing
from tickwork.common.errors import BadInput
from tickwork.common.records import Cron
from tickwork.scheduler.diagnostics import dashboard, listing
from tickwork.scheduler.diagnostics.listing import Folded
from tickwork.store import search


def labels(page):
    return [f"[{item.name}]" if isinstance(item, Folded) else item.name or item.user_message for item in page.items]


def found(rig, **query):
    return labels(listing.browse(rig.scheduler, **query))


def load(rig, group, count):
    rig.scheduler.create_many([{"userMessage": f"row {n}"} for n in range(count)], group=group)


def test_group_is_one_row_with_counts_that_follow_its_tasks(rig):
    rig.create(name="standup", schedule=every(HOUR))
    load(rig, "reviews", 200)
    assert found(rig) == ["[reviews]", "standup"]
    rig.tick()
    assert found(rig, status=["running"]) == ["[reviews]"]
    rig.settle(lambda flight: flight.fail("gave_up") if flight.turn.message == "row 7" else flight.reply())
    assert listing.browse(rig.scheduler).items[0].counts == {"completed": 199, "failed": 1}
    assert (found(rig, status=["failed"]), found(rig, status=["pending"])) == (["[reviews]"], ["standup"])
    assert found(rig, group="reviews", status=["failed"]) == ["row 7"]
    rig.scheduler.prune(0)
    assert found(rig) == ["standup"]


def test_search_finds_names_messages_ids_and_groups_with_the_tasks_of_groups_last(rig):
    task = rig.create("Count each Row of the sheet", name="tally")
    load(rig, "rows", 2)
    assert found(rig, text="ROW") == ["[rows]", "tally", "row 1", "row 0"]
    for text in ("tall", "sheet count", task, task[:10], task[2:10]):
        assert found(rig, text=text) == ["tally"]
    assert found(rig, text="sheet cellar") == []


@pytest.mark.parametrize("pool", [1, 100])
def test_search_finds_the_keys_of_groups_but_no_other_key_and_keeps_to_its_group(rig, monkeypatch, pool):
    monkeypatch.setattr(search, "POOL", pool)
    rig.scheduler.create({"userMessage": "alone", "key": "k7"})
    for group in ("Äpfel", "pears"):
        rig.scheduler.create_many([{"userMessage": f"{group[-1]}{n}", "key": f"k{n}"} for n in (7, 8)], group=group)
    assert found(rig, text="k7") == ["s7", "l7"]
    assert found(rig, text="k7", group="pears") == ["s7"]
    assert found(rig, text="äpf") == ["[Äpfel]", "l8", "l7"]
    assert found(rig, text="group") == []


@pytest.mark.parametrize("text", ["100%", "a_b", "\\", "'", '"', "é*", "é?", "é[x]", "é^", "é-", "Übersicht", "伸ばす"])
def test_search_text_is_only_text(rig, text):
    rig.create("1000 axb éx", name="other")
    rig.create(f"See {text} now", name="wanted")
    assert found(rig, text=text.swapcase()) == ["wanted"]


def test_sorts_by_name_and_by_next_and_last_run(rig):
    for name, hours in (("b", 5), ("C", 2), ("a", 3)):
        rig.create(name=name, schedule=every(hours * HOUR))
    rig.create(name="d", paused=True)
    rig.live(3 * HOUR)
    orders = {sort: "".join(found(rig, sort=sort)) for sort in listing.SORTS}
    assert orders == {"newest": "daCb", "oldest": "bCad", "name": "abCd", "next": "Cbad", "last": "aCdb"}


@pytest.mark.parametrize("sort", listing.SORTS)
@pytest.mark.parametrize("query", [{}, {"text": "o"}, {"group": "g3"}, {"fold": False}, {"status": ["blocked"]}])
def test_pages_hold_each_row_once_and_lead_back(rig, monkeypatch, sort, query):
    monkeypatch.setattr(search, "POOL", 10)
    chance = random.Random(1)
    for n in range(40):
        rig.create(f"job {chance.randrange(9)}", every(chance.randint(1, 3) * HOUR) if n % 3 else None)
        if n % 10 == 3:
            load(rig, f"g{n}", 12)
        if n % 15 == 14:
            rig.live(HOUR, failing("tool"))
    query = {**query, "sort": sort, "thorough": True}
    pages = [listing.browse(rig.scheduler, limit=5, **query)]
    while cursor := pages[-1].next_cursor:
        pages.append(listing.browse(rig.scheduler, limit=5, cursor=cursor, **query))
    assert len(pages) > 2
    assert [item for page in pages for item in page.items] == listing.browse(rig.scheduler, limit=999, **query).items
    assert pages[0].previous_cursor is None
    for before, page in pairwise(pages):
        assert listing.browse(rig.scheduler, limit=5, cursor=page.previous_cursor, **query) == before


def test_search_of_a_large_store_says_that_it_is_bounded_and_still_finds_standing_jobs_names_and_ids(rig, monkeypatch):
    monkeypatch.setattr(search, "POOL", 10)
    rig.create("old job", every(HOUR))
    old = rig.create("old note", name="first")
    assert listing.browse(rig.scheduler, text="old").partial is None
    for _ in range(20):
        rig.create()
    whole = listing.browse(rig.scheduler, text="old")
    assert (labels(whole), whole.partial) == (["first", "old job"], None)
    monkeypatch.setattr(listing, "READ_WHOLE", 20)
    bounded = listing.browse(rig.scheduler, text="old")
    assert (labels(bounded), bounded.partial) == (["old job"], listing.PARTIAL)
    assert found(rig, text="fir") == found(rig, text=old[:10]) == ["first"]
    assert found(rig, text="old", thorough=True) == ["first", "old job"]
    assert found(rig, sort="oldest", limit=2) == ["old job", "first"]


def test_bad_order_cursor_and_overlong_search_are_refused(rig):
    load(rig, "g", 3)
    by_name = listing.browse(rig.scheduler, group="g", sort="name", limit=1).next_cursor
    for query in ({"sort": "size"}, {"cursor": "é"}, {"cursor": "W10="}, {"cursor": by_name}, {"text": "x" * 201}):
        with pytest.raises(BadInput):
            listing.browse(rig.scheduler, **query)


def test_very_name_comes_first_in_any_order(rig):
    rig.create(name="backup logs")
    rig.create(name="Backup")
    load(rig, "backups", 1)
    rig.create("Check the backup")
    assert {found(rig, text="backup", sort=sort)[0] for sort in listing.SORTS} == {"Backup"}


def test_failed_takes_in_a_recurring_task_until_it_succeeds_unless_a_program_asks(rig):
    rig.create(name="hourly", schedule=every(HOUR))
    rig.scheduler.create_many([{"userMessage": "row", "schedule": every(HOUR)}], group="g")
    rig.live(HOUR, failing("gave_up"))
    assert found(rig, status=["failed"]) == ["[g]", "hourly"]
    assert found(rig, status=["failed"], group="g") == ["row"]
    assert found(rig, status=["failed"], fold=False) == []
    rig.live(HOUR)
    assert found(rig, status=["failed"]) == []


def test_next_slot_is_the_first_that_no_holiday_skips(rig):
    eve = int(datetime(2030, 12, 24, 12, tzinfo=UTC).timestamp() * 1000)
    rig.jump(eve - rig.scheduler.now())
    for name, hour, place in (("german", 7, "DE"), ("american", 8, "US"), ("always", 9, None)):
        rig.create(name=name, schedule=Cron(f"0 {hour} * * *", "UTC"), exceptHolidays=place)
    once = rig.create(name="once", schedule=at(eve + 22 * HOUR), exceptHolidays="US")
    assert "Christmas Day" in rig.scheduler.get(once).waiting
    coming = [(task.name, (task.scheduled_for - eve) // HOUR) for task in dashboard.next_up(rig.scheduler, 5)]
    assert coming == [("always", 21), ("american", 44), ("german", 67)]
    assert [task.name for task in dashboard.next_up(rig.scheduler, 1)] == ["always"]
    assert [lane.task.name for lane in dashboard.next_day(rig.scheduler, 5).lanes] == ["always"]
    assert found(rig, sort="next")[-2:] == ["american", "german"]
    rig.live(3 * 24 * HOUR)
    assert rig.scheduler.get("german").last_success_at == eve + 67 * HOUR
