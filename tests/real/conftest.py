from pathlib import Path

import pytest

from support.model_server import ModelServer, status
from support.outside import program
from support.servers import complete, listening
from support.smol_model import at_a_fixed_time, model_file

CODING = Path(__file__).with_name("coding")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep each file's tests in one process, since many share a costly fixture, such as a cluster or a browser.

    The coding agents' tests share nothing. They go last and one by one, so that all processes finish together.
    """
    items.sort(key=lambda item: item.path.parent == CODING)
    for item in items:
        if item.path.parent != CODING:
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


@pytest.fixture(scope="session")
def llama_server(tmp_path_factory):
    """The `url` of an agent that a real llama-server answers, with a small model that gives plain replies only."""
    command = [program("llama-server"), "--model", model_file(), "--host", "127.0.0.1", "--port", "0"]
    command += ["--jinja", "--ctx-size", "8192", "--parallel", "1", "--threads", "1", "--temp", "0"]
    with listening(command, tmp_path_factory.mktemp("llama") / "log", "/health") as (_, url):

        def pass_on(request):
            return status(200, complete(url, at_a_fixed_time(request) | {"cache_prompt": False}))

        with ModelServer(pass_on) as relay:
            yield relay.url
