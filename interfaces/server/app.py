"""The application: every route, behind the gate."""

from functools import partial

from aiohttp import web
from prometheus_client.exposition import CONTENT_TYPE_LATEST

from ...common import limits
from ...common.records import Record
from ...scheduler.webhooks import DeliveryRate
from ..http import tasks
from ..http.answers import Refusal
from ..http.context import Context
from ..http.deliveries import DELIVER, RATE
from ..http.gate import gate
from ..http.operation import Call, Operation
from ..web.routes import Site


class Health(Record):
    status: str


async def health(call: Call) -> Health:
    """Whether the scheduler can do its work. If it cannot, the answer is 503 with the cause."""
    if trouble := call.context.server.trouble():
        raise Refusal(503, "unhealthy", trouble)
    return Health("ok")


async def metrics(call: Call) -> web.Response:
    """The metrics, in Prometheus's text format. On a loopback bind they need no key."""
    body = await call.context.call(call.context.server.metrics.render)
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})


async def openapi(call: Call) -> object:
    """This document."""
    from ..http.openapi import document

    return await call.context.call(document, OPERATIONS)


OPERATIONS: tuple[Operation, ...] = (
    *tasks.OPERATIONS,
    DELIVER,
    Operation("GET", "/openapi.json", openapi, dict, query=None),
    Operation("GET", "/health", health, Health, query=None),
    Operation("GET", "/metrics", metrics, str, query=None),
)


def make_app(context: Context, loopback_name: str | None) -> web.Application:
    site = Site(context)
    app = web.Application(middlewares=[gate(context, loopback_name, site.refuse)], client_max_size=limits.BODY_BYTES)
    app[RATE] = DeliveryRate()
    for each in OPERATIONS:
        app.add_routes([web.route(each.method, each.path, partial(each.handle, context), name=each.handler.__name__)])
    app.add_routes(site.routes())
    return app
