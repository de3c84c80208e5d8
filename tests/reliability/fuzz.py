"""A bounded atheris run on each of Tickwork's parsers. Any exception but a refusal is a finding.

    .venv/bin/uv pip install --python .venv/bin/python atheris
    .venv/bin/python tests/reliability/fuzz.py [RUNS] [PARSER]

Each parser gets a process, the same seed, a minute in all, 10 s for one input and 1 GiB. A finding is saved as
`crash-*` in the current directory.
"""

import io
import json
import signal
import subprocess
import sys
from contextlib import suppress
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory

import atheris
import msgspec

TESTS = Path(__file__).parents[1]
sys.path.append(str(TESTS))

with atheris.instrument_imports(include=["tickwork"]):
    from support.workbooks import as_parquet, ods, unzipped, xlsx, zipped
    from tickwork.common.errors import BadInput
    from tickwork.common.records import Cron, NewTask
    from tickwork.common.text import clean
    from tickwork.scheduler import Scheduler, webhooks
    from tickwork.scheduler.files import crontab_import, task_file
    from tickwork.scheduler.schedules import phrases, schedules, times, zones  # noqa: F401 (`schedules` loads it late)
    from tickwork.scheduler.settings import config
    from tickwork.scheduler.validation import batch_files, cells, documents, tables, workbooks
    from tickwork.workers import providers
    from tickwork.workers.agents.coding import claude, codex
    from tickwork.workers.agents.coding.program import Progress
    from tickwork.workers.agents.wires import rate_limits, wire
    from tickwork.workers.specs import Agent

NOW = 1_798_880_400_000
ZONE = "Europe/Berlin"
XLSX = unzipped(xlsx(["text", "n"], [date(2027, 3, 1), (0.5, "0%")], [True, "#N/A"]))
SHEET = "xl/worksheets/sheet1.xml"
TASK = b'{"userMessage": "hi", "agent": "remind", "context": {"a": [1.5, null]}, "allow": ["read"], "schedule": %s}'
TASKS = [
    TASK % b'{"kind": "cron", "expression": "0 9 * * *", "tz": "UTC"}',
    TASK % b'{"kind": "at", "at": 1898880400000}',
]
TOML = (
    b'[[task]]\nname = "a"\nmessage = "hi"\ntimeout = "5m"\nallow = ["read"]\ncontext = {a = 1}\nmax-cost = 0.5\n%s\n'
)
CLAUDE = """
{"type": "system", "subtype": "init", "session_id": "s", "model": "m"}
{"type": "stream_event", "event": {"type": "message_start", "message": {"usage": {"input_tokens": 9, "speed": "fast"}}}}
{"type": "assistant", "message": {"model": "m", "content": [{"type": "text", "text": "t"}]}}
{"type": "assistant", "message": {"content": [{"type": "tool_use", "id": "c", "name": "Bash", "input": {}}]}}
{"type": "stream_event", "event": {"type": "message_delta", "usage": {"output_tokens": 7}, "delta": {"stop_reason": 0}}}
{"type": "user", "message": {"content": [{"type": "tool_result", "tool_use_id": "c", "content": [{"text": "t"}]}]}}
{"type": "rate_limit_event", "rate_limit_info": {"status": "rejected", "resetsAt": 1, "isUsingOverage": false}}
{"type": "assistant", "error": "server_error"}
{"type": "result", "subtype": "success", "is_error": false, "result": "t", "permission_denials": [{"tool_name": "t"}]}
{"type": "result", "subtype": "success", "is_error": true, "api_error_status": 429, "errors": ["t"]}
{"type": "result", "total_cost_usd": 0.5, "modelUsage": {"m": {"inputTokens": 9, "outputTokens": 7}}}
"""
CODEX = """
{"type": "thread.started", "thread_id": "s"}
{"type": "item.completed", "item": {"type": "agent_message", "text": "t"}}
{"type": "item.completed", "item": {"type": "error", "message": "service tier fast will be omitted"}}
{"type": "item.completed", "item": {"type": "mcp_tool_call", "id": "c", "tool": "t", "arguments": {}, "result": {}}}
{"type": "item.completed", "item": {"type": "command_execution", "id": "c", "command": "t", "status": "failed"}}
{"type": "turn.completed", "usage": {"input_tokens": 9, "cached_input_tokens": 1, "output_tokens": 7}}
{"type": "turn.failed", "error": {"message": "t"}}
{"type": "turn_context", "payload": {"model": "m", "thread_settings": {"service_tier": "fast"}}}
{"type": "response_item", "payload": {"type": "function_call", "thread_settings": {"service_tier": "fast"}}}
{"type": "token_usage_record", "payload": {"usage": {"input_tokens": 9}, "thread_token_usage": {"input_tokens": 9}}}
"""
VALUES = [
    *(b"null", b"-1", b"1e30", b"NaN", b'"7"', b'[{"a": true}]', b"unexpected status 429: try again in 1.5s"),
    b"usage limit. Try again at Jan 5th, 2027 12:05 AM",
]


