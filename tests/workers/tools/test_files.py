import asyncio
import os
import re

import pytest

from support.repositories import Repo
from tickwork.workers.specs import Agent
from tickwork.workers.tools import files


@pytest.fixture
def trapped(bench):
    bench.put(".env")
    bench.put("sub/.hidden/key")
    bench.put("state/secrets.env")
    bench.put("plain.txt", "plain\n")
    bench.setup.state_dir = str(bench.workdir / "state")
    links = {"out": "../outside.txt", "up": "..", "env": ".env", "dangling": "../new.txt", "alias": "state"}
    for name, target in links.items():
        (bench.workdir / name).symlink_to(target)
    os.mkfifo(bench.workdir / "fifo")
    return bench


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("../outside.txt", "outside"),
        ("{home}/outside.txt", "outside"),
        ("../project2/file", "outside"),
        ("missing/../../outside.txt", "outside"),
        ("out", "outside"),
        ("up/outside.txt", "outside"),
        ("dangling", "outside"),
        (".env", "hidden"),
        ("env", "hidden"),
        ("sub/.hidden/key", "hidden"),
        (".git/hooks/pre-commit", "hidden"),
        ("state", "state directory"),
        ("STATE/secrets.env", "state directory"),
        ("alias/secrets.env", "state directory"),
        ("a\0b", "not a path"),
    ],
)
def test_no_tool_leaves_the_visible_working_directory(trapped, path, cause):
    before = contents(trapped.home)
    for tool, arguments in trapped.calls.items():
        assert re.match(f"Error: .*{cause}", trapped(tool, path=path.format(home=trapped.home), **arguments)), tool
    assert contents(trapped.home) == before


def test_link_loop_does_not_stop_later_links_from_being_checked(trapped):
    (trapped.workdir / "loop").symlink_to("loop")
    for tool, arguments in trapped.calls.items():
        answer = trapped(tool, path="loop/../up/outside.txt", **arguments)
        assert answer.startswith("Error"), tool
    assert (trapped.home / "outside.txt").read_text() == "PRIVATE\n"


def test_listing_and_search_pass_over_what_is_closed(trapped):
    assert not {".env", "state/"} & set(trapped("files.list").split())
    assert trapped("files.search", pattern="private|plain") == "plain.txt:1:plain"


@pytest.mark.parametrize("tool", ["files.list", "files.read", "files.write", "files.append", "files.edit"])
def test_fifo_is_refused_without_waiting(trapped, tool):
    assert trapped(tool, path="fifo", **trapped.calls[tool]).startswith("Error")


def test_link_that_stays_inside_is_followed(trapped):
    (trapped.workdir / "link").symlink_to("plain.txt")
    assert trapped("files.read", path="link") == trapped("files.read", path=f"{trapped.workdir}/plain.txt") == "plain\n"


def test_scratch_directory_is_made_on_first_use_and_is_not_shared(bench):
    bench.workdir = bench.home / "state/work/one"
    assert bench("files.list") == "(no files)"
    bench("files.write", path="note", content="hello")
    assert bench("files.read", path="note") == "hello"
    bench.workdir = bench.home / "state/work"
    assert "state directory" in bench("files.read", path="one/note")


def test_missing_working_directory_is_not_made(bench):
    bench.workdir.rmdir()
    assert "does not exist" in bench("files.write", path="note", content="x")
    assert not bench.workdir.exists()


def test_paging_gives_every_character_once(bench):
    text = "".join(f"line {n} é\n" for n in range(9000)) + "x" * 70_000 + "\n\nend"
    bench.put("long.txt", text)
    got, place = "", {"offset": 1}
    while note := re.search(
        r"\n\[.*offset (\d+)(?: and column (\d+))?\.\]$", page := bench("files.read", path="long.txt", **place)
    ):
        got += page[: note.start()] + ("" if note[2] else "\n")
        place = {"offset": note[1], "column": note[2]}
    assert got + page == text


def test_negative_offset_reads_the_end(bench):
    bench.put("log", "a\nb\nc\n")
    assert bench("files.read", path="log", offset=-2) == "b\nc\n"
    assert bench("files.read", path="log", offset=9) == "(the file has only 3 lines)"


