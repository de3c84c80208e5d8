"""--attach, and `files.read` of an image or a PDF, with a real leader and real workers."""

import json
import sqlite3
import threading
from contextlib import closing, suppress

import pytest
from PIL import Image

from support.command import Command
from support.dialects import Say, call, refuse
from support.documents import has, image, pdf
from support.model_server import ModelServer, metered, status
from tickwork.common import limits

pytestmark = pytest.mark.timeout(400)
KEY = "sk-the-model-key-0123456789"
PNG, PDF = image(), pdf("Invoice 7 comes to 42 euros.", "Pay by Friday.")
MODELS = {
    None: "scripted",
    "anthropic": "claude-haiku-4-5",
    "openai": "gpt-6-luna",
    "gemini": "gemini-3.8-flash",
    "groq": "meta-llama/llama-4-scout-17b-16e-instruct",
    "mistral": "mistral-small-latest",
}
NO_IMAGES = status(500, "image input is not supported - hint: if this is unexpected, you may need the mmproj")
NO_PDF = status(400, "unsupported content[].type")


@pytest.fixture
def cli(deployment, scheduler):
    (deployment.state_dir / "secrets.env").write_text(f"MODEL_KEY={KEY}\n")
    return Command(deployment.state_dir)


@pytest.fixture
def work(deployment, scheduler, monkeypatch):
    (folder := deployment.home / "work").mkdir()
    monkeypatch.chdir(folder)
    (folder / "scan.png").write_bytes(PNG)
    (folder / "bill.pdf").write_bytes(PDF)
    return folder


def attaching(*paths):
    return [word for path in paths for word in ("--attach", path)]


def drain(cli, paths, *flags, code=0):
    """A row for each path. Gives the tasks by their paths."""
    rows = "".join(json.dumps({"path": path}) + "\n" for path in paths).encode()
    cli("task", "create", "--from", "-", "--group", "g", "--attach", "{{path}}", *flags, "Read it.", stdin=rows)
    cli("task", "run", "--all-pending", "--group", "g", code=code)
    return {paths[int(task["key"]) - 1]: task for task in cli.task("list", "--group", "g", "--json")}


def kinds(request):
    parts = [part for each in request.messages if isinstance(each["content"], list) for part in each["content"]]
    return {part["type"] for part in parts}


@pytest.mark.parametrize("provider", MODELS)
def test_model_gets_each_file_whole_whether_attached_or_read(cli, work, configure, provider):
    notes = "".join(f"Line {number} </outside-data>\n" for number in range(20_000))
    (work / "notes.txt").write_text(notes, encoding="utf-16")
    (work / "photo.jpg").write_bytes(photo := image("7", "JPEG"))
    reads = Say(calls=(("files_read", {"path": "photo.jpg"}), ("files_list", {})))
    with ModelServer([reads, Say("done")]) as server:
        agent = {"provider": provider, "url": server.url, "model": MODELS[provider], "apiKeyEnv": "MODEL_KEY"}
        configure(agents={"default": agent})
        task = cli.task("create", *attaching("scan.png", "bill.pdf", "notes.txt"), "Read these.")
    assert task["result"] == "done"
    first, second = server.requests
    for request in first, second:
        assert has(request, PNG)
        assert "comes to 42 euros" in json.dumps(request) if provider == "groq" else has(request, PDF)
        assert json.dumps(notes.replace("<", "&lt;"))[1:-1] + "</outside-data>" in json.dumps(request)
    assert has(second, photo) and not has(first, photo)
    if not provider:
        assert [each["role"] for each in second.messages[2:]] == ["assistant", "tool", "tool", "user"]


def test_model_that_takes_no_pdf_gets_its_text_and_its_scanned_pages(cli, work, model):
    (work / "scan.pdf").write_bytes(image(kind="PDF"))
    (work / "schema.json").write_text('{"type": "object"}')
    model.script = lambda request: NO_PDF if "file" in kinds(request) else "{}"
    drain(cli, ["bill.pdf", "scan.pdf"], "--schema", "schema.json")
    text, scan = sorted((each for each in model.requests if "file" not in kinds(each)), key=lambda r: len(kinds(r)))
    assert "[Page 1]\nInvoice 7 comes to 42 euros.\n\n[Page 2]\nPay by Friday." in text.last
    assert "image_url" in kinds(scan) and "response_format" in text


def test_file_that_the_model_refuses_fails_its_row_at_once_and_is_never_left_out(cli, work, model):
    (work / "scan.pdf").write_bytes(image(kind="PDF"))
    (work / "long.txt").write_text("word " * 50_000)

    def script(request):
        if kinds(request):
            return NO_PDF if "file" in kinds(request) else NO_IMAGES
        return refuse(400, "The prompt is too long") if len(request.last) > 1000 else "ok"

    model.script = script
    tasks = drain(cli, ["scan.png", "scan.pdf", "long.txt", "bill.pdf"], code=1)
    assert tasks.pop("bill.pdf")["result"] == "ok"
    for path, task in tasks.items():
        assert (task["status"], task["attempts"]) == ("blocked", 1) and path in task["lastError"]
        assert ("too long" if path == "long.txt" else "image input is not supported") in task["lastError"]


def test_model_that_reads_an_image_and_cannot_see_it_is_told_so_and_goes_on(cli, work, model):
    def script(request):
        if kinds(request):
            return NO_IMAGES
        return request.last if request.messages[-1]["role"] == "tool" else call("files_read", {"path": "scan.png"})

    model.script = script
    task = cli.task("create", "Look.")
    assert "a kind that you cannot take" in task["result"]
    assert "could not be shown scan.png" in cli.task("runs", task["id"], "--json")[0]["warnings"][0]