def text(data):
    """As an argument of the command line arrives."""
    return data.decode(errors="surrogateescape")


def instant(data, _):
    times.format_local(times.parse_instant(text(data), ZONE, NOW, past="any"), ZONE)


def duration(data, _):
    ms = times.parse_duration(text(data))
    assert times.parse_duration(times.format_duration(ms, exact=True)) == ms


def cron(data, _):
    schedule = schedules.check(Cron(text(data), ZONE), NOW, 1000)
    schedules.describe(schedule)
    assert schedules.next_slot(schedule, NOW, NOW) > NOW


def zone(data, _):
    zones.zone(text(data))


def document(data, _):
    documents.decode(data, NewTask)


def template(data, _):
    words, _, body = data.partition(b"\n")
    message, spans = webhooks.render(text(words), documents.parse_json(body, "The body"), 200)
    assert len(message) <= max(200, len(words))
    assert all(0 <= start < end <= len(message) for start, end in spans)


def tasks_in_toml(data, _):
    task_file.parse(data, "tasks.toml", NOW)


def lines(data, scheduler):
    scheduler.dry_run(io.BytesIO(data))


def table(data, scheduler):
    scheduler.dry_run(io.BytesIO(data), message="Rate {{text}}", key="id")


def rows(data, _):
    """The reader alone, which takes far more inputs in its minute than a whole load."""
    found = list(tables.read(io.BytesIO(data), ["text"], lambda _: None))
    assert [number for number, _ in found] == sorted({number for number, _ in found})


def number_format(data, _):
    for number in (0, 1234.5, -0.05, 1e300):
        cells.shown(number, clean(text(data)))


def batch_line(data, _):
    batch_files.read(documents.decode(data, cells.Cells))


def parquet(data, scheduler):
    scheduler.dry_run(io.BytesIO(b"PAR1" + data), message="Rate {{text}}")


def sheet(data, _):
    """The XML of a sheet in a whole archive, since a changed archive only fails its checksum.

    The reader's process takes any exception for a damaged file, so only a crash, a hang or its memory is a finding.
    """
    file = ods(data.decode(errors="replace")) if data.startswith(b"<table") else zipped(XLSX | {SHEET: data})
    with suppress(Exception):
        list(workbooks._read(io.BytesIO(file), None, ["text"], lambda _: None))


def workbook(data, scheduler):
    """Through the reader's process, and so only a few inputs a second."""
    scheduler.dry_run(io.BytesIO(data), message="Rate {{text}}")


def crontab(data, scheduler):
    crontab_import.from_crontab(scheduler, io.BytesIO(data), Path("/jobs"), dry_run=True)


def phrase(data, _):
    schedule = schedules.check(schedules.from_words(when=text(data), tz=ZONE, now=NOW), NOW, 1000)
    schedules.describe(schedule)
    assert all(slot > NOW for slot in schedules.upcoming(schedule, NOW, NOW, 2))


def assert_travels(value, kind):
    """The leader must be able to decode what a worker has read."""
    msgspec.msgpack.decode(msgspec.msgpack.encode(value), type=kind)


def rate_headers(data, _):
    head, _, body = data.decode("latin-1").partition("\n\n")
    headers = dict(line.partition(": ")[::2] for line in head.lower().split("\n"))
    quotas = rate_limits.read_quotas(headers, "api.groq.com", NOW)
    assert_travels(quotas, list[providers.Quota])
    assert all(quota.limit > 0 and 0 <= (quota.remaining or 0) <= quota.limit for quota in quotas)
    failure = wire.read("The server", 429, headers, body, body).failure
    assert_travels(failure, type(failure))
    assert (failure.retry_after_ms or 0) >= 0


