"""A bounded atheris run on each of Tickwork's parsers. Any exception but a refusal is a finding.

    .venv/bin/uv pip install --python .venv/bin/python atheris
    .venv/bin/python tests/reliability/fuzz.py [RUNS] [PARSER]

Each parser gets a process, the same seed, a minute in all, 10 s for one input and 1 GiB. A finding is saved as
`crash-*` in the current directory.
"""

import io
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import atheris

with atheris.instrument_imports(include=["tickwork"]):
    from tickwork.common.errors import BadInput
    from tickwork.common.records import Cron, NewTask
    from tickwork.scheduler import Scheduler, webhooks
    from tickwork.scheduler.files import task_file
    from tickwork.scheduler.schedules import schedules, times, zones
    from tickwork.scheduler.settings import config
    from tickwork.scheduler.validation import documents

NOW = 1_798_880_400_000
ZONE = "Europe/Berlin"
TASK = b'{"userMessage": "hi", "agent": "remind", "context": {"a": [1.5, null]}, "allow": ["read"], "schedule": %s}'
TASKS = [
    TASK % b'{"kind": "cron", "expression": "0 9 * * *", "tz": "UTC"}',
    TASK % b'{"kind": "at", "at": 1898880400000}',
]
TOML = (
    b'[[task]]\nname = "a"\nmessage = "hi"\ntimeout = "5m"\nallow = ["read"]\ncontext = {a = 1}\nmax-cost = 0.5\n%s\n'
)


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
            "-max_len=600",
            "-timeout=10",
            "-rss_limit_mb=1024",
            "-verbosity=0",
            "-print_final_stats=1",
        ]
        atheris.Setup([sys.argv[0], corpus, *limits], one)
        atheris.Fuzz()


if __name__ == "__main__":
    runs = sys.argv[1] if sys.argv[1:] else "100000"
    by_name = {parser.__name__: parser for parser in PARSERS}
    if sys.argv[2:]:
        fuzz(by_name[sys.argv[2]], runs)
    else:
        failed = [name for name in by_name if subprocess.run([sys.executable, __file__, runs, name]).returncode]
        sys.exit(f"Findings in: {', '.join(failed)}" if failed else 0)
