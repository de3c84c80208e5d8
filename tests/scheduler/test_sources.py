"""Rows come from workbooks, Parquet, OpenAI's batch files, folders and dicts."""

import io
import json
import re
from datetime import date, datetime, time, timedelta
from pathlib import Path

import pytest
from pydantic import BaseModel

from support.workbooks import as_parquet, ods, unzipped, xlsx, zipped
from tickwork.common import limits
from tickwork.common.errors import BadInput
from tickwork.scheduler.validation import cells

REMIND = {"agent": "remind"}
STORED = Path(__file__).with_name("workbooks")


@pytest.fixture
def load(scheduler):
    """Gives the group's messages."""

    def load(source, message="{{text}}", name="rows", sheet="", **how):
        if isinstance(source, bytes):
            Path(name).write_bytes(source)
            source = name + sheet
        group = scheduler.load(source, message=message, **{"defaults": REMIND} | how).group
        return [task.user_message for task in reversed(scheduler.list(group=group).items)]

    return load


@pytest.mark.parametrize(
    ("value", "code", "text"),
    [
        (0.1 + 0.2, None, "0.3"),
        (123456789012345, None, "123456789012345"),
        (0.155, "0.0%", "15.5%"),
        (501, "00000", "00501"),
        (2.675, "0.00", "2.68"),
        (-0.001, "0.00", "0.00"),
        (0.5, "#.0#", ".5"),
        (-1234567.5, '"$"#,##0.00', "-$1,234,567.50"),
        (-4.5, "#,##0.00_);[Red](#,##0.00)", "(4.50)"),
        (0, '_("$"* #,##0_);_("$"* \\(#,##0\\);_("$"* "-"??_);_(@_)', "$-"),
        (4.5, "#,##0.00\\ [$€-407]", "4.50 €"),
        (2_500_000, '0.0,,"M"', "2.5M"),
        (5551234567, "(000) 000-0000", "(555) 123-4567"),
        (0.00123, "0.00E+00", "1.23E-03"),
        (999.9, "0.00E+00", "1.00E+03"),
        (0.75, "# ?/?", "0.75"),
        (7, "[>5]0.0;0", "7"),
        (7, ";;;", "7"),
        (7, "@", "7"),
    ],
)
def test_number_is_shown_under_its_format_or_else_plainly(value, code, text):
    assert cells.shown(value, code) == text


def test_cells_of_a_workbook_read_as_they_are_shown(load):
    shown = {
        "5": 5,
        "15%": (0.15, "0%"),
        "00501": (501, "00000"),
        "TRUE": True,
        "#N/A": "#N/A",
        "2027-03-01": date(2027, 3, 1),
        "2027-03-01 09:30:00": datetime(2027, 3, 1, 9, 30),
        "09:30:00": time(9, 30),
        "26:00:00": timedelta(hours=26),
        " 007 ": " 007 ",
    }
    rows = [[None, number, cell] for number, cell in enumerate(shown.values())]
    assert load(xlsx([], [None, "Sales in March"], [], [None, 2027, "Text"], *rows), key="2027") == list(shown)


def test_old_workbook_reads_as_it_is_shown(load):
    message = "{{text}} {{share}} {{zip}} {{day}}"
    assert load(STORED / "shown.xls", message) == ["Größe 15% 00501 2027-03-01"]


def test_open_document_reads_as_it_is_shown_through_repeated_rows_and_columns(load):
    cell = '<table:table-cell office:value-type="{}" {}><text:p>{}</text:p></table:table-cell>'.format
    header = "".join(cell("string", "", name) for name in "abc")
    twice = cell("percentage", 'office:value="0.15" table:number-columns-repeated="2"', "15 %")
    row = twice + cell("currency", 'office:value="4.5"', "4,50 €")
    rows = '<table:table-row table:number-rows-repeated="{}">{}</table:table-row>'.format
    data = ods(rows(1, header) + rows(2, "<table:table-cell/>") + rows(2, row) + rows(1_000_000, "<table:table-cell/>"))
    assert load(data, "{{a}}|{{b}}|{{c}}") == ["15 %|15 %|4,50 €"] * 2


def test_sheet_is_the_one_named_or_the_only_visible_one_that_fits(scheduler, load):
    scheduler.note = (notes := []).append
    sheets = {"Notes": [["About"]], "Q#1": [["text"], ["a"]], "Old": [["text"], ["b"]], "Empty": []}
    assert load(xlsx(**sheets, hidden=["Old"])) == ["a"]
    assert notes == ["Only the sheet 'Q#1' has those columns, so the others were left out."]
    assert load(xlsx(**sheets), name="no#1.xlsx", sheet="#Q#1") == ["a"]
    assert load(xlsx(**sheets), sheet="#old") == ["b"]
    with pytest.raises(BadInput, match=r"rows: The sheets 'Q#1', 'Old' all fit.*#Q#1"):
        load(xlsx(**sheets))
    with pytest.raises(BadInput, match=r"no sheet 'New'. The sheets are: 'Notes', 'Q#1', 'Old', 'Empty'"):
        load(xlsx(**sheets), sheet="#New")


