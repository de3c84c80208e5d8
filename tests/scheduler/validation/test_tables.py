import csv
import io
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tickwork.common import limits
from tickwork.common.errors import BadInput
from tickwork.scheduler.validation import tables

PLAIN = 'id,text\n1,"Très bon, ""crème"" brûlée"\n2,"Größe; zwei\nZeilen"\n'
ROWS = [{"id": "1", "text": 'Très bon, "crème" brûlée'}, {"id": "2", "text": "Größe; zwei\nZeilen"}]


def read(data, *wanted, note=lambda _: None, encoding=None):
    file = io.BytesIO(data.encode() if isinstance(data, str) else data)
    return list(tables.read(file, wanted or ["text"], note, encoding))


def cells(*arguments, **how):
    return [row for _, row in read(*arguments, **how)]


def saved(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("separator", ",;\t|")
def test_any_usual_separator_and_encoding_gives_the_same_rows(separator, encoding):
    assert cells(saved(ROWS, delimiter=separator).encode(encoding)) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        "Reviews, March 2027\n\n" + PLAIN,
        "Text,\n,\n" + PLAIN,
        "sep=,\n" + PLAIN,
        f"```csv\n{PLAIN}```\n",
        "\n" * 500 + PLAIN.replace("\n2", "\n,\n\n2") + ",\n \n",
        PLAIN.rstrip(),
        PLAIN.replace('"\n', '",,\n').replace("text\n", "text,,\n"),
        PLAIN.replace('"\n', '",\n'),
        PLAIN.replace('"\n', '",,\n', 1),
        PLAIN.replace("text\n", "text,,\n"),
        PLAIN.replace('"\n', '"\t\n'),
        PLAIN.replace('"\n', '"  \r\n').replace("1,", '"1" ,').replace("id,", '"id"\t,'),
        PLAIN.replace('"\n', '"\r').replace("text\n", "text\r"),
        PLAIN.replace(',"', ', "').replace("id,", "id, "),
        '\n{"id": "1", "text": "Très bon, \\"crème\\" brûlée"}\r\n\n{"text": "Größe; zwei\\nZeilen", "id": "2"}',
    ],
)
def test_titles_empty_rows_and_padding_change_no_value(text):
    assert cells(text) == ROWS


def test_row_is_numbered_by_the_line_on_which_it_starts():
    assert [number for number, _ in read('Title\n\nid,text\n1,"a\nb"\n\n2,c\n')] == [4, 7]


def test_single_column_keeps_its_commas_and_a_row_that_repeats_its_name():
    assert cells('text\nGood, cheap\n"Bad; slow"\nhi, text\n') == [
        {"text": text} for text in ("Good, cheap", "Bad; slow", "hi, text")
    ]


def test_columns_with_no_name_of_their_own_keep_their_values():
    assert cells(",Text,x,x\n0,a,b,c\n") == [{"(column 1)": "0", "Text": "a", "x": "b", "x (column 4)": "c"}]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("José Müller: Très bon crème brûlée. Zoë paid 5 €", "cp1252"),
        ("£5", "cp850"),
        ("Dobrý večer", "cp1250"),
        ("hızlı kargo", "cp1254"),
        ("Καλό", "cp1253"),
        ("Очень хороший товар", "cp1251"),
        ("とても良い商品です", "cp932"),
    ],
)
@pytest.mark.parametrize("plain_rows", [0, 30_000])
def test_encoding_that_the_file_does_not_state_is_read_only_when_it_is_named(text, encoding, plain_rows):
    data = ("id,text\n" + "1,plain words\n" * plain_rows + f"2,{text}\n").encode(encoding)
    with pytest.raises(BadInput, match=f"Line {plain_rows + 2} is not utf-8.*--encoding cp1252"):
        read(data)
    assert cells(data, encoding=encoding)[-1]["text"] == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_with_no_byte_order_mark_is_refused_with_the_name_to_give(encoding):
    with pytest.raises(BadInput, match=f"Line 1 .*--encoding .*{encoding}"):
        read(PLAIN.encode(encoding))
    assert cells(PLAIN.encode(encoding), encoding=encoding) == ROWS


def test_byte_order_mark_wins_over_a_named_encoding():
    assert cells(PLAIN.encode("utf-8-sig"), encoding="cp1252") == ROWS


def notes_on(text):
    notes = []
    read(text, note=notes.append)
    return " ".join(notes)


def test_title_that_was_left_out_is_told():
    assert notes_on("Title\n" + PLAIN) == "The header is on line 2. What is above it was left out."


@pytest.mark.parametrize("header", ["id,text,", "id,text"])
def test_last_column_with_no_name_keeps_its_values(header):
    assert cells(f"{header}\n1,a,x\n2,b,\n") == [{"id": "1", "text": "a", "(column 3)": "x"}, {"id": "2", "text": "b"}]