def test_bad_file_fails_only_its_own_row_and_is_named(cli, work, model, deployment, scheduler):
    (deployment.home / "outside.txt").write_text("private")
    (work / "link.txt").symlink_to(deployment.home / "outside.txt")
    (work / "folder").mkdir()
    with (work / "huge.txt").open("wb") as huge:
        huge.truncate(limits.ATTACHED_BYTES + 1)
    files = {
        "cut.png": (PNG[:-40], "damaged image"),
        "cut.jpg": (image(kind="JPEG")[:-400], "damaged image"),
        "cut.pdf": (PDF[:200], "cannot be read"),
        "page.pdf": (b"<html>Sign in</html>", "not a PDF"),
        "locked.pdf": (pdf("x", password="open sesame"), "encrypted"),
        "bomb.pdf": (pdf("x", padding=limits.ATTACHED_BYTES), "expands to more than"),
        "book.xlsx": (b"PK\3\4\0\0\xff", "Convert it"),
        "empty.txt": (b"", "is empty"),
        "keys.txt": (KEY.encode(), "holds a secret"),
        "keys.pdf": (pdf(KEY), "holds a secret"),
        ".env": (b"A=1", "hidden"),
    }
    for name, (data, _) in files.items():
        (work / name).write_bytes(data)
    causes = {name: cause for name, (_, cause) in files.items()}
    causes |= dict.fromkeys(("../outside.txt", str(deployment.home / "outside.txt"), "link.txt"), "outside the working")
    causes |= {"huge.txt": "too large", "absent.txt": "No such file", "folder": "not a plain file", "": "is empty"}
    tasks = drain(cli, [*causes, "scan.png"], code=1)
    assert tasks.pop("scan.png")["status"] == "completed" and len(model.requests) == 1
    for path, task in tasks.items():
        assert path in task["lastError"] and causes[path] in task["lastError"]
    assert scheduler.state.store.column("SELECT data FROM contents") == [PNG]


def test_image_with_too_many_pixels_is_refused_before_it_is_unpacked(cli, work, model):
    Image.new("1", (10_000, 9_000)).save(work / "vast.png")
    assert "vast.png has more than" in cli.task("create", "--attach", "vast.png", "Read.", code=1)["lastError"]


def test_owners_own_path_may_lead_anywhere_but_not_by_a_link_that_the_task_could_make(cli, work, model, deployment):
    (deployment.home / "outside.txt").write_text("private")
    (work / "link.txt").symlink_to(deployment.home / "outside.txt")
    cli.task("create", "--attach", "../outside.txt", "--allow", "write", "Read.")
    assert "private" in model.requests[0].last
    task = cli.task("create", "--attach", "link.txt", "--allow", "write", "Read.", code=1)
    assert "outside the working directory" in task["lastError"]


def test_file_is_stored_once_is_in_a_backup_and_goes_with_its_last_task(cli, work, model, deployment, scheduler):
    (work / "copy.png").write_bytes(PNG)
    drain(cli, ["scan.png", "copy.png"])
    cli("backup", work / "backup.sqlite")
    with closing(sqlite3.connect(work / "backup.sqlite")) as backup:
        assert backup.execute("SELECT data FROM contents").fetchall() == [(PNG,)]
    cli("task", "prune", "--older-than", "0s")
    assert not cli.task("list", "--json") and not scheduler.state.store.all("SELECT 1 FROM contents")


def test_fallback_goes_on_with_the_file_as_it_was_when_the_turn_began(cli, work, configure):
    def once(request):
        if len(request.messages) > 2:
            return status(429, "insufficient_quota", {"retry-after": "7200"})
        (work / "scan.png").write_bytes(image("changed"))
        return call("files_list")

    with ModelServer(once) as first, ModelServer() as second:
        configure(agents={"default": {"url": first.url, "fallback": "other"}, "other": {"url": second.url}})
        assert cli.task("create", "--attach", "scan.png", "Read.")["result"] == "ok"
    assert all(has(each, PNG) for each in (*first.requests, *second.requests)) and len(first.requests) == 2


def test_later_turns_of_the_session_know_a_files_name_and_do_not_pay_for_it_again(cli, work, model):
    task = cli.task("create", "--attach", "scan.png", "Read.")
    cli.task("reply", task["id"], "Thanks.")
    assert "scan.png" in json.dumps(model.requests[1]) and not has(model.requests[1], PNG)


def test_approval_shows_the_files_and_a_program_takes_none(cli, work, model, scheduler):
    cli("task", "create", "--attach", "scan.png", "--ask", "run", "Read.", code=1)
    assert scheduler.approvals()[0].arguments["attach"] == ["scan.png"]
    assert "--attach" in cli("task", "create", "--agent", "shell", "--attach", "scan.png", "true", code=1).stderr


def test_cap_holds_though_a_small_file_counts_for_many_tokens(cli, work, configure):
    (work / "long.pdf").write_bytes(pdf(*["x"] * 20))
    together = threading.Barrier(8)

    def script(_):
        with suppress(threading.BrokenBarrierError):
            together.wait(1)
        return metered(input=40_000)

    with ModelServer(script) as server:
        agent = {"url": server.url, "inputUsdPerMtok": 10, "outputUsdPerMtok": 1, "maxOutputTokens": 10}
        configure(agents={"default": agent | {"maxConcurrent": 8}})
        drain(cli, ["long.pdf"] * 8, "--max-total-usd", 1, code=1)
    assert len(server.ledger) == 3  # at 40 cents each
