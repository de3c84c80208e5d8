"""A real vision model under llama-server."""

import os

import pytest

from support.documents import image
from support.outside import program
from support.servers import listening
from support.smol_model import vision_model_files

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def vision_server(tmp_path_factory):
    model, projector = vision_model_files()
    command = [program("llama-server"), "--model", model, "--mmproj", projector, "--host", "127.0.0.1", "--port", "0"]
    command += ["--jinja", "--ctx-size", "4096", "--parallel", "1", "--threads", "1", "--temp", "0"]
    with listening(command, tmp_path_factory.mktemp("llama") / "log", "/health") as (_, url):
        yield f"{url}/v1"


def test_model_reads_the_scans_that_a_watch_finds(vision_server, deployment, scheduler):
    deployment.configure({"agents": {"default": {"url": vision_server, "maxOutputTokens": 50}}})
    # The folder is outside the working directory, and this server takes no PDF.
    (scans := deployment.home.parent / "scans").mkdir()
    for name, kind, text in (("a.png", "PNG", "Total 4271"), ("b.pdf", "PDF", "Total 9035")):
        (scans / name).write_bytes(image(text, kind))
        os.utime(scans / name, (0, 0))
    watch = ("--name", "scans", "--watch", scans, "--attach", "{{item.path}}", "--allow", "none")
    deployment.task("create", *watch, "What is the total in the image?")
    deployment.task("run", "scans")
    first, second = (each.result for each in scheduler.results("scans"))
    assert "4271" in first and "9035" in second
