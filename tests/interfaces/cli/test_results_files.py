"""`task results -o` gives each cell back as it was, and `--dry-run` estimates from the rows that have run."""

import csv
import io
import json
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import openpyxl
import pytest
from pyarrow import parquet

from support.model_server import reply
from support.repositories import Repo
from support.workbooks import as_parquet, xlsx
from tickwork.scheduler.requests import results

TEXTS = ["=1+1", "{=A1}", "@name", "-$4.50", "007", " a\r\nb\t", "<r><t>x</t></r>", "https://example.com", "é😀"]
RATE = ("task", "create", "--from", "-", "--group", "g", "--message", "Rate: {{text}}")


def read(path):
    if path.suffix == ".xlsx":
        header, *rows = openpyxl.load_workbook(path).active.rows
        assert "f" not in {cell.data_type for row in (header, *rows) for cell in row}
        return [{name.value: cell.value for name, cell in zip(header, row, strict=True)} for row in rows]
    if path.suffix == ".parquet":
        return parquet.read_table(path).to_pylist()
    lines = io.StringIO(path.read_bytes().decode(), newline="")
    return list(csv.DictReader(lines) if path.suffix == ".csv" else map(json.loads, lines))


@pytest.fixture
def written(cli, scheduler):
    def written(form, group="g"):
        cli("task", "results", "--group", group, "-o", path := Path(f"out.{form}"))
        return read(path)

    return written


def inputs(rows, names):
    return {name: [row[name] for row in rows] for name in names}


@pytest.mark.parametrize("form", ["xlsx", "jsonl", "parquet"])
def test_text_comes_back_unchanged_beside_its_result_and_is_never_a_formula(cli, scheduler, written, form):
    scheduler.load([{"=text": each} for each in TEXTS], message="{{=text}}", group="g", defaults={"agent": "remind"})
    scheduler.drain(group="g")
    rows = written(form)
    assert list(rows[0]) == ["=text", "status", "result", "error", "costUsd"]
    assert [row["=text"] for row in rows] == TEXTS
    assert [row["result"].strip() for row in rows] == [each.strip() for each in TEXTS]


@pytest.mark.parametrize("form", ["xlsx", "parquet"])
def test_cells_of_a_workbook_keep_their_values_and_types(cli, written, form):
    columns = {
        "text": ["a", "b"],
        "share": [0.155, 1],
        "zip": [501, None],
        "ok": [True, False],
        "when": [datetime(2027, 3, 1), datetime(2027, 3, 1, 9, 30)],
        "at": [time(9, 30), None],
        "took": [timedelta(hours=26), None],
    }
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    rows[0][1:3] = (0.155, "0%"), (501, "00000")
    cli(*RATE, stdin=xlsx(columns, *rows))
    assert inputs(written(form), columns) == columns
    assert inputs(written("csv"), ["share", "zip"]) == {"share": ["16%", "1"], "zip": ["00501", ""]}
    if form == "xlsx":
        assert [cell.number_format for cell in openpyxl.load_workbook("out.xlsx").active[2][1:3]] == ["0%", "00000"]


def test_parquet_keeps_its_values_and_a_workbook_has_as_text_what_it_cannot_hold(cli, written, monkeypatch):
    monkeypatch.setattr(results, "_ROWS_AT_ONCE", 1)
    columns = {
        "text": ["a", "b"],
        "id": [2**53 + 1, 1],
        "x": [0.1 + 0.2, float("inf")],
        "price": [Decimal("4.50"), Decimal("100.25")],
        "day": [date(1815, 12, 10), None],
        "at": [None, datetime(2027, 3, 1, 9, tzinfo=UTC)],
        "raw": [b"\xff", b""],
        "tags": [[], ["a"]],
    }
    cli(*RATE, stdin=as_parquet(**columns))
    assert inputs(written("parquet"), columns) == columns
    assert inputs(written("xlsx"), ["id", "x", "price", "day", "at", "tags"]) == {
        "id": ["9007199254740993", 1],
        "x": [0.1 + 0.2, "INF"],
        "price": [4.5, 100.25],
        "day": ["1815-12-10", None],
        "at": [None, "2027-03-01 09:00:00+00:00"],
        "tags": ["[]", '["a"]'],
    }


def test_column_of_several_types_is_text_in_parquet_and_the_command_says_so(cli, scheduler, monkeypatch):
    monkeypatch.setattr(results, "_ROWS_AT_ONCE", 1)
    given = [{"text": 1, "a": {}, "n": 2**53 + 1}, {"text": True, "a": {}, "n": 0.5}]
    scheduler.load(given, message="{{text}}", group="g")
    assert "as text, since" in cli("task", "results", "--group", "g", "-o", "out.parquet").stderr
    assert inputs(read(Path("out.parquet")), given[0]) == {
        "text": ["1", "true"],
        "a": ["{}", "{}"],
        "n": ["9007199254740993", "0.5"],
    }


