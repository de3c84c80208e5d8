-- Format 3. Tables that are not named here are as in the migrations before it.

-- ==== Idempotency keys ====

-- A scope is a caller, a webhook, a task file or an import. See store/keys.py.
CREATE TABLE keys (task INTEGER PRIMARY KEY, scope TEXT NOT NULL, key TEXT NOT NULL);
INSERT INTO keys SELECT seq, keyspace, key FROM tasks
WHERE keyspace NOT GLOB 'group:*' AND keyspace NOT GLOB 'items:*' AND key NOT NULL;
CREATE UNIQUE INDEX keys_scope ON keys (scope, key);

UPDATE tasks SET keyspace = NULL, key = NULL WHERE keyspace NOT GLOB 'group:*' AND keyspace NOT GLOB 'items:*';

-- ==== Groups ====

-- A group's id is `group:NAME` for tasks that were loaded, or `items:TASK_ID` for the items of an --each.
DROP TRIGGER group_count_update;
DROP TRIGGER group_count_leave;
DROP TRIGGER group_count_delete;
DROP INDEX tasks_ungrouped;
ALTER TABLE tasks RENAME COLUMN keyspace TO group_id;
ALTER TABLE groups RENAME COLUMN keyspace TO group_id;
ALTER TABLE group_counts RENAME COLUMN keyspace TO group_id;
ALTER TABLE staged RENAME COLUMN keyspace TO group_id;
ALTER TABLE reservations RENAME COLUMN keyspace TO group_id;
CREATE INDEX tasks_ungrouped ON tasks (status) WHERE group_id IS NULL AND item_of IS NULL;

INSERT INTO group_counts
SELECT group_id, status, count(*), min(seq), max(seq) FROM tasks WHERE group_id GLOB 'items:*' GROUP BY 1, 2;

CREATE TRIGGER group_count_delete AFTER DELETE ON tasks WHEN old.group_id NOT NULL BEGIN
    UPDATE group_counts SET n = n - 1 WHERE group_id = old.group_id AND status = old.status;
END;

-- ==== Counts ====

-- A trigger took half of the time of saving a task, so `tasks.save` now counts changes of status, many at a time.
DROP TRIGGER count_update;
CREATE TRIGGER count_rescheduled AFTER UPDATE OF schedule ON tasks
WHEN (new.schedule IS NULL) != (old.schedule IS NULL) BEGIN
    UPDATE counts SET n = n + iif(kind = iif(new.schedule IS NULL, 'unscheduled', 'scheduled'), 1, -1)
    WHERE status = new.status AND kind != 'item';
END;

-- ==== Edits ====

ALTER TABLE tasks ADD COLUMN defaulted TEXT;   -- the options that hold a default, and not what the user set
ALTER TABLE revisions ADD COLUMN options TEXT; -- from now on, an edit of the options makes a revision too
ALTER TABLE approvals ADD COLUMN void INTEGER NOT NULL DEFAULT 0;  -- the task was edited after the owner was asked

-- ==== Runs ====

ALTER TABLE runs ADD COLUMN commit_id TEXT;    -- the tip of `branch` when the run ended
ALTER TABLE runs ADD COLUMN agent TEXT;        -- null in older runs, whose agent is that of their revision
ALTER TABLE runs ADD COLUMN inputs TEXT;       -- the digest of what a follower was handed
ALTER TABLE runs ADD COLUMN reason TEXT;       -- why a slot did not run; see `Reason` in store/runs.py

UPDATE runs SET reason = CASE error
    WHEN 'Its condition said that there was nothing to do.' THEN 'guard'
    WHEN 'The task was still busy with an earlier slot.' THEN 'overlap'
    WHEN 'The chain was still busy with an earlier slot.' THEN 'chain_busy' END
WHERE outcome = 'skipped';
UPDATE runs SET agent = (SELECT agent FROM sessions WHERE seq = runs.session) WHERE outcome = 'running';

-- Whoever stores a run that has ended adds it to the inbox, so that opening a run fires no trigger.
DROP TRIGGER inbox_run_added;

-- Large content that runs refer to, stored once. It goes with the last of them.
CREATE TABLE contents (digest TEXT PRIMARY KEY, text TEXT NOT NULL);
CREATE INDEX runs_inputs ON runs (inputs) WHERE inputs NOT NULL;
CREATE TRIGGER contents_release AFTER DELETE ON runs WHEN old.inputs NOT NULL BEGIN
    DELETE FROM contents WHERE digest = old.inputs AND NOT EXISTS (SELECT 1 FROM runs WHERE inputs = old.inputs);
END;

-- ==== Accounts ====
