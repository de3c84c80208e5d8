"""An MCP server's name may have spaces, as in the settings of other clients."""

import sys

from support.deployment import ROOT
from support.model_server import tool_call

SERVER = {"command": sys.executable, "args": [str(ROOT / "tests/workers/tools/scripted_mcp_server.py")]}


def test_flag_and_task_file_grant_a_server_whose_name_has_a_space(deployment, scheduler, configure, model):
    configure(mcpServers={"Team Notes": SERVER, "Team": SERVER, "Team read": SERVER, "Old, tasks": SERVER})
    model.script = [tool_call("mcp_Team_Notes_env"), "Done."]
    task = deployment.task("create", "--allow", "read,mcp:Team Notes tasks", "--ask", "mcp:Old, tasks", "Look.")
    assert (task["allow"], task["ask"]) == (["read", "mcp:Team Notes", "tasks"], ["mcp:Old, tasks"])
    assert task["result"] == "Done." and not scheduler.runs(task["id"]).items[0].warnings

    (deployment.home / "tasks.toml").write_text('[tasks.a]\nmessage = "Look."\nallow = "mcp:Team Notes, mcp:Team read"')
    deployment.run("apply", "tasks.toml")
    assert scheduler.get("a").allow == ("mcp:Team Notes", "mcp:Team", "read")
