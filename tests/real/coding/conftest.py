"""The real programs, with an empty environment, a fresh home, a dummy key and no route out."""

import os
from pathlib import Path

import pytest

from support.bot_api import BotApi
from support.coding_apis import Chat, Messages, Responses
from support.command import Command
from support.model_server import ModelServer
from support.offline import offline
from support.outside import CACHE, program, unavailable
from support.repositories import Repo

KEY = "dummy-key-of-no-account"
PROGRAMS = CACHE / "coding-agents" / "node_modules" / ".bin"


class Site:
    """A deployment with a repository, a Telegram bot, and one agent whose API is scripted."""

    def __init__(self, agent, deployment, server, bot):
        self.agent, self.deployment, self.server, self.bot = agent, deployment, server, bot
        self.api = {"claude": Messages, "codex": Responses, "model": Chat}[agent]()
        self.home, self.state = deployment.home, deployment.state_dir
        self.repo = Repo(self.home / "project", {"answer.txt": "41\n", "notes.txt": "notes\n"})
        deployment.env["PATH"] = os.pathsep.join([str(PROGRAMS), str(Path(program("node")).parent), "/usr/bin", "/bin"])
        deployment.env |= {
            "ANTHROPIC_BASE_URL": server.url.removesuffix("/v1"),
            "ANTHROPIC_API_KEY": KEY,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "SCRIPTED_KEY": KEY,
        }
        (self.home / ".codex").mkdir()
        (self.home / ".codex/config.toml").write_text(
            f'model_provider = "scripted"\nsandbox_mode = "danger-full-access"\n[model_providers.scripted]\n'
            f'name = "Scripted"\nbase_url = "{server.url}"\nenv_key = "SCRIPTED_KEY"\nwire_api = "responses"\n'
            "request_max_retries = 0\nstream_max_retries = 0\n"
        )
        bot.set_up(self.state)
        prices = {"inputUsdPerMtok": 4, "outputUsdPerMtok": 20}
        agents = {"model": {"url": server.url, **prices}, "codex": {"cli": "codex", **prices}}
        self.settings = {"agents": agents, "telegram": bot.settings}
        self.configure()

    def configure(self, **blocks):
        self.settings |= blocks
        self.deployment.configure(self.settings)

    def subscribe(self):
        """Claude Code is now on a subscription."""
        self.deployment.env["CLAUDE_CODE_OAUTH_TOKEN"] = self.deployment.env.pop("ANTHROPIC_API_KEY")

    def in_steps(self, *entries):
        """Each conversation gets these in turn, by the number of tool results that it has."""
        self.server.script = lambda request: entries[min(len(self.api.results(request)), len(entries) - 1)]

    def create(self, *flags, message="Fix the answer.", code=0):
        where = ("--agent", self.agent, "--workdir", self.repo.path)
        return self.deployment.task("create", *where, "--message", message, *flags, code=code)

    def show(self, task):
        return Command(self.state).task("show", task["id"])

    def runs(self, task):
        """Oldest first."""
        return Command(self.state).task("runs", task["id"], "--json")[::-1]

    def results(self):
        return self.api.results(self.server.requests[-1])

    def left_behind(self):
        return [*self.state.glob("worktrees/*"), *self.state.glob("scratch/*")]


@pytest.fixture
def agent(request):
    return request.param


@pytest.fixture
def site(agent, deployment):
    program("bwrap")
    if not all((PROGRAMS / name).exists() for name in ("claude", "codex")):
        unavailable("Claude Code and Codex are not installed for the tests. Run .ci/install.")
    with offline(), ModelServer() as server, BotApi() as bot:
        yield Site(agent, deployment, server, bot)
