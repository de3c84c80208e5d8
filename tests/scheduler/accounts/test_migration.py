"""Work that format 2 left unfinished comes under the accounts that it would have today."""

import shutil
from contextlib import closing

import apsw
import pytest

from support.deployment import ROOT
from support.model_server import ModelServer, metered
from tickwork.scheduler import Scheduler, Waiting

# `answered` becomes a member of the group `rows`, whose cap is $1, and `later` becomes its follow-up.
AS_FOLLOW_UP = """
UPDATE tasks SET keyspace = 'group:rows', key = 'cause', options = json_set(options, '$.maxCostUsd', 0.5)
WHERE name = 'answered';
INSERT INTO group_counts SELECT keyspace, status, 1, seq, seq FROM tasks WHERE name = 'answered';
UPDATE tasks SET (parent, root, depth, agent) = (SELECT seq, seq, 1, agent FROM tasks WHERE name = 'answered')
WHERE name = 'later';
UPDATE runs SET cost_usd = {run_usd} WHERE task = (SELECT seq FROM tasks WHERE name = 'answered');
UPDATE groups SET spent_usd = {group_usd};
"""


@pytest.fixture
def migrated(deployment):
    def migrated(**spent):
        path = shutil.copy(ROOT / "tests/reliability/stored/format-2.sqlite", deployment.state_dir / "tasks.sqlite")
        with closing(apsw.Connection(str(path))) as db:
            db.execute(AS_FOLLOW_UP.format(**spent))
        return Scheduler(deployment.state_dir)

    with ModelServer([metered(input=1000, output=0)]) as model:
        deployment.configure({"agents": {"default": {"url": model.url, "inputUsdPerMtok": 10}}})
        yield migrated


def test_follow_up_waits_at_the_cap_that_its_group_had_spent(migrated):
    with migrated(run_usd=0.1, group_usd=1) as scheduler:
        with pytest.raises(Waiting, match="The group rows has spent"):
            scheduler.run("later")
        assert scheduler.cancel_group("rows") == 1


def test_follow_up_ends_at_the_limit_that_its_creator_had_spent(migrated):
    with migrated(run_usd=0.5, group_usd=0.5) as scheduler:
        assert scheduler.run("later").last_error_category == "budget"


def test_follow_up_is_counted_under_its_creator(migrated):
    with migrated(run_usd=0.1, group_usd=0.1) as scheduler:
        before = scheduler.group("rows").cost_usd or 0
        assert scheduler.run("later").status == "completed"
        assert scheduler.group("rows").cost_usd == pytest.approx(before + 0.01)