def with_value(sample, data):
    """The sample's events, with the value that the first byte picks replaced by the rest, as JSON or else as text."""
    events, value = [json.loads(line) for line in sample.strip().split("\n")], data[1:].decode(errors="replace")
    with suppress(ValueError, RecursionError):
        value = json.loads(value)
    places = [(events, position) for position in range(len(events))]
    for holder, key in places:
        if isinstance(inner := holder[key], (dict, list)):
            places += [(inner, each) for each in (inner if isinstance(inner, dict) else range(len(inner)))]
    holder, key = places[sum(data[:1]) % len(places)]
    holder[key] = value
    return [json.dumps(event).encode() for event in events]


def read_events(program, lines):
    progress = Progress()
    for line in lines:
        program.read_line(line, progress)
        if failure := progress.failure:
            assert_travels(msgspec.structs.replace(failure, message=clean(failure.message)), type(failure))
    program.read_files(progress, ended=True)
    calls = [call for step in progress.steps for call in step.tool_calls]
    texts = [progress.conversation or "", progress.model or "", progress.reply or "", *progress.denied]
    texts += [step.content for step in progress.steps] + [call.name for call in calls]
    assert all(isinstance(each, str) for each in texts)
    for counts in filter(None, (*progress.calls, progress.totals)):
        assert all(0 <= count < 2**53 for count in (*counts[:5], counts.cost_usd or 0))


def claude_events(data, scheduler):
    environ = {"CLAUDE_CONFIG_DIR": str(scheduler.state.directory)}
    read_events(claude.Claude("claude", Agent(), environ, None), with_value(CLAUDE, data))


def codex_events(data, scheduler):
    """The same lines are also its log."""
    home, lines = scheduler.state.directory, with_value(CODEX, data)
    log = home / "sessions/2027/01/02/rollout-s.jsonl"
    log.parent.mkdir(parents=True, exist_ok=True)
    log.write_bytes(b"\n".join([*lines, b""]))
    read_events(codex.Codex("codex", Agent(), {"CODEX_HOME": str(home)}, None), lines)


def settings(data, scheduler):
    variable, _, content = data.partition(b"\n")
    name, _, value = text(variable).partition("=")
    (scheduler.state.directory / "config.json").write_bytes(content)
    config.load(scheduler.state.directory, {f"TICKWORK_{name}": value})


