"""One record for each kind of agent. Code elsewhere reads its fields, and never tests which kind it has."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace


class Kind(Struct, frozen=True, kw_only=True):
    runner: str
    """The `module:function` in `workers/agents` that runs a turn. It is imported on first use."""
    setting: str | None = None
    """The key of `agents.NAME` that chooses this kind."""
    name: str | None = None
    """The built-in agent of this kind, which needs no settings."""
    resumes: bool = False
    """It commits each step, and a later attempt goes on from the last one."""
    history: bool = False
    """It is shown the session's earlier turns."""
    tools: bool = False
    """It gets tools by the task's grants."""
    confined: bool = False
    """It can do nothing beyond its grants."""
    paced: bool = False
    """Tickwork makes its model calls, so they go through a limiter."""
    runs_message: bool = False
    """Its message is a shell command, so no outside text or reply may become part of it."""
    echoes: bool = False
    """Its reply is its message."""
    package: str | None = None
    """The npm package of a coding agent. Its program has the kind's `name`, and its own sign-in."""
    run_limits: bool = True
    """If it is metered, it can be stopped in mid-turn at a number of steps or tokens."""
    reports_cost: bool = False
    """Its program says what a turn has cost, so its model needs no known price."""
    cost: Literal["free", "metered", "unknown"] = "unknown"

    @property
    def coding(self) -> bool:
        """It is a vendor's program, whose turns are long and heavy."""
        return self.package is not None

    @property
    def built_in(self) -> bool:
        """There is nothing to set or check."""
        return self.name is not None and self.setting is None

    @property
    def open_to_callers(self) -> bool:
        """Whether callers other than the owner may use it, unless the settings list their agents."""
        return self.confined and not self.coding

    @property
    def repeatable(self) -> bool:
        """Whether another attempt is sure to do nothing twice."""
        return self.resumes or (self.confined and not self.tools)


_TOOL_LOOP = Kind(runner="", resumes=True, history=True, tools=True, confined=True, cost="metered")
MODEL = replace(_TOOL_LOOP, runner="model:converse", setting="url", paced=True)
_CODING = replace(_TOOL_LOOP, runner="coding.conversation:converse", setting="cli")
CLAUDE = replace(_CODING, name="claude", package="@anthropic-ai/claude-code", reports_cost=True)
CODEX = replace(_CODING, name="codex", package="@openai/codex", run_limits=False)
COMMAND = Kind(runner="programs:command", setting="command")
PYTHON = Kind(runner="programs:function", setting="python", history=True)
SHELL = Kind(runner="programs:shell", name="shell", runs_message=True, cost="free")
REMIND = Kind(runner="programs:remind", name="remind", echoes=True, confined=True, cost="free")
UNKNOWN = Kind(runner="")
"""Stands for an agent that a task names and the settings no longer have."""

_ALL = (MODEL, REMIND, SHELL, CLAUDE, CODEX, COMMAND, PYTHON)
BY_NAME = {kind.name: kind for kind in _ALL if kind.name}
BY_SETTING = {"provider": MODEL} | {kind.setting: kind for kind in _ALL if kind.setting}
"""The keys of which an agent has exactly one. The value of `cli` is a name in `BY_NAME`."""