def changed(part, change):
    parts = unzipped(xlsx(["text"], ["a"]))
    return zipped(parts | {part: change(parts.get(part))})


SHEET = "xl/worksheets/sheet1.xml"
REPEATED = (
    '<table:table-row table:number-rows-repeated="1000000"><table:table-cell office:value-type="string">'
    f"<text:p>{'x' * 30_000}</text:p></table:table-cell></table:table-row>"
)
BAD = {
    "cut short": (lambda: xlsx(["text"], ["a"])[:2000], "damaged"),
    "cut inside": (lambda: changed(SHEET, lambda xml: xml[: xml.index(b'<row r="2"') + 20]), "damaged"),
    "other archive": (lambda: zipped({"rows.csv": "text\na\n"}), "no workbook"),
    "old and cut short": (lambda: (STORED / "shown.xls").read_bytes()[:1500], "damaged"),
    "encrypted": ((STORED / "encrypted.xlsx").read_bytes, "encrypted"),
    "far cell": (lambda: changed(SHEET, lambda xml: xml.replace(b'"A2"', b'"XFD1048576"')), "too large"),
    "repeated text": (lambda: ods(REPEATED), "memory|too large"),
    "no such column": (lambda: xlsx(["id", "body"], [1, "a"]), "no column 'text'. The columns are: 'id', 'body'"),
    "empty": (lambda: xlsx(), "empty"),
    "Parquet cut short": (lambda: as_parquet(text=["a"])[:-9], "damaged"),
}


@pytest.mark.parametrize("kind", BAD)
def test_bad_file_is_named_with_the_cause_and_nothing_is_stored(scheduler, load, monkeypatch, kind):
    monkeypatch.setattr(limits, "WORKBOOK_MEMORY_BYTES", 300 * limits.MIB)
    make, cause = BAD[kind]
    with pytest.raises(BadInput, match=f"^rows: .*({cause})"):
        load(make())
    assert scheduler.list().items == []


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [("a.xlsx", b"", "damaged"), ("a.parquet", b"\xff\0", "damaged"), ("a.csv.gz", b"\x1f\x8b\x08", "compressed")],
)
def test_file_that_is_no_text_gets_no_advice_on_encodings(load, name, data, cause):
    with pytest.raises(BadInput, match=f"^{name} is {cause}"):
        load(data, name=name)


def test_workbook_that_expands_past_the_limit_is_refused_unread(load):
    data = bytearray(xlsx(["text"], ["a"]))
    size = data.rindex(b"PK\x01\x02") + 24
    data[size : size + 4] = limits.EXPANDED_BYTES.to_bytes(4, "little")
    with pytest.raises(BadInput, match=f"expands .* {limits.EXPANDED_BYTES:,} bytes"):
        load(bytes(data))


def test_text_that_is_stored_once_counts_for_each_row(load, monkeypatch):
    monkeypatch.setattr(limits, "EXPANDED_BYTES", 50_000)
    with pytest.raises(BadInput, match="expands"):
        load(as_parquet(text=["x" * 1000] * 100))


def test_parquet_is_read_from_any_open_file_and_placeholders_reach_inside_it(load):
    data = as_parquet(day=[date(2027, 3, 1)], by=[{"name": "Ada"}], n=[float("nan")])
    assert load(io.BytesIO(data), "{{day}} {{by.name}} {{n}}.") == ["2027-03-01 Ada ."]


@pytest.mark.parametrize("source", [as_parquet(text=["a"]), xlsx(["text"], ["a"])], ids=["parquet", "xlsx"])
def test_table_with_no_message_asks_for_one(load, source):
    with pytest.raises(BadInput, match="Say how each row becomes a message"):
        load(source, None)


def test_folder_has_a_row_for_each_file_and_a_new_file_is_all_that_a_second_load_adds(scheduler, load):
    (folder := Path("in [1]").absolute()).mkdir()
    for name in ("b.txt", "c.pdf", ".hidden"):
        (folder / name).touch()
    assert load(folder, "{{name}} {{path}}", group="g") == [f"{name} {folder / name}" for name in ("b.txt", "c.pdf")]
    (folder / "a.txt").touch()
    assert scheduler.load(folder, message="{{name}} {{path}}", group="g", defaults=REMIND).created == 1
    assert load("in [1]/*.txt", "{{name}}") == ["a.txt", "b.txt"]
    for source, cause in ("*.png", "has no files"), ("absent.csv", "absent.csv cannot be read"):
        with pytest.raises(BadInput, match=cause):
            load(source)


