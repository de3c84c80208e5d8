import sys
from pathlib import Path

import pytest

from support.api import serving
from support.deployment import Deployment
from support.model_server import ModelServer
from tickwork.scheduler import Scheduler

SECRET = "whsec_c2hhcmVkIHdpdGggdGhlIHNlbmRlcg=="
ECHO = {"userMessageTemplate": "Got {{body.text}}.", "agent": "remind"}
WEBHOOKS = {
    "open": ECHO,
    "secret": ECHO | {"secret": SECRET},
    "limited": ECHO | {"secret": SECRET, "perMinute": 2},
    "named": ECHO | {"sessionMode": "named", "sessionId": "inbox"},
    "bare": ECHO | {"userMessageTemplate": "{{body.text}}"},
    "model": {"userMessageTemplate": "Triage {{body.text}} and stop.", "context": {"repo": "ours"}},
    "writer": {"userMessageTemplate": "File {{body.text}}", "allow": ["read", "write"]},
    "script": {"userMessageTemplate": 'printf %s "{{body.text}}"; printf end', "agent": "shell"},
    "filtered": ECHO
    | {
        "userMessageTemplate": "{{header.x-github-EVENT}} {{body.action}} {{header.X-Note}}|{{header.X-Absent}}",
        "secret": SECRET,
        "perMinute": 3,
        "when": {"header.X-GitHub-Event": "issues", "body.action": ["opened", "reopened"], "body.issue.draft": None},
    },
    "capped-script": {"userMessageTemplate": "printf ok", "agent": "shell", "maxCostUsd": 1, "maxTokens": 900},
    "capped-model": {"userMessageTemplate": "Triage {{body.text}}", "maxCostUsd": 1, "maxTokens": 900},
    "capped-codex": {"userMessageTemplate": "Fix {{body.text}}", "agent": "codex", "maxTokens": 900},
    "leaky": ECHO | {"userMessageTemplate": "{{header.Authorization}}"},
    "prying": ECHO | {"when": {"body.absent": 1, "header.X-Hub-Signature-256": "x"}},
    "no-agent": ECHO | {"agent": "nobody"},
    "no-channel": ECHO | {"notify": "telegram"},
}


@pytest.fixture(scope="session")
def api(tmp_path_factory):
    """One server for every test that does not stop it. Each test keeps to sessions of its own."""
    deployment = Deployment(Path(sys.executable).with_name("tickwork"), tmp_path_factory.mktemp("http"))
    with ModelServer(["ok"]) as model:
        agents = {"default": {"url": model.url}, "cat": {"command": ["cat"]}, "listed": {"command": ["cat"]}}
        allow = {"agents": ["default", "remind", "listed"]}
        deployment.configure({"agents": agents, "webhooks": WEBHOOKS, "api": {"allow": allow}})
        with serving(deployment) as api:
            api.model, api.secret = model, SECRET
            yield api


@pytest.fixture
def owner(api, tmp_path, monkeypatch):
    """The Python API on the shared server's tasks."""
    monkeypatch.chdir(tmp_path)
    with Scheduler(api.deployment.state_dir) as scheduler:
        yield scheduler
