"""Real servers as child processes, each on a port that the system picks."""

import json
import subprocess
import time
import urllib.request
from contextlib import contextmanager

import psutil

PATIENCE_SECONDS = 100


def eventually(probe, about="an event"):
    """Polls until `probe` returns something true, and returns that. A refused connection counts as not yet."""
    began = time.monotonic()
    while True:
        asked = time.monotonic()
        try:
            if last := probe():
                return last
        except OSError as error:
            last = error
        now = time.monotonic()
        assert now - began < PATIENCE_SECONDS, f"gave up waiting for {about}; the last answer was {last!r}"
        # A costly probe, such as a command, must leave the processor to the work that it waits for.
        time.sleep(min(max(2 * (now - asked), 0.05), 1))


_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def get(url):
    with _open(url, timeout=30) as answer:
        return answer.read().decode()


def complete(url, body):
    """Ask a real model server for a chat completion."""
    with _open(f"{url}/v1/chat/completions", json.dumps(body).encode()) as answer:
        return json.load(answer)


def get_json(url):
    return json.loads(get(url))


@contextmanager
def listening(command, log, ready, **options):
    """Yields the process and its URL once the path `ready` answers. The command must ask for port 0."""
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options)

    def url():
        assert process.poll() is None, log.read_text(errors="replace")
        for connection in psutil.Process(process.pid).net_connections("tcp4"):
            if connection.status == psutil.CONN_LISTEN:
                address = f"http://127.0.0.1:{connection.laddr.port}"
                get(address + ready)
                return address
        return None

    try:
        yield process, eventually(url)
    finally:
        process.terminate()
        try:
            process.wait(40)
        finally:
            process.kill()
            print(log.read_text(errors="replace")[-4000:])