def test_file_of_a_folder_outside_the_working_directory_can_be_attached(scheduler, model, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "a.txt").write_text("Buy lemons")
    scheduler.load(tmp_path / "notes", message="Summarize", group="g", defaults={"attach": ["{{path}}"]})
    assert scheduler.drain(group="g").completed == 1
    assert "Buy lemons" in json.dumps(model.requests[0].messages)


def test_dicts_are_rows_under_a_message_and_whole_tasks_without(scheduler, load):
    assert load({"text": each} for each in ("a", date(2027, 3, 1), 1.5)) == ["a", "2027-03-01", "1.5"]
    assert load([{"userMessage": "hi"}], None) == ["hi"]
    for rows, cause in (["text"], "Row 1: It is a str"), ([{"text": "a"}, {"text": object()}], "Row 2: .* JSON"):
        with pytest.raises(BadInput, match=cause):
            load(rows)


def test_schema_may_be_a_pydantic_class(scheduler, model):
    class Rating(BaseModel):
        stars: int

    model.script = ['{"stars": 5}']
    scheduler.load([{"text": "a"}], message="Rate {{text}}", group="g", defaults={"schema": Rating})
    scheduler.drain(group="g")
    assert list(scheduler.results_csv("g")) == ["text,status,stars,error,costUsd\r\n", "a,completed,5,,\r\n"]
    assert scheduler.create({"userMessage": "a", "schema": Rating}).schema == Rating.model_json_schema()


def request(key, url="/v1/chat/completions", **body):
    line = {"custom_id": key, "method": "POST", "url": url, "body": {"model": "gpt-4o-mini"} | body}
    return json.dumps(line).encode() + b"\n"


def test_batch_file_gives_each_request_its_key_words_model_and_schema(scheduler, configure, load):
    configure(agents={"big": {"provider": "openai", "model": "gpt-4o"}})
    scheduler.note = (notes := []).append
    schema, system = {"type": "array"}, {"role": "system", "content": "Be brief."}
    user = {"role": "user", "content": [{"type": "text", "text": "Hi"}]}
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    data = (
        request("a", messages=[system, user], response_format=form, temperature=0)
        + request("b", "/v1/responses", model="gpt-4o", instructions="Be brief.", input="Ho")
        + request("c", messages=[user, {"role": "assistant", "content": "Hello"}, user])
    )
    turns = "User: Hi\n\nAssistant: Hello\n\nUser: Hi"
    assert load(data, None, group="g", defaults={}) == ["Be brief.\n\nHi", "Be brief.\n\nHo", turns]
    assert [(task.agent, task.schema, task.allow) for task in reversed(scheduler.list().items)] == [
        ("openai:gpt-4o-mini", schema, ()),
        ("big", None, ()),
        ("openai:gpt-4o-mini", None, ()),
    ]
    assert ([each.key for each in scheduler.results("g")], "'temperature'" in notes[0]) == (["a", "b", "c"], True)
    load(data, None, group="other")
    assert {task.agent for task in scheduler.list(group="other").items} == {"remind"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (request("b", "/v1/embeddings", input=["a"]), "no reply in words"),
        (request("b", input="a", tools=[{}]), "tools of its own"),
        (request("b", messages=[{"role": "user", "content": [{"type": "image_url"}]}]), "'image_url'"),
        (request("b"), "blank"),
        (request("a", input="a"), "has the key 'a' too"),
        (b'{"custom_id": "b", "response": {"body": {}}}', "a batch's output"),
    ],
)
def test_request_that_a_task_cannot_make_is_refused_by_its_line(load, line, cause):
    with pytest.raises(BadInput, match=f"Line 2: .*{cause}"):
        load(request("a", input="a") + line, None)


def test_row_as_long_as_a_reply_is_loaded_edited_and_sent_whole(scheduler, model, load):
    text = "é" * (limits.REPLY_CHARS - len("Rate "))
    load(f"text\n{text}\n".encode(), "Sum {{text}}", group="g", defaults={})
    scheduler.edit_group("g", {"userMessage": "Rate {{text}}"})
    scheduler.edit_group("g", {"maxAttempts": 1})
    assert scheduler.drain(group="g").completed == 1
    assert re.search(f"Rate <.*>{text}<", model.requests[0].messages[-1]["content"])
    with pytest.raises(BadInput, match="200,001 characters"):
        load([{"text": text}], "Judge {{text}}")
    with pytest.raises(BadInput, match=r"16,?000"):
        scheduler.edit(scheduler.create({"userMessage": "a"}).id, {"userMessage": text})
