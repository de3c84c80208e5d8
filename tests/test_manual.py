"""The manual's links lead somewhere, its commands exist, and its table of limits matches the source."""

import re
import shlex
from importlib import import_module
from urllib.parse import urlsplit

import click
import pytest
from markdown_it import MarkdownIt

from support.deployment import ROOT
from tickwork.common import limits
from tickwork.interfaces.cli.commands import tickwork

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def anchors_of(page):
    """As GitHub makes them: lower case, with no punctuation, and a hyphen for each space."""
    tokens = tokens_of(page)
    headings = [tokens[number + 1].content for number, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    parts = [part for token in tokens_of(page) for part in token.children or ()]
    for link in filter(None, (part.attrs.get("href") or part.attrs.get("src") for part in parts)):
        url = urlsplit(link)
        target = page.parent / url.path if url.path else page
        if not url.scheme and (not target.exists() or (url.fragment and url.fragment not in anchors_of(target))):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    assert list(broken_links(page)) == []


def test_missing_files_and_headings_are_noticed(tmp_path):
    (tmp_path / "other.md").write_text("## The `agents.NAME` block\n\n```sh\n# comment\n```\n")
    (page := tmp_path / "page.md").write_text(
        "# Top\n\n[a](#top) [b](other.md#the-agentsname-block) [c](https://example.com/#gone)\n\n"
        "| [d](gone.md) | ![e](gone.png) |\n|---|---|\n| [f](#gone) | [g](other.md#comment) |\n"
    )
    assert list(broken_links(page)) == ["gone.md", "gone.png", "#gone", "other.md#comment"]


def unknown_words(line):
    """The subcommand or the flags of a `tickwork` command line that do not exist."""
    command, words = tickwork, shlex.split(line, comments=True)
    while isinstance(command, click.Group):
        name, *words = words
        if not (command := command.get_command(click.Context(command), name)):
            return [name]
    flags = {flag for param in command.params for flag in (*param.opts, *param.secondary_opts)}
    return [word for word in words if re.fullmatch("--?[a-z][a-z-]*", word) and word not in flags]


def test_every_example_uses_commands_and_flags_that_exist():
    blocks = [token.content for page in PAGES for token in tokens_of(page) if token.info in ("sh", "console")]
    lines = re.findall(r"^(?:\$ )?tickwork (.*)", "".join(blocks).replace("\\\n", ""), re.M)
    assert len(lines) > 50
    assert {line: unknown for line in lines if (unknown := unknown_words(line))} == {}


def test_unknown_commands_and_flags_are_noticed():
    assert unknown_words("task make --name a") == ["make"]
    assert unknown_words("task create --name a --colour red 'ls --all'  # --comment") == ["--colour"]


# The constants behind the numbers in each row of limits.md. One with no module is in `common.limits`.
LIMITS = {
    "Message": ["MESSAGE_CHARS"],
    "Name, session id, key or group": ["NAME_CHARS"],
    "Cron expression": ["CRON_CHARS"],
    "A guard's command, or a path": ["COMMAND_CHARS"],
    "Context, or all of `--env`": ["CONTEXT_BYTES"],
    "Schema": ["SCHEMA_BYTES"],
    "A time ahead, or a duration": ["AHEAD_MS"],
    "Slots in a preview": ["scheduler.schedules.schedules._MOST_SLOTS"],
    "`--attach`": ["ATTACHMENTS", "ATTACHED_BYTES"],
    "An image": ["IMAGE_PIXELS"],
    "A PDF": ["PDF_PAGES", "PDF_CPU_S"],
    "Parents": ["PARENTS"],
    "Their replies together": ["INPUT_BYTES"],
    "Items of an `--each`": ["ITEMS", "ITEMS_BYTES"],
    "Files of a folder or glob": ["common.folders.MOST_FILES"],
    "A placeholder's value in a command": ["workers.turn.attempt.VALUE_BYTES"],
    "A `--from` file": ["FILE_BYTES", "FILE_LINES"],
    "One of its lines, or `config.json`": ["BODY_BYTES"],
    "A row's message": ["REPLY_CHARS"],
    "A workbook or Parquet file": ["EXPANDED_BYTES", "WORKBOOK_MEMORY_BYTES"],
    "A task file": ["TASK_FILE_BYTES", "TASK_FILE_TASKS"],
    "Nesting of JSON or TOML": ["NESTING"],
    "Body, once decompressed": ["BODY_BYTES"],
    "Fields of a form": ["FORM_FIELDS"],
    "`limit` of a list": ["PAGE_ITEMS"],
    "Open connections": ["CONNECTIONS"],
    "Sending a request, or reading an answer": ["SLOW_CLIENT_S"],
    "Deliveries waiting to run": ["DELIVERIES_WAITING"],
    "Reply": ["REPLY_CHARS"],
    "Error": ["ERROR_CHARS"],
    "Warnings": ["WARNINGS_PER_RUN", "WARNING_CHARS"],
    "[Output](#output)": ["OUTPUT_START_CHARS", "OUTPUT_END_CHARS"],
    "Output of `--if` or `--if-changed`": ["REPLY_CHARS", "INPUT_BYTES"],
    "The diff of `--if-changed`": ["SNAPSHOT_CHARS", "workers.turn.guards.COMPARE_S"],
    "Connecting to a model": ["workers.agents.wires.network.CONNECT_S"],
    "A model's answer": ["MODEL_ANSWER_BYTES", "CALLS_PER_STEP"],
    "Checking `--schema`": ["SCHEMA_CHECK_S"],
    "Interruptions with no progress": ["scheduler.lifecycle.policies.MOST_INTERRUPTIONS"],
    "A wait that a provider announces": ["scheduler.lifecycle.policies.LONGEST_ANNOUNCED_MS"],
    "An async function after its timeout": ["workers.pool.pool.STUCK_AFTER_S"],
    "A provider's batch": ["scheduler.leader.batches.MOST_CALLS", "scheduler.leader.batches._MOST_BYTES"],
    "Output of a tool or `--check`": ["TOOL_OUTPUT_CHARS"],
    "A file": ["FILE_BYTES", "workers.tools.files.EDIT_BYTES"],
    "A folder to list": ["workers.tools.files.FOLDER_ENTRIES"],
    "A search": ["workers.tools.search_script.MATCHES", "workers.tools.files.SEARCH_S"],
    "A git command": ["workers.tools.git.GIT_S"],
    "A shell command": [],
    "A fetched page": ["workers.tools.fetch.BODY_BYTES"],
    "A fetch": ["workers.tools.fetch.TOTAL_S", "workers.tools.fetch.REDIRECTS"],
    "MCP servers": ["workers.tools.mcp_connection.TOOLS", "workers.tools.mcp_connection.START_S"],
    "An MCP call": ["workers.tools.mcp_connection.CALL_S", "workers.tools.mcp_connection.MESSAGE_BYTES"],
    "The reply": ["scheduler.lifecycle.notices.REPLY_CHARS"],
    "The message, error and warnings": [
        "scheduler.lifecycle.notices.MESSAGE_CHARS",
        "scheduler.lifecycle.notices.ERROR_CHARS",
        "scheduler.lifecycle.notices.WARNINGS_CHARS",
    ],
    "Unsent files": ["store.outbox.FILE_BYTES", "store.outbox.FILES_BYTES_PER_CHANNEL"],
    "Unsent reports": ["REPORTS_PER_TASK", "REPORTS_PER_CHANNEL"],
    "Retries": ["REPORT_RETRY_MS"],
    "Runs of a recurring task": ["RUNS_KEPT"],
    "Output of all runs": ["OUTPUT_KEPT_BYTES"],
    "Turns of a session": ["TURNS_KEPT"],
    "Approvals of a task": ["APPROVALS_KEPT"],
    "Items of a watch or `--once-per`": ["ITEMS_KEPT"],
    "Their keys, once no longer listed": ["KEYS_DAYS_KEPT"],
    "Ended tasks that a webhook or an agent made": ["CAUSED_DAYS_KEPT"],
    "Spend by day": ["SPEND_DAYS_KEPT"],
    "Log lines that nothing reads": ["scheduler.log._WAITING_LINES"],
}
# Units, a detail of storage, and two limits that their own features' pages give.
NOT_IN_THE_TABLE = {"KIB", "MIB", "DAY_MS", "OUTPUT_PIECE_CHARS", "BRANCHES_UNREVIEWED", "REPLIES_KEPT"}
UNITS = {"KiB": limits.KIB, "MiB": limits.MIB, "GiB": 1024 * limits.MIB}


def value_of(constant):
    """A constant in milliseconds is given in days, as the table has it."""
    module, _, name = constant.rpartition(".")
    value = getattr(import_module(f"tickwork.{module or 'common.limits'}"), name)
    return value / limits.DAY_MS if name.endswith("_MS") else value


def numbers_in(cell):
    return [
        int(digits.replace(",", "")) * UNITS.get(unit, 1) for digits, unit in re.findall(r"([\d,]*\d) ?(\w*)", cell)
    ]


def test_table_of_limits_has_the_values_of_the_source():
    rows = re.findall(r"^\| (?!What \||\*\*)(.+?) \| (.+?) \|", (ROOT / "docs/limits.md").read_text(), re.M)
    assert {what: numbers_in(limit) for what, limit in rows} == {
        what: list(map(value_of, constants)) for what, constants in LIMITS.items()
    }


def test_table_of_limits_lacks_no_common_limit():
    assert set(filter(str.isupper, vars(limits))).difference(*LIMITS.values()) == NOT_IN_THE_TABLE
