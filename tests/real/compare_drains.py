"""Time the same drain with each `tickwork` command, against a real llama-server and a real Ollama:

    PYTHONPATH=tests .venv/bin/python tests/real/compare_drains.py OLD/bin/tickwork .venv/bin/tickwork

The commands take turns, with default settings. The figure is output tokens a second, since answers differ in length.
"""

import io
import os
import subprocess
import time
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp

import click

from support.deployment import Deployment
from support.outside import program
from support.servers import complete, listening
from support.smol_model import model_file

THINGS = ["fruit", "a river", "a city", "an animal", "a colour", "a tool", "a planet"]


@contextmanager
def llama_server(home, places):
    command = [program("llama-server"), "--model", model_file(), "--host", "127.0.0.1", "--port", "0", "--jinja"]
    command += ["--parallel", str(places), "--ctx-size", str(2048 * places), "--threads", "1"]
    with listening(command, home / "log", "/health") as (_, url):
        yield url


@contextmanager
def ollama(home, places):
    env = {"PATH": os.defpath, "HOME": str(home), "OLLAMA_NO_CLOUD": "1", "OLLAMA_HOST": "127.0.0.1:0"}
    (home / "Modelfile").write_text(f"FROM {model_file()}\nPARAMETER num_thread 1\n")
    command = program("ollama")
    env["OLLAMA_NUM_PARALLEL"] = str(places)
    with listening([command, "serve"], home / "log", "/api/version", env=env) as (_, url):
        create = [command, "create", "smol"]
        subprocess.run(create, cwd=home, env=env | {"OLLAMA_HOST": url}, check=True, capture_output=True)
        yield url


SERVERS = {
    "llama-server, 4 places": (llama_server, 4),
    "llama-server, 32 places": (llama_server, 32),
    "Ollama, 1 place": (ollama, 1),
}


def tokens_a_second(executable, home, url, rows):
    """A limit on each answer keeps the small model from running on."""
    deployment = Deployment(executable, home)
    agent = {"url": f"{url}/v1", "model": "smol", "maxOutputTokens": 200, "params": {"temperature": 0}}
    deployment.configure({"agents": {"default": agent}})
    questions = (f"Name {THINGS[row % len(THINGS)]} in at most {3 + row} words." for row in range(rows))
    (home / "rows.csv").write_text("\n".join(["text", *questions]))
    deployment.run(
        "task", "create", "--from", "rows.csv", "--allow", "none", "--max-attempts", "1", "--message", "{{text}}"
    )
    began = time.monotonic()
    deployment.run("task", "run", "--all-pending", code=None)
    took_s = time.monotonic() - began
    runs = deployment.task("runs", "--json", "--limit", str(rows))
    return sum(run["outputTokens"] or 0 for run in runs) / took_s


@click.command(help=__doc__)
@click.argument("executables", nargs=-1, required=True, type=click.Path(exists=True, resolve_path=True))
@click.option("--rows", default=100, show_default=True)
@click.option("--runs", default=3, show_default=True)
def main(executables, rows, runs):
    for name, (server, places) in SERVERS.items():
        rates = {executable: [] for executable in executables}
        # The servers' logs are printed when they stop.
        with TemporaryDirectory() as root, redirect_stdout(io.StringIO()), server(Path(root), places) as url:
            complete(url, {"model": "smol", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1})
            for executable in executables * runs:
                rates[executable].append(tokens_a_second(executable, Path(mkdtemp(dir=root)), url, rows))
        for executable, each in rates.items():
            print(f"{name}, {executable}: {median(each):.1f} tokens/s ({min(each):.1f} to {max(each):.1f})", flush=True)


if __name__ == "__main__":
    main()