def test_short_row_has_empty_cells_and_is_pointed_out():
    text = "id,text,note\n1,a,x\n2,b\n3\n"
    assert cells(text)[1:] == [{"id": "2", "text": "b", "note": ""}, {"id": "3", "text": "", "note": ""}]
    assert "fewer cells than the header: 2. The first is on line 3" in notes_on(text)


def test_blanks_inside_quotes_are_kept():
    assert cells('text,id\n"a"" ,\n"" ,b""\t\n" \t,5" \n') == [{"text": 'a" ,\n" ,b"\t\n', "id": '5" '}]


ANSWERS = "2027-01-02 10:00,R_1,Good\n2027-01-03 11:00,R_2,Bad\n"
IMPORT_IDS = ",".join(f'"{{""ImportId"":""{name}""}}"' for name in ("startDate", "_recordId", "QID1_TEXT"))


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        (f"Start Date,Response ID,How was it?\n{IMPORT_IDS}\n{ANSWERS}", "Lines 2 and 3 look like labels"),
        (f"Start Date,Response ID,How was it?\n{IMPORT_IDS}\n", "Lines 2 and 3 look like labels"),
        (f"Start Date,Response ID,How was it?\ndate,string,string\n{ANSWERS}", "Lines 2 and 3 look like labels"),
        (f"Start Date,Response ID,How was it?\n{ANSWERS}", "Line 2 looks like labels"),
        (f",,Open-Ended Response\n{ANSWERS}", "Line 2 looks like labels"),
        (f"{ANSWERS}start,id,text\n{ANSWERS}", "repeat the header: 1. The first is on line 4"),
        ("\n,,\n", "a header and no rows"),
    ],
)
def test_rows_that_are_no_answers_are_pointed_out(rows, said):
    assert said in notes_on(f"start,id,text\n{rows}")


@pytest.mark.parametrize("first", ["", ",R_0,Fine\n", "N/A,R_0,Fine\n"])
@pytest.mark.parametrize("end", ["\n", ",\n"])
def test_ordinary_rows_get_no_remark(first, end):
    assert not notes_on("start,id,text\n" + (first + ANSWERS).replace("\n", end))


def test_pipe_is_read_like_a_file_and_leaves_nothing(tmp_path):
    reading, writing = os.pipe()
    os.write(writing, PLAIN.encode("utf-16"))
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe, tables.seekable(pipe, tmp_path) as file:
        assert [row for _, row in tables.read(file, ["text"], print)] == ROWS
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("Reviews\n\nid;body;stars\n1;a, b;5\n", "no column 'text'. The columns are: 'id', 'body', 'stars'."),
        ("id,text\n1,a\n2,b, c\n", "Line 3 has 3 cells and the header has 2"),
        ("id,text,note\n1,a, b,\n", "Line 2 has 4 cells and the header has 3"),
        ("id,text\n1,a\n2,1,000\n", "Line 3 has 3 cells and the header has 2"),
        ("id,text\n1,Good, cheap\n2,Bad, slow\n", "Line 2 has 3 cells and the header has 2"),
        ('id,text\n1,"never closed\n2,"b" \n', "Line 2 has a cell that starts with a quote"),
        ('id,text\n1,a\n2,"never closed\n3,b\n', "Line 3 has a cell that starts with a quote"),
        ('id\ttext\n1\t"Good" enough\n', "Line 2 has a cell that starts with a quote"),
        ('""\n', "The columns are: none."),
        ("Text,TEXT\na,b\n", "could mean the columns 'Text' and 'TEXT'"),
        ("text,text\na,b\n", "could mean the columns"),
        pytest.param('id,text\n1,"' + "x\n" * 600_000, "Line 2 has a cell of over", id="long cell"),
        pytest.param("text\n" + "x" * (limits.BODY_BYTES + 1), "Line 2 is longer", id="long line"),
        pytest.param(("text\n" + "é ü ß\n" * 30_000).encode() + b"\xe9\n", "Line 30002 is not utf-8", id="mixed"),
        ('# Exported\n{"text": "a"}\n', "comments are not allowed"),
        ('[{"text": "a"}]', "JSON array"),
        ('{"text": "a"}\n5\n', "Line 2"),
    ],
)
def test_file_that_is_ambiguous_or_broken_says_why(data, cause):
    with pytest.raises(BadInput) as refusal:
        read(data)
    assert cause in str(refusal.value)


VALUES = st.text('ab ,;\t|"\n\r={é😀', max_size=8)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.lists(VALUES, min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_whatever_is_saved_is_read_back_exactly(values, separator):
    rows = [{"text": value, "id": str(number)} for number, value in enumerate(values)]
    assert cells(saved(rows, delimiter=separator)) == rows
