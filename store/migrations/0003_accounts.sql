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
ALTER TABLE runs ADD COLUMN redacted INTEGER;  -- true if a secret was taken out of `reply`

UPDATE runs SET reason = CASE error
    WHEN 'Its condition said that there was nothing to do.' THEN 'guard'
    WHEN 'The task was still busy with an earlier slot.' THEN 'overlap'
    WHEN 'The chain was still busy with an earlier slot.' THEN 'chain_busy' END
WHERE outcome = 'skipped';
UPDATE runs SET agent = (SELECT agent FROM sessions WHERE seq = runs.session) WHERE outcome = 'running';

-- Sessions wait in one queue only if the same agents may take over from theirs. See `ReadyQueue` in store/queue.py.
ALTER TABLE sessions ADD COLUMN fallbacks TEXT DEFAULT '';

-- Whoever stores a run that has ended adds it to the inbox, so that opening a run fires no trigger.
DROP TRIGGER inbox_run_added;

-- Inputs and attachments, stored once under their SHA-256. Each goes with the last run that refers to it.
CREATE TABLE contents (digest TEXT PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE run_contents (run INTEGER NOT NULL, digest TEXT NOT NULL, PRIMARY KEY (run, digest)) WITHOUT ROWID;
CREATE INDEX run_contents_digest ON run_contents (digest);
CREATE TRIGGER runs_release AFTER DELETE ON runs BEGIN
    DELETE FROM run_contents WHERE run = old.seq;
END;
CREATE TRIGGER contents_release AFTER DELETE ON run_contents BEGIN
    DELETE FROM contents WHERE digest = old.digest
    AND NOT EXISTS (SELECT 1 FROM run_contents WHERE digest = old.digest);
END;

ALTER TABLE inputs ADD COLUMN folder TEXT;     -- see `Draft` in store/tasks.py

-- ==== Accounts ====

-- A follow-up or a reply has the first task of those that caused it, and a JSON array of the accounts that it inherits.
ALTER TABLE tasks ADD COLUMN payer INTEGER;
ALTER TABLE tasks ADD COLUMN accounts TEXT;

-- What a group, or one slot of a task, has spent of its limit. See `Account` in store/accounts.py.
CREATE TABLE accounts (
    kind TEXT NOT NULL,
    owner TEXT NOT NULL,                 -- the id of the group or the task
    slot INTEGER NOT NULL,               -- 0 for a group or a one-shot
    after_run INTEGER NOT NULL,
    spent REAL NOT NULL,
    PRIMARY KEY (owner, kind, slot, after_run)
) WITHOUT ROWID;

-- Format 2 knew only each task's direct cause. A task that the owner made is `fresh`: it inherits no slot's accounts.
CREATE TEMP TABLE causes (task INTEGER PRIMARY KEY, payer INTEGER NOT NULL, fresh INTEGER NOT NULL);
WITH RECURSIVE ancestors (task, ancestor, fresh) AS (
    SELECT seq, parent, root IS NULL FROM tasks WHERE parent NOT NULL
    UNION SELECT seq, root, FALSE FROM tasks WHERE root NOT NULL
    UNION SELECT task, coalesce(root, parent), fresh FROM ancestors CROSS JOIN tasks ON seq = ancestor
    WHERE coalesce(root, parent) < seq)
INSERT INTO causes SELECT task, min(ancestor), fresh FROM ancestors CROSS JOIN tasks ON seq = ancestor
WHERE ancestor < task GROUP BY task;

-- The slots whose limits are shared now: the latest of each task that has follow-ups, and that of each --each.
CREATE TEMP TABLE shared_slots AS
SELECT t.seq, t.id, t.options, coalesce(t.anchor, t.chain_root) AS recurring, coalesce(g.spent_usd, 0) AS items_usd,
    iif(g.group_id NOT NULL, t.slot, (SELECT slot FROM runs WHERE task = t.seq AND attempt ORDER BY seq DESC)) AS slot,
    iif(g.group_id NOT NULL, 1 << 62, (SELECT max(seq) FROM runs WHERE task = t.seq AND attempt)) AS latest_run
FROM tasks t LEFT JOIN groups g ON g.group_id = 'items:' || t.id
WHERE t.seq IN (SELECT root FROM tasks WHERE root NOT NULL)
    OR t.id IN (SELECT substr(group_id, 7) FROM groups WHERE group_id GLOB 'items:*');
ALTER TABLE shared_slots ADD COLUMN after_run INTEGER;
UPDATE shared_slots SET after_run = (
    SELECT coalesce(max(seq), 0) FROM runs WHERE task = shared_slots.seq AND slot = shared_slots.slot
    AND seq < latest_run AND outcome IN ('completed', 'failed', 'blocked'));

CREATE TEMP VIEW slot_runs AS
SELECT s.seq AS task, r.cost_usd, r.nominal_usd, r.input_tokens, r.output_tokens
FROM shared_slots s CROSS JOIN runs r ON r.task = s.seq WHERE r.slot = s.slot AND r.seq > s.after_run
UNION ALL SELECT s.seq, r.cost_usd, r.nominal_usd, r.input_tokens, r.output_tokens
FROM shared_slots s CROSS JOIN tasks t ON t.root = s.seq CROSS JOIN runs r ON r.task = t.seq
WHERE t.created_at >= s.slot;
INSERT INTO accounts
SELECT kind, id, iif(recurring, slot, 0), after_run, iif(kind = 'cost', items_usd + coalesce(usd, 0), coalesce(tokens, 0))
FROM shared_slots LEFT JOIN (
    SELECT task, total(cost_usd) + total(nominal_usd) AS usd, total(input_tokens + output_tokens) AS tokens
    FROM slot_runs GROUP BY task) ON task = seq
CROSS JOIN (SELECT 'cost' AS kind, '$.maxCostUsd' AS path UNION ALL SELECT 'tokens', '$.maxTokens')
WHERE slot NOT NULL AND iif(json_valid(options), options ->> path, NULL);

UPDATE tasks SET payer = c.payer, accounts = (
    SELECT json_group_array(json_array(kind, owner, slot, after_run)) FROM (
        SELECT 'group' AS kind, p.group_id AS owner, 0 AS slot, 0 AS after_run
        FROM tasks p WHERE p.seq = c.payer AND p.group_id GLOB 'group:*'
        UNION ALL SELECT a.kind, a.owner, a.slot, a.after_run
        FROM tasks r CROSS JOIN accounts a ON a.owner = r.id WHERE r.seq = tasks.root AND NOT c.fresh))
FROM causes c WHERE c.task = tasks.seq;
CREATE INDEX tasks_payer ON tasks (payer) WHERE payer NOT NULL;

-- Task 0 holds each day's totals, which are the daily accounts. Task -1 holds what is kept of pruned tasks.
ALTER TABLE spend RENAME TO old_spend;
CREATE TABLE spend (
    task INTEGER NOT NULL,               -- the payer
    day TEXT NOT NULL,
    agent TEXT NOT NULL,
    pruned TEXT NOT NULL DEFAULT '',     -- for task -1, a JSON array of the id, label and group that `usage` shows
    input_tokens INTEGER NOT NULL DEFAULT 0,
    output_tokens INTEGER NOT NULL DEFAULT 0,
    unpriced_tokens INTEGER NOT NULL DEFAULT 0,
    cost_usd REAL NOT NULL DEFAULT 0,
    nominal_usd REAL NOT NULL DEFAULT 0,
    caused_turns INTEGER NOT NULL DEFAULT 0,
    pruned_tasks INTEGER NOT NULL DEFAULT 0,  -- how many of them had their last spend here
    PRIMARY KEY (task, day, agent, pruned)
) WITHOUT ROWID;
INSERT INTO spend (task, day, agent, input_tokens, output_tokens, unpriced_tokens, cost_usd, caused_turns)
SELECT coalesce(c.payer, s.task), day, agent, input_tokens, output_tokens, unpriced_tokens, cost_usd, caused_turns
FROM old_spend s LEFT JOIN causes c ON c.task = s.task WHERE TRUE
ON CONFLICT DO UPDATE SET input_tokens = input_tokens + excluded.input_tokens,
    output_tokens = output_tokens + excluded.output_tokens, cost_usd = cost_usd + excluded.cost_usd,
    unpriced_tokens = unpriced_tokens + excluded.unpriced_tokens;
DROP TABLE old_spend;
-- The run of an --each has the sum of its items' runs.
INSERT INTO spend (task, day, agent, nominal_usd)
SELECT iif(is_total, 0, coalesce(t.payer, t.seq)), date(r.started_at / 1000, 'unixepoch', 'localtime'), t.agent,
    r.nominal_usd
FROM runs r CROSS JOIN tasks t ON t.seq = r.task CROSS JOIN (SELECT FALSE AS is_total UNION ALL SELECT TRUE)
WHERE r.nominal_usd > 0 AND t.item_of IS NULL
ON CONFLICT DO UPDATE SET nominal_usd = nominal_usd + excluded.nominal_usd;

-- A capped group has also counted the members that were pruned.
INSERT INTO accounts SELECT 'group', group_id, 0, 0, total(cost_usd) + total(nominal_usd)
FROM spend CROSS JOIN tasks ON seq = task WHERE group_id GLOB 'group:*' GROUP BY group_id;
INSERT INTO accounts SELECT 'group', group_id, 0, 0, spent_usd FROM groups WHERE group_id GLOB 'group:*'
ON CONFLICT DO UPDATE SET spent = max(spent, excluded.spent);
DELETE FROM groups WHERE group_id GLOB 'items:*';
ALTER TABLE groups DROP COLUMN spent_usd;

DROP VIEW slot_runs;
DROP TABLE shared_slots;
DROP TABLE causes;

-- The most that a run's model call in flight can use, and the accounts that it charges. A lost call costs this.
ALTER TABLE reservations RENAME TO old_reservations;
CREATE TABLE reservations (
    run INTEGER PRIMARY KEY,
    accounts TEXT NOT NULL,
    input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    cost_usd REAL,
    nominal_usd REAL NOT NULL
);
-- Their leaders are gone, so the next leader charges these to their tasks' accounts.
INSERT INTO reservations SELECT run,
    iif(cost_usd IS NULL, json_array(json_array('unpriced', agent, 0, 0)),
        json_array(json_array('day', '', 0, 0), json_array('group', coalesce(group_id, ''), 0, 0))),
    input_tokens, output_tokens, cost_usd, 0
FROM old_reservations;
DROP TABLE old_reservations;

-- See `Observed` in store/accounts.py. Format 2 kept the cost of a usual call, and not its input.
CREATE TABLE observed_prices (
    agent TEXT PRIMARY KEY,
    pricing TEXT NOT NULL,
    input REAL NOT NULL,
    output REAL NOT NULL,
    per_call REAL NOT NULL,
    billed INTEGER NOT NULL
) WITHOUT ROWID;
INSERT INTO observed_prices SELECT agent, pricing, 0, 0, coalesce(cost_usd, 0), coalesce(cost_usd, 0) > 0
FROM usual_calls;
DROP TABLE usual_calls;

-- ==== Provider batches ====

-- A task that has its call's answer needs nothing more of its agent, so it queues apart, where no hold stops it.
ALTER TABLE tasks ADD COLUMN answered INTEGER NOT NULL DEFAULT 0;
ALTER TABLE sessions ADD COLUMN answered INTEGER DEFAULT 0;
DROP INDEX sessions_ready;
CREATE INDEX sessions_ready ON sessions (agent, backlog, capped, isolation, answered, requester, fallbacks, ready_at)
    WHERE ready_at IS NOT NULL;

ALTER TABLE tasks ADD COLUMN by_since INTEGER;  -- when an edit gave the task its `by`

-- The columns of these two are explained in store/batches.py.
CREATE TABLE batches (
    seq INTEGER PRIMARY KEY,
    label TEXT NOT NULL,
    agent TEXT NOT NULL,
    agent_json TEXT NOT NULL,
    day TEXT NOT NULL,
    size INTEGER NOT NULL,
    created_at INTEGER NOT NULL,
    look_at INTEGER NOT NULL,
    state TEXT NOT NULL CHECK (state IN ('sending', 'doubtful', 'open', 'collected')),
    provider_id TEXT,
    cancelled_at INTEGER,
    hurried INTEGER NOT NULL,
    owner TEXT,
    worker TEXT,
    error TEXT
);

CREATE TABLE batch_calls (
    run INTEGER PRIMARY KEY,
    task INTEGER NOT NULL,
    turn TEXT NOT NULL,
    step INTEGER NOT NULL,
    revision INTEGER NOT NULL,
    agent TEXT NOT NULL,
    group_id TEXT,
    deadline INTEGER NOT NULL,
    created_at INTEGER NOT NULL,
    tokens INTEGER NOT NULL,
    permit_request BLOB NOT NULL,
    state TEXT NOT NULL CHECK (state IN ('gathered', 'sent', 'answered', 'ordinary')),
    batch INTEGER,
    permit BLOB,
    body BLOB,                           -- the request, and then the answer
    CHECK ((state = 'sent') = (batch NOT NULL))
);
CREATE INDEX batch_calls_task ON batch_calls (task);
CREATE INDEX batch_calls_batch ON batch_calls (batch) WHERE batch NOT NULL;
CREATE INDEX batch_calls_gathered ON batch_calls (agent, group_id, deadline, created_at) WHERE state = 'gathered';
CREATE INDEX batch_calls_unanswered ON batch_calls (agent, deadline, tokens, state) WHERE state != 'answered';

-- The most that a batch's calls can take from each account.
CREATE TABLE batch_reservations (
    kind TEXT NOT NULL,
    owner TEXT NOT NULL,
    slot INTEGER NOT NULL,
    after_run INTEGER NOT NULL,
    batch INTEGER NOT NULL,
    amount REAL NOT NULL,
    PRIMARY KEY (kind, owner, slot, after_run, batch)
) WITHOUT ROWID;
CREATE INDEX batch_reservations_batch ON batch_reservations (batch);

ALTER TABLE spend ADD COLUMN saved_usd REAL NOT NULL DEFAULT 0;  -- by batches, in each day's totals

-- The values of the cells that `cells` has only as they are shown, such as dates and percentages.
ALTER TABLE inputs ADD COLUMN originals TEXT;

-- ==== Only what is new ====

-- See store/item_keys.py.
CREATE TABLE item_keys (
    seq INTEGER PRIMARY KEY,
    task INTEGER NOT NULL,
    key TEXT NOT NULL,
    unlisted_at INTEGER,                 -- since when the listings have lacked it
    value TEXT
);
CREATE UNIQUE INDEX item_keys_task ON item_keys (task, key);
CREATE INDEX item_keys_new ON item_keys (task) WHERE value NOT NULL;
CREATE INDEX item_keys_unlisted ON item_keys (task, unlisted_at) WHERE unlisted_at NOT NULL;

ALTER TABLE tasks ADD COLUMN listed_slot INTEGER;  -- the latest slot whose listing the task took in
ALTER TABLE tasks ADD COLUMN gathered INTEGER;     -- for an item of such a task, the run that has its outcome
DROP INDEX tasks_items;
CREATE INDEX tasks_items ON tasks (item_of, gathered) WHERE item_of IS NOT NULL;

ALTER TABLE transcripts ADD COLUMN kept INTEGER NOT NULL DEFAULT 0;  -- the turn of a `task reply`
CREATE INDEX transcripts_kept ON transcripts (session) WHERE kept;

-- ==== Trials ====

-- What each case of a trial is given. See `Replay` in workers/turn/replay.py.
CREATE TABLE replays (task INTEGER PRIMARY KEY, body BLOB NOT NULL);
-- ==== Branches ====

-- See store/branches.py.
CREATE TABLE branches (
    seq INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    task INTEGER,
    run INTEGER NOT NULL,
    commit_id TEXT,
    placeholders TEXT NOT NULL DEFAULT '{}',
    options TEXT,                        -- those of `task`, once that has been pruned
    state TEXT NOT NULL DEFAULT 'waiting' CHECK (state IN ('waiting', 'landed', 'discarded')),
    reason TEXT,
    ended_at INTEGER
);
CREATE INDEX branches_name ON branches (name);
CREATE INDEX branches_task ON branches (task);
CREATE UNIQUE INDEX branches_waiting ON branches (name, task) WHERE state = 'waiting';
-- The first run on a branch is that of the task which began it. Later ones are replies.
INSERT INTO branches (name, run, task)
SELECT r.branch, min(r.seq), coalesce(t.item_of, t.seq) FROM runs r CROSS JOIN tasks t ON t.seq = r.task
WHERE r.branch NOT NULL GROUP BY r.branch ORDER BY 2;

ALTER TABLE tasks ADD COLUMN on_branch TEXT;   -- the branch that a reply or a landing is for, if one was named
ALTER TABLE tasks ADD COLUMN landing TEXT;     -- see `Plan` in scheduler/lifecycle/branches.py
