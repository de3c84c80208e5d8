"""The real programs are given a task's files."""

import json

import pytest

from support.documents import has, image, pdf

PNG, PDF = image(), pdf("Invoice 7 comes to 42 euros.")


@pytest.mark.parametrize("agent", ["claude", "codex"], indirect=True)
def test_program_gets_each_file_with_its_task_though_no_grant_could_read_it(site):
    files = {"scan.png": PNG, "photo.jpg": image("7", "JPEG"), "bill.pdf": PDF, "notes.txt": b"Call Friday.\n" * 20_000}
    for name, data in files.items():
        (site.home / name).write_bytes(data)
    site.in_steps(site.api.say("Seen."))
    task = site.create("--allow", "none", *(f"--attach={site.home / name}" for name in files))
    assert task["result"] == "Seen."
    sent = json.dumps(request := site.server.requests[-1])
    assert has(request, PNG) and has(request, files["photo.jpg"]) and sent.count("Call Friday.") == 20_000
    assert has(request, PDF) if site.agent == "claude" else "comes to 42 euros" in sent
    assert "Fix the answer." in sent and not site.left_behind()


@pytest.mark.parametrize("agent", ["codex"], indirect=True)
def test_our_file_tool_shows_codex_an_image_and_a_pdfs_text(site):
    (site.repo.path / "scan.png").write_bytes(PNG)
    (site.repo.path / "bill.pdf").write_bytes(PDF)
    reads = (site.api.bridged("tickwork", "files_read", {"path": name}) for name in ("scan.png", "bill.pdf"))
    site.in_steps(*reads, site.api.say("Seen."))
    site.create("--allow", "read")
    assert has(site.server.requests[-1], PNG) and "comes to 42 euros" in json.dumps(site.server.requests[-1])
