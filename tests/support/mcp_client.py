"""The official MCP client, for tests that are not async."""

import json
from contextlib import closing, contextmanager

from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters

from tickwork.interfaces.mcp.server import ToolServer
from tickwork.scheduler import Scheduler
from tickwork.scheduler.requests.rights import Caller


class McpClient:
    def __init__(self, portal, client):
        self._portal, self._client = portal, client

    def start(self, tool, /, **arguments):
        """A future of the raw result. Cancelling it cancels the request."""
        return self._portal.start_task_soon(self._client.call_tool, tool, arguments)

    def call(self, tool, /, **arguments):
        result = self.start(tool, **arguments).result()
        assert not result.is_error, result.content
        return json.loads(result.content[0].text)

    def refusal(self, tool, /, **arguments):
        result = self.start(tool, **arguments).result()
        assert result.is_error, result.content
        return json.loads(result.content[0].text)["error"]


@contextmanager
def _connected(server):
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(Client(server)) as client:
        yield McpClient(portal, client)


def over_stdio(deployment):
    command = str(deployment.executable)
    return _connected(StdioServerParameters(command=command, args=["mcp"], env=deployment.env, cwd=deployment.home))


@contextmanager
def in_process(scheduler):
    caller = Caller(origin="mcp", workdir=scheduler.caller.workdir)
    with closing(ToolServer(Scheduler.on(scheduler.state, caller))) as tools, _connected(tools.server) as client:
        yield client
