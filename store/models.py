"""The peewee models, for queries away from the tick. The migrations own the schema, and explain it."""

from peewee import BlobField, CompositeKey, FloatField, IntegerField, Model, TextField


class Tasks(Model):
    seq = IntegerField(primary_key=True)
    id = TextField()
    session = IntegerField()
    status = TextField()
    phase = TextField()
    slot = IntegerField()
    position = IntegerField(null=True)
    due_at = IntegerField(null=True)
    scheduled_for = IntegerField(null=True)
    anchor = IntegerField(null=True)
    owed_until = IntegerField(null=True)
    backlog = IntegerField()
    capped = IntegerField()
    isolation = TextField()
    manual = IntegerField()
    cut_off = IntegerField()
    last_slot = IntegerField()
    attempts = IntegerField()
    interruptions = IntegerField()
    wait_kind = TextField(null=True)
    wait_key = TextField(null=True)
    wait_until = IntegerField(null=True)
    turn = TextField(null=True)
    streak = IntegerField()
    tripped_at = IntegerField(null=True)
    digest = TextField(null=True)
    created_at = IntegerField()
    updated_at = IntegerField()
    started_at = IntegerField(null=True)
    completed_at = IntegerField(null=True)
    last_scheduled_at = IntegerField(null=True)
    last_success_at = IntegerField(null=True)
    origin = TextField()
    trigger_source = TextField()
    parent = IntegerField(null=True)
    root = IntegerField(null=True)
    depth = IntegerField()
    chain_root = IntegerField(null=True)
    item_of = IntegerField(null=True)
    group_id = TextField(null=True)
    key = TextField(null=True)
    checksum = IntegerField(null=True)
    name = TextField(null=True)
    revision = IntegerField()
    agent = TextField()
    schedule = TextField(null=True)
    options = TextField()
    outside = TextField(null=True)
    message = TextField()
    last_error_category = TextField(null=True)
    last_error = TextField(null=True)
    result = TextField(null=True)
    defaulted = TextField(null=True)
    payer = IntegerField(null=True)
    accounts = TextField(null=True)
    answered = IntegerField()
    by_since = IntegerField(null=True)
    listed_slot = IntegerField(null=True)
    gathered = IntegerField(null=True)
    on_branch = TextField(null=True)
    landing = TextField(null=True)


class Keys(Model):
    task = IntegerField(primary_key=True)
    scope = TextField()
    key = TextField()


class Links(Model):
    parent = TextField()
    child = IntegerField()
    child_group = TextField(null=True)

    class Meta:
        primary_key = CompositeKey("parent", "child")


class Approvals(Model):
    seq = IntegerField(primary_key=True)
    id = TextField()
    task = IntegerField()
    step = IntegerField(null=True)
    created_at = IntegerField()
    expires_at = IntegerField()
    decision = TextField(null=True)
    used = IntegerField()
    reason = TextField(null=True)
    tool = TextField()
    arguments = TextField()
    void = IntegerField()


class Sessions(Model):
    seq = IntegerField(primary_key=True)
    id = TextField()
    created_at = IntegerField(null=True)
    deleted = IntegerField()
    rights = TextField()
    agent = TextField(null=True)
    backlog = IntegerField(null=True)
    capped = IntegerField(null=True)
    isolation = TextField(null=True)
    requester = TextField(null=True)
    ready_at = IntegerField(null=True)
    owner = TextField(null=True)
    changed = IntegerField()
    fallbacks = TextField(null=True)
    answered = IntegerField(null=True)


class Runs(Model):
    seq = IntegerField(primary_key=True)
    id = TextField()
    task = IntegerField()
    session = IntegerField()
    slot = IntegerField()
    attempt = IntegerField()
    outcome = TextField()
    count = IntegerField()
    worker = TextField(null=True)
    worker_pid = IntegerField(null=True)
    started_at = IntegerField()
    finished_at = IntegerField(null=True)
    input_tokens = IntegerField(null=True)
    output_tokens = IntegerField(null=True)
    cost_usd = FloatField(null=True)
    error_category = TextField(null=True)
    error = TextField(null=True)
    reply = TextField(null=True)
    revision = IntegerField()
    model = TextField(null=True)
    warnings = TextField(null=True)
    message = TextField(null=True)
    nominal_usd = FloatField(null=True)
    branch = TextField(null=True)
    diffstat = TextField(null=True)
    commit_id = TextField(null=True)
    agent = TextField(null=True)
    inputs = TextField(null=True)
    reason = TextField(null=True)
    redacted = IntegerField(null=True)


class Accounts(Model):
    kind = TextField()
    owner = TextField()
    slot = IntegerField()
    after_run = IntegerField()
    spent = FloatField()

    class Meta:
        primary_key = CompositeKey("owner", "kind", "slot", "after_run")


class Transcripts(Model):
    seq = IntegerField(primary_key=True)
    session = IntegerField()
    turn = TextField(null=True)
    message = TextField()
    reply = TextField()
    kept = IntegerField()


class Spend(Model):
    task = IntegerField()
    day = TextField()
    agent = TextField()
    pruned = TextField()
    input_tokens = IntegerField()
    output_tokens = IntegerField()
    unpriced_tokens = IntegerField()
    cost_usd = FloatField()
    nominal_usd = FloatField()
    caused_turns = IntegerField()
    pruned_tasks = IntegerField()
    saved_usd = FloatField()

    class Meta:
        primary_key = CompositeKey("task", "day", "agent", "pruned")


class Groups(Model):
    group_id = TextField(primary_key=True)
    max_total_usd = FloatField(null=True)
    notify = TextField(null=True)
    live_task = IntegerField(null=True)


class GroupCounts(Model):
    group_id = TextField()
    status = TextField()
    n = IntegerField()
    oldest = IntegerField()
    newest = IntegerField()

    class Meta:
        primary_key = CompositeKey("group_id", "status")
        table_name = "group_counts"


class Inbox(Model):
    seq = IntegerField(primary_key=True)
    subject = TextField()
    kind = TextField()
    arrived = IntegerField()
    seen = IntegerField()
    since = IntegerField(null=True)
    arrival = IntegerField()
    task = IntegerField()
    run = IntegerField()
    at = IntegerField()


class Staged(Model):
    seq = IntegerField(primary_key=True)
    loader = TextField()
    body = BlobField()
    group_id = TextField(null=True)


class Outbox(Model):
    seq = IntegerField(primary_key=True)
    task = IntegerField(null=True)
    key = TextField(null=True)
    channel = TextField()
    state = TextField()
    attempts = IntegerField()
    created_at = IntegerField()
    updated_at = IntegerField()
    due_at = IntegerField()
    dropped = IntegerField()
    error = TextField(null=True)
    text = TextField()
    extras = TextField(null=True)
    attachment = TextField(null=True)
    message_id = IntegerField(null=True)


class Bots(Model):
    bot = TextField(primary_key=True)
    next_update = IntegerField()
    heard_at = IntegerField(null=True)
    trouble = TextField(null=True)


class Branches(Model):
    seq = IntegerField(primary_key=True)
    name = TextField()
    task = IntegerField(null=True)
    run = IntegerField()
    commit_id = TextField(null=True)
    placeholders = TextField()
    options = TextField(null=True)
    state = TextField()
    reason = TextField(null=True)
    ended_at = IntegerField(null=True)
