"""schemathesis sends what /openapi.json allows, and what it forbids, to a real server."""

import os
import subprocess
import sys

import pytest

from support.api import KEY, serving
from support.model_server import ModelServer
from support.outside import package

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance,ignored_auth"
# Random names would reach no webhook.
CONFIG = """
[[operations]]
include-path = "/api/webhooks/{name}"
parameters = { name = "open" }
"""


@pytest.mark.timeout(600)
def test_no_request_causes_a_server_error_or_an_answer_outside_the_schema(deployment):
    package("schemathesis")
    (deployment.home / "schemathesis.toml").write_text(CONFIG)
    webhooks = {"open": {"userMessageTemplate": "Got {{body}} {{body.a.0}}", "agent": "remind", "perMinute": 10_000}}
    with ModelServer(["ok"]) as model:
        deployment.configure({"agents": {"default": {"url": model.url}}, "webhooks": webhooks})
        with serving(deployment) as api:
            command = [
                sys.executable,
                "-m",
                "schemathesis.cli",
                "run",
                "http://{}:{}/openapi.json".format(*api.address),
            ]
            command += ["--header", f"Authorization: Bearer {KEY}", "--checks", CHECKS, "--seed", "1", "--no-color"]
            command += ["--max-examples", "200" if os.environ.get("TICKWORK_SOAK") else "20"]
            done = subprocess.run(command, cwd=deployment.home, env=deployment.env, capture_output=True, text=True)
            print(done.stdout[-8000:], done.stderr)
            assert done.returncode == 0
            origins = {task["triggerSource"] for task in api("GET", "/api/tasks?limit=500").json()["tasks"]}
            assert origins >= {"user", "webhook"}
    assert "request_failed" not in (deployment.home / "serve.log").read_text()
