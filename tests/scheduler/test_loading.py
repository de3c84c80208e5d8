import io
import shlex
import tracemalloc
import zlib

import msgspec
import pytest

from support.command import Command
from tickwork.common.limits import REPLY_CHARS
from tickwork.scheduler import BadInput, Scheduler
from tickwork.scheduler.requests import loading
from tickwork.store import tasks

REMIND = {"agent": "remind"}


@pytest.fixture(params=[2, 10_000], ids=["in parts", "whole"])
def load(request, scheduler, monkeypatch):
    monkeypatch.setattr(loading, "PART_TASKS", request.param)
    return lambda text, **how: scheduler.load(io.BytesIO(text.encode()), **{"group": "g", "defaults": REMIND} | how)


def lines(*messages):
    return "".join(f'{{"userMessage": "{message}"}}\n' for message in messages)


def stored(scheduler):
    return {task.key: task.user_message for task in scheduler.list().items}


def test_line_added_at_the_top_is_refused_and_one_at_the_end_is_added(scheduler, load):
    load(lines(*"abc"))
    with pytest.raises(BadInput, match=r"Line 2: .*key '1' already.*at the end.*Nothing was stored"):
        load("\n" + lines(*"nabc"))
    assert load(lines(*"abcn")).created == 1
    assert stored(scheduler) == dict(zip("1234", "abcn", strict=True))


@pytest.mark.parametrize("change", ['"context": {"a": 1}', '"agent": "shell"', '"sessionId": "s"'])
def test_key_with_any_other_field_is_refused_however_late_its_line(scheduler, load, change):
    load('{"key": "k", "userMessage": "a"}')
    with pytest.raises(BadInput, match=r"Line 5: .*key 'k' already"):
        load(lines(*"wxyz") + f'{{"key": "k", "userMessage": "a", {change}}}')
    assert stored(scheduler) == {"k": "a"}