PARSERS = {
    instant: [b"2027-07-01T09:00:00.5+02:00", b"1 July 2027 9:30 pm", b"1798880400000", b"2027/03/28 02:30 UTC"],
    duration: [b"1h30m", b"3600", b"1.5 days, 2 hours", b"PT20M"],
    cron: [b"*/15 9-17 * jan-mar mon-fri", b"@daily", b"0 0 0 L * ?", b"30 2 29 2 0,6"],
    zone: [b"Europe/Berlin", b"UTC+3", b"-03:30"],
    document: TASKS,
    template: [b'Read {{body.a.0}} and {{ body }}\n{"a": ["\\ud800 text", {"b": 1e5}]}'],
    tasks_in_toml: [
        TOML % line for line in (b'cron = "0 9 * * *"\ntz = "UTC"', b"at = 2027-07-01T09:00:00", b"every = 60")
    ],
    lines: [b"\r\n".join(TASKS), b'\xef\xbb\xbf{"userMessage": "a", "key": 1, "workdir": "~", "sessionId": "s"}\n\n'],
    table: [b'Title\r\n\r\nid;Text\r\n1;"a\n""b"""\r\n2;\xe9\r\n', b'{"id": 1, "text": {"a": [null]}}\n'],
    rows: [
        b'```\nid, text,\n1, "a\n""b""" ,x\n2\n```\n',
        b'n\ttext\nNumber\tWhy?\n"{""ImportId"":1}"\t\n1\ta\t\n2\t"b" \t\nn\ttext\n',
        "\ufefftext|a\r1|2".encode("utf-16-le"),
    ],
    number_format: [b'_("$"* #,##0.00_);[Red]\\(0.0,,%\\);"-"??;@', b"[$\xe2\x82\xac-407]000-00.#E+00"],
    batch_line: [
        b'{"custom_id": "a", "url": "/v1/responses", "body": {"model": "m", "input": "t", "text": {"format": {}}}}',
        b'{"body": {"model": "m", "messages": [{"role": "assistant", "content": [{"type": "text", "text": "t"}]}]}}',
    ],
    parquet: [as_parquet(text=["a", None], day=[date(2027, 3, 1)] * 2, tags=[[1], []])[4:]],
    sheet: [
        XLSX[SHEET],
        b'<table:table-row table:number-rows-repeated="2"><table:table-cell office:value-type="string"><text:p>text'
        b'</text:p></table:table-cell><table:table-cell office:value="1"><text:p>1%</text:p></table:table-cell>'
        b"</table:table-row>",
    ],
    workbook: [zipped(XLSX), (TESTS / "scheduler" / "workbooks" / "shown.xls").read_bytes()],
    crontab: [
        b'MAILTO=a\nCRON_TZ=Asia/Tokyo\nA = "b"\nHOME=/\n# Save\n30 2 * * mon-fri /bin/cat%a\\%b &\n@reboot x\n',
        b"SHELL=/bin/sh\nPATH=/bin\n@daily root sh -c '(a &)'\n*/5 * * * * root ssh -p 1 -f a; nice setsid b\n",
    ],
    phrase: [
        b"every 15 minutes on weekdays between 9 and 17:30 in New York",
        b"1st and last friday of each month at half past seven pm Pacific",
        b"every hour at :15 from 22:00-04:00 except sat (UTC+3)",
        b"twice a day at 6am and 6pm from june to august",
        b"next monday at noon CET",
        b"in 2 and a half weeks",
        b"every year on the 29th of february",
    ],
    rate_headers: [
        b"x-ratelimit-limit-tokens: 900\nx-ratelimit-remaining-tokens: 0\nx-ratelimit-reset-tokens: 1m0.5s",
        b"anthropic-ratelimit-requests-limit: 5\nanthropic-ratelimit-requests-reset: 2027-01-15T08:00:02+00:00",
        b'ratelimit-policy: "a";q=100;w=60\nratelimit: "a";r=50;t=30\nretry-after-ms: 1.5',
        b'retry-after: Fri, 15 Jan 2027 08:00:02 GMT\n\nPerDay. Try again in 7m12.5s. "retryDelay": "37s"',
    ],
    claude_events: [bytes([place]) + value for place in range(128) for value in VALUES],
    codex_events: [bytes([place]) + value for place in range(128) for value in VALUES],
    settings: [
        b'TASKS_MAX_ATTEMPTS=3\n{"tasks": {"timeoutMs": 5}, "webhooks": {"w": {"userMessageTemplate": "t"}}}',
        b'AGENTS_A_MODEL=m\n{"agents": {"a": {"url": "http://[::1]:1/v1"}, "b": {"command": ["c"]}}}',
    ],
}


def fuzz(parser, runs):
    with TemporaryDirectory() as state, TemporaryDirectory() as corpus, Scheduler(state) as scheduler:
        for number, example in enumerate(PARSERS[parser]):
            Path(corpus, str(number)).write_bytes(example)

        def one(data):
            with suppress(BadInput):
                parser(data, scheduler)

        limits = [
            f"-atheris_runs={runs}",
            "-seed=1",
            "-max_total_time=60",
            f"-max_len={max(600, *map(len, PARSERS[parser]))}",
            "-timeout=10",
            "-rss_limit_mb=1024",
            "-verbosity=0",
            "-print_final_stats=1",
        ]
        atheris.Setup([sys.argv[0], corpus, *limits], one)
        try:
            atheris.Fuzz()
        finally:
            signal.alarm(0)  # The fuzzer's timer would otherwise kill Python while it exits.


if __name__ == "__main__":
    runs = sys.argv[1] if sys.argv[1:] else "100000"
    by_name = {parser.__name__: parser for parser in PARSERS}
    if sys.argv[2:]:
        fuzz(by_name[sys.argv[2]], runs)
    else:
        failed = [name for name in by_name if subprocess.run([sys.executable, __file__, runs, name]).returncode]
        sys.exit(f"Findings in: {', '.join(failed)}" if failed else 0)
