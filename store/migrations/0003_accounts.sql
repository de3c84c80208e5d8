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

CREATE TRIGGER group_count_update AFTER UPDATE OF status ON tasks
WHEN new.status != old.status AND old.group_id NOT NULL BEGIN
    UPDATE group_counts SET n = n - 1 WHERE group_id = old.group_id AND status = old.status;
    INSERT INTO group_counts VALUES (old.group_id, new.status, 1, old.seq, old.seq)
    ON CONFLICT DO UPDATE SET n = n + 1, oldest = min(oldest, old.seq), newest = max(newest, old.seq);
END;
CREATE TRIGGER group_count_delete AFTER DELETE ON tasks WHEN old.group_id NOT NULL BEGIN
    UPDATE group_counts SET n = n - 1 WHERE group_id = old.group_id AND status = old.status;
END;

-- ==== Runs ====

-- ==== Accounts ====