@pytest.mark.parametrize(
    ("more", "flags"),
    [
        ({"maxAttempts": 5}, "--max-attempts 5"),
        ({"timeoutMs": 60_000, "fresh": True}, "--timeout 60000ms --fresh"),
        ({"check": "grep -q 'a b'"}, "--check 'grep -q '\"'\"'a b'\"'\"''"),
        ({"notify": "ops"}, "--notify ops"),
    ],
)
def test_larger_file_with_another_option_gets_the_edit_after_which_it_loads(
    scheduler, load, configure, deployment, more, flags
):
    configure(channels={"ops": "json://localhost"})
    how = {"message": "Rate {{text}}", "defaults": REMIND | more}
    load("text\na\n", message="Rate {{text}}")
    with pytest.raises(BadInput, match=f"with another {flags.split()[0]}") as refusal:
        load("text\na\nb\n", **how)
    command = str(refusal.value).split("`")[1]
    assert command == f"tickwork task edit --group g {flags}"
    Command(deployment.state_dir)(*shlex.split(command)[1:])
    assert load("text\na\nb\n", **how).created == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,title\na,New\n", "its column 'title' was 'Old', not 'New'.*`tickwork task edit t-"),
        ("id,title,stars\na,Old,5\n", "its column 'stars' was missing, not '5'"),
    ],
)
def test_changed_row_is_refused_with_its_column_and_both_values(load, text, cause):
    load("id,title\na,Old\n", message="Fix {{title}}", key="id")
    with pytest.raises(BadInput, match=cause):
        load(text, message="Fix {{title}}", key="id")


@pytest.mark.parametrize(
    ("change", "flags"),
    [
        ('"env": {"PIN": "hunter2"}, "when": "daily"', "--env …"),
        ('"when": "hourly"', "--when …"),
        ('"key": 1', "--unset schedule"),
    ],
)
def test_changed_line_is_refused_with_the_edit_of_its_own_task(scheduler, load, change, flags):
    load('{"userMessage": "a", "when": "daily"}')
    with pytest.raises(BadInput, match=f"`tickwork task edit {scheduler.list().items[0].id} {flags}`"):
        load(f'{{"userMessage": "a", {change}}}')


def test_same_file_loads_again_after_an_edit_from_elsewhere_and_at_another_time(scheduler, load, monkeypatch, tmp_path):
    soon = scheduler.state.clock() + 3_600_000
    load(lines("a"), defaults=REMIND | {"paused": True, "schedule": {"kind": "at", "at": soon}})
    scheduler.edit_group("g", {"userMessage": "b", "maxAttempts": 9})
    monkeypatch.chdir(tmp_path)
    with Scheduler(scheduler.state.directory) as elsewhere:
        defaults = REMIND | {"schedule": {"kind": "at", "at": soon + 1}}
        assert elsewhere.load(io.BytesIO(lines("a").encode()), group="g", defaults=defaults).created == 0


def test_task_from_before_checksums_is_compared_by_its_message(scheduler, load):
    load(lines("a"))
    scheduler.state.store.all("UPDATE tasks SET checksum = NULL, revision = 1")
    assert load(lines("a")).created == 0
    with pytest.raises(BadInput, match="Line 1"):
        load(lines("b"))


def test_load_that_comes_in_between_is_compared_too(scheduler, load, monkeypatch):
    writing = loading.writing

    def overtaken(*arguments):
        monkeypatch.setattr(loading, "writing", writing)
        load(lines("theirs"))
        return writing(*arguments)

    monkeypatch.setattr(loading, "writing", overtaken)
    with pytest.raises(BadInput, match="key '1' already"):
        load(lines("mine", "more"))
    assert stored(scheduler) == {"1": "theirs"}


def test_part_that_format_1_staged_is_inserted_before_keys_are_compared(scheduler, load):
    draft = ["t-1", "1", None, None, "remind", "old", '{"maxAttempts":1}', "[]", None, None, None, None]
    part = zlib.compress(msgspec.msgpack.encode([[1, "cli", "user", "group:g", None, None, 0], [draft]]))
    scheduler.state.store.all("INSERT INTO staged (loader, body) VALUES ('gone', ?)", [part])
    with pytest.raises(BadInput, match="key '1' already"):
        load(lines("new"))
    assert (stored(scheduler), tasks.loaders(scheduler.state.store)) == ({"1": "old"}, [])


def test_key_that_repeats_a_position_far_back_is_refused(scheduler, load):
    with pytest.raises(BadInput, match="Line 5: line 1 has the key '1' too"):
        load(lines(*"abcd") + '{"key": 1, "userMessage": "e"}')
    assert stored(scheduler) == {}


def test_rows_with_keys_may_be_sorted_and_added_to_but_not_changed(scheduler, load):
    how = {"message": "Rate {{Review text}}", "key": "id"}
    load("ID,review_text,note\na,one,\nb,two,\n", **how)
    assert load("ID,review_text,note\nc,new,\nb,two,\na,one,\n", **how).created == 1
    with pytest.raises(BadInput, match=r"Line 2: .*key 'a' already"):
        load("ID,review_text,note\na,one,other\n", **how)
    assert stored(scheduler) == {"a": "Rate one", "b": "Rate two", "c": "Rate new"}


def test_json_lines_give_nested_values_and_no_value_is_filled_in_twice(scheduler, load):
    load('{"n": 1.5, "a": {"b": ["{{n}}"]}, "none": null}', message="{{n}} {{A.b.0}} {{a}} [{{none}}]")
    assert stored(scheduler) == {"1": '1.5 {{n}} {"b":["{{n}}"]} []'}


@pytest.mark.parametrize(
    ("text", "how", "cause"),
    [
        ("id,text\n1,a\n", {"message": "Rate {text}"}, "no placeholder"),
        ("id,text\n1,a\n", {"key": "number"}, "no column 'number'. The columns are: 'id', 'text'"),
        ('{"text": "a"}\n{"txt": "b"}', {}, "Line 2: There is no column 'text'. The columns are: 'txt'"),
        ("id,text\n1,a\n2,b\n3,c\n1,d\n", {"key": "id"}, "Line 5: line 2 has the key '1' too"),
        ("id,text\n1,a\n ,b\n", {"key": "id"}, "Line 3: The key in 'id' must have"),
        ("id,text\n1,a\n2,\n", {"message": "{{text}}"}, "Line 3: 'text' is empty"),
        pytest.param("text\na\nb\nc\n" + "x" * REPLY_CHARS, {}, "Line 5: The message would have 200,005", id="long"),
        ("id,text\n1,a\n", {"message": None}, "If it is CSV"),
        (lines("a"), {"message": None, "key": "id"}, "for a table"),
        ("text\na\n", {"max_total_usd": 0}, "maxTotalUsd"),
        ("text\na\n", {"max_total_usd": float("nan")}, "maxTotalUsd"),
        ("text\na\n", {"encoding": "rot13"}, "not an encoding"),
    ],
)
def test_bad_row_is_named_and_nothing_is_stored(scheduler, load, text, how, cause):
    with pytest.raises(BadInput, match=cause):
        load(text, **{"message": "Rate {{text}}"} | how)
    assert stored(scheduler) == {}


def test_memory_does_not_follow_the_size_of_the_file(scheduler, monkeypatch, tmp_path):
    monkeypatch.setattr(loading, "PART_TASKS", 200)
    monkeypatch.setattr(scheduler.state.store, "make_way", lambda: None)

    def peak(count):
        path = tmp_path / "rows.csv"
        path.write_text("id,text\n" + "".join(f"{number:0150},é{number}\n" for number in range(count)))
        tracemalloc.start()
        with path.open("rb") as file:
            assert scheduler.load(file, message="Rate {{text}}", key="id", defaults=REMIND).created == count
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(1000)
    assert peak(10_000) < 1.3 * peak(1000)