@pytest.mark.parametrize("how", [["--csv"], ["-o", "out.csv"]])
def test_csv_keeps_plain_numbers_and_counts_the_cells_that_it_marks(cli, scheduler, how):
    numbers, others = ["-$4.50", "+1.5%", "-1,234.5", "-4,50 €", "-.5", "-"], ["@name", "-$A$1", "-1%+A1"]
    scheduler.load([{"text": each} for each in numbers + others], message="{{text}}", group="g")
    done = cli("task", "results", "--group", "g", *how)
    rows = csv.DictReader(io.StringIO(done.stdout)) if done.stdout else read(Path("out.csv"))
    assert [row["text"] for row in rows] == numbers + [f"'{each}" for each in others]
    assert "formulas: 3. -o with .xlsx, .jsonl or .parquet changes none" in done.stderr


@pytest.mark.parametrize(
    ("name", "cause"),
    [("out.xlsx", "'text' in row 2 has over 32,767"), ("out.txt", "End it in"), ("no/out.csv", "cannot be written")],
)
def test_file_that_cannot_be_written_whole_says_why_and_keeps_its_old_content(cli, scheduler, name, cause):
    scheduler.load([{"text": "x" * 40_000}], message="{{text}}", group="g")
    Path("out.xlsx").write_text("old")
    before = set(Path().iterdir())
    assert cause in cli("task", "results", "--group", "g", "-o", name, code=1).stderr
    assert (Path("out.xlsx").read_text(), set(Path().iterdir())) == ("old", before)


def test_subclasses_of_times_such_as_pandas_has_come_back_as_times(scheduler, written):
    row = {"at": type("Timestamp", (datetime,), {})(2027, 3, 1, 9), "took": type("Timedelta", (timedelta,), {})(1, 2)}
    scheduler.load([row], message="{{at}}", group="g")
    assert inputs(written("parquet"), row) == {"at": [datetime(2027, 3, 1, 9)], "took": [timedelta(1, 2)]}


def test_items_of_an_each_are_written_as_rows_are(scheduler, written):
    scheduler.create({"name": "list", "agent": "remind", "userMessage": '[{"n": 1}, {"n": 2}]'})
    scheduler.create(
        {"name": "each", "agent": "remind", "userMessage": "Got {{item.n}}", "after": ["list"], "each": True}
    )
    scheduler.drain()
    assert inputs(written("xlsx", "each"), ["n", "result"]) == {"n": [1, 2], "result": ["Got 1", "Got 2"]}


def test_row_that_left_a_branch_has_it(scheduler, written, tmp_path):
    how = {"agent": "shell", "worktree": True, "workdir": Repo(tmp_path / "code", {"a": "a"}).path}
    scheduler.load([{"run": "touch new"}, {"run": "true"}], message="{{run}}", group="g", defaults=how)
    scheduler.drain(group="g")
    changed, unchanged = written("jsonl")
    assert (changed["branch"].startswith("tickwork/"), unchanged["branch"]) == (True, None)


def rows(count):
    return ("text\n" + "".join(f"{number:03}\n" for number in range(count))).encode()


@pytest.fixture
def priced(model, configure):
    """A row costs $0.02."""
    configure(agents={"default": {"url": model.url, "inputUsdPerMtok": 100, "outputUsdPerMtok": 1000}})
    model.script = [reply("5", usage={"prompt_tokens": 100, "completion_tokens": 10})]


@pytest.mark.parametrize(("group", "count"), [("g", 97), ("other", 100)])
def test_dry_run_goes_by_the_rows_that_have_run(cli, priced, group, count):
    cli(*RATE, stdin=rows(3))
    cli.task("run", "--group", "g")
    done = cli(*RATE, "--group", group, "--dry-run", stdin=rows(100))
    assert json.loads(done.stdout)["likelyCostUsd"] == pytest.approx(count * 0.02)
    assert ("going by the 3 that have run" in done.stderr, "days" in done.stderr) == (True, False)
    longer = cli.task(*RATE[1:], "--group", "long", "--dry-run", stdin=b"text\n" + b"x" * 4003)
    assert longer["likelyCostUsd"] == pytest.approx(0.12)
    unlike = cli.task(*RATE[1:], "--group", "new", "--message", "Retell {{text}}", "--dry-run", stdin=rows(1))
    assert unlike["measuredRows"] == 0


def test_dry_run_says_how_many_days_the_budget_makes_it_take(cli, priced, configure):
    cli(*RATE, stdin=rows(3))
    cli.task("run", "--group", "g")
    configure(budget={"dailyUsd": 1})
    # $0.74 is left of today's share of $0.80.
    said = [cli(*RATE, "--dry-run", stdin=rows(3 + count)).stderr for count in (36, 38, 100)]
    assert ("days" in said[0], "take 2 days" in said[1], "take 3 days" in said[2]) == (False, True, True)
