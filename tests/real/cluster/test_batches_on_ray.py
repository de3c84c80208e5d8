"""`--by` where only a node of the cluster has the key, and can reach the provider."""

import sys
from contextlib import ExitStack

import pytest

from support.batch_api import BatchApi, with_times
from support.dialects import Say
from support.documents import has, image
from support.ray_cluster import ADDRESS, LEASE_MS
from support.servers import eventually, listening

pytestmark = pytest.mark.timeout(400)


def test_node_sends_a_batch_and_collects_it_after_its_leader_was_killed(deployment, configure, scheduler, ray_cluster):
    ray_cluster.start()
    (deployment.home / ".ray").mkdir()
    (deployment.home / ".ray/auth_token").write_text(ray_cluster.token)
    (state := ray_cluster.home("a") / ".local/state/tickwork").mkdir(parents=True, exist_ok=True)
    (state / "secrets.env").write_text("MODEL_KEY=sk-the-nodes-key-0123456789\n")
    serve = [*with_times(sys.executable, DOUBT_MS=300), "serve", "--port", "0"]

    def serving():
        return listening(serve, deployment.home / "serve.log", "/health", env=deployment.env, cwd=deployment.home)

    with ExitStack() as stack:
        with ray_cluster.on_network_of("a"):
            api = stack.enter_context(BatchApi())
        workers = {"rayAddress": ADDRESS, "resources": {"on-a": 1}, "count": 1, "leaseMs": LEASE_MS}
        configure(agents={"default": api.agent("openai")}, workers=workers)
        with serving() as (leader, _):
            killed = api.at("after create", lambda _: leader.kill())
            scheduler.create_many(({"userMessage": f"row {n}", "allow": [], "by": "6h"} for n in range(20)), group="g")
            eventually(killed.is_set, "the batch to be created")
        with serving():
            eventually(lambda: scheduler.counts().get("completed") == 20 and not api.files, "the batch to be collected")
    assert [each.result for each in scheduler.results("g")] == [f"re: row {n}" for n in range(20)]
    assert [each.batched for each in api.ledger] == [True] * 20


def test_nodes_file_is_stored_by_the_leader_and_comes_back_for_a_batch(deployment, configure, scheduler, ray_cluster):
    ray_cluster.start()
    (deployment.home / ".ray").mkdir()
    (deployment.home / ".ray/auth_token").write_text(ray_cluster.token)
    (state := ray_cluster.home("a") / ".local/state/tickwork").mkdir(parents=True, exist_ok=True)
    (state / "secrets.env").write_text("MODEL_KEY=sk-the-nodes-key-0123456789\n")
    (ray_cluster.home("a") / "scan.png").write_bytes(scan := image() + bytes(3_000_000))
    with ExitStack() as stack:
        with ray_cluster.on_network_of("a"):
            api = stack.enter_context(BatchApi(lambda request: Say("seen" if has(request, scan) else "lacking")))
        workers = {"rayAddress": ADDRESS, "resources": {"on-a": 1}, "count": 1, "leaseMs": LEASE_MS}
        configure(agents={"default": api.agent("openai")}, workers=workers)
        stack.enter_context(deployment.serving())
        task = scheduler.create({"userMessage": "Read.", "attach": [str(ray_cluster.own / "scan.png")], "by": "6h"})
        eventually(lambda: scheduler.get(task.id).completed_at, "the task to end")
    assert (scheduler.get(task.id).result, [each.batched for each in api.ledger]) == ("seen", [True])
    assert scheduler.state.store.column("SELECT data FROM contents") == [scan]
