"""A real vision model under llama-server."""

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


def test_model_reads_a_scanned_image_and_a_scanned_pdf(vision_server, deployment):
    deployment.configure({"agents": {"default": {"url": vision_server, "maxOutputTokens": 50}}})
    for name, kind, text in (("a.png", "PNG", "Total 4271"), ("b.pdf", "PDF", "Total 9035")):
        (deployment.home / name).write_bytes(image(text, kind))
        task = deployment.task("create", "--attach", name, "--allow", "none", "What is the total in the image?")
        assert text[-4:] in task["result"]