def test_long_listing_is_paged(bench):
    for number in range(200):
        bench.put(f"{number:0200}", "")
    first = bench("files.list").split("\n")
    rest = bench("files.list", offset=re.search(r"offset (\d+)", first.pop())[1]).split("\n")
    assert [int(line.split()[0]) for line in first + rest] == list(range(200))


def test_key_cannot_be_read_in_pieces(bench):
    bench.put("key", bench.key)
    assert "0123" not in bench("files.read", path="key", column=5)


def test_bom_and_crlf_read_as_plain_text_and_survive_an_edit(bench):
    path = bench.put("a.txt", b"\xef\xbb\xbfone\r\ntwo\r\n")
    assert bench("files.read", path="a.txt") == "one\ntwo\n"
    assert bench("files.search", pattern="^one$") == "a.txt:1:one"
    bench("files.edit", path="a.txt", old="one\ntwo", new="1\n2")
    assert path.read_bytes() == b"\xef\xbb\xbf1\r\n2\r\n"


def test_unreadable_files_are_explained(bench):
    bench.put("image", b"\x89PNG\0")
    assert "binary" in bench("files.read", path="image")
    assert "No such file or directory: nothing" in bench("files.read", path="nothing")
    assert "files_list" in bench("files.read", path=".")


def test_search_takes_a_glob_and_stops_at_its_count(bench):
    bench.put("a/b/one.py", "hit\n" * 500)
    bench.put("a/two.txt", "hit\n")
    assert bench("files.search", pattern="hit", glob="**/*.txt") == "a/two.txt:1:hit"
    assert bench("files.search", pattern="hit", path="a/b/one.py").split("\n")[99:] == [
        "a/b/one.py:100:hit",
        "[Only the first 100 matches are shown. Narrow the pattern or the path.]",
    ]
    assert "not a regular expression" in bench("files.search", pattern="(")


def test_runaway_pattern_holds_up_no_other_call_and_is_stopped(bench, monkeypatch):
    bench.put("a.txt", "a" * 80 + "!")

    async def race():
        toolbox = bench.toolbox()
        search = asyncio.create_task(toolbox.call("files.search", '{"pattern": "(a+)+$"}'))
        assert "a.txt" in (await toolbox.call("files.list", "")).text
        return (await search).text

    monkeypatch.setattr(files, "SEARCH_S", 0.15)
    assert "was stopped" in asyncio.run(race())


def test_write_append_and_edit(bench):
    bench("files.write", path="new/a.txt", content="")
    path = bench.workdir / "new/a.txt"
    path.chmod(0o750)
    bench("files.append", path="new/a.txt", content="a b a")
    assert "occurs 2 times" in bench("files.edit", path="new/a.txt", old="a", new="c")
    assert "is not in" in bench("files.edit", path="new/a.txt", old="z", new="c")
    bench("files.edit", path="new/a.txt", old="a", new="", all=True)
    assert path.read_text() == " b "
    assert path.stat().st_mode & 0o777 == 0o750
    assert list(path.parent.iterdir()) == [path]


def test_edit_cannot_multiply_a_file_past_its_limit(bench):
    bench.put("a", "a" * 100_000)
    assert "too large" in bench("files.edit", path="a", old="a", new="b" * 100_000, all=True)


def test_writing_does_not_reach_through_a_hard_link(bench):
    (bench.workdir / "twin").hardlink_to(bench.home / "outside.txt")
    assert "hard link" in bench("files.append", path="twin", content="x")
    bench("files.write", path="twin", content="x")
    assert (bench.home / "outside.txt").read_text() == "PRIVATE\n"


@pytest.mark.parametrize("tool", ["files.write", "files.append", "files.edit"])
@pytest.mark.parametrize("path", ["hooks/pre-commit", "shared.cfg", "clean.sh", "bare/config", "new/HEAD", "mine.py"])
def test_what_git_or_a_python_agent_would_run_is_not_changed(bench, tool, path):
    repo = Repo(bench.workdir)
    repo.git("init", "--bare", "bare")
    for setting in ("core.hooksPath=hooks", "include.path=../shared.cfg", "filter.x.clean=sh clean.sh"):
        repo.git("config", *setting.split("="))
    bench.setup.agents["mine"] = Agent(python="mine:run")
    file = bench.put(path, "# PRIVATE\n")
    assert "tools do not change" in bench(tool, path=path, **bench.calls[tool])
    assert file.read_text() == "# PRIVATE\n"
