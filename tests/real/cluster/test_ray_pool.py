"""The pool on a real Ray cluster: the suite that the local pool passes too, and what only a cluster can do to it."""

import os
import signal
import time

import psutil
import pytest

from support.pool_suite import Driver, PoolSuite
from support.ray_cluster import ADDRESS, LEASE_MS
from support.servers import eventually
from support.worker_process import is_alive
from tickwork.workers.pool.cluster import link
from tickwork.workers.pool.cluster.link import Cluster

pytestmark = pytest.mark.timeout(300)
# No wait in these tests is this long, so one that passes with it has not waited for the lease.
ENDLESS_MS = 3_600_000


@pytest.fixture
def python_path(ray_cluster):
    return ray_cluster.root / "python"


@pytest.fixture
def cluster(ray_cluster, monkeypatch):
    ray_cluster.start()
    monkeypatch.setenv("RAY_AUTH_TOKEN", ray_cluster.token)
    return Cluster(ADDRESS, {"CPU": 1}, ENDLESS_MS)


def on_b(**resources):
    return Cluster(ADDRESS, {"on-b": 1, **resources}, LEASE_MS)


class TestRayPool(PoolSuite):
    def test_killed_actor_takes_its_turns_along_and_the_node_confirms_that(self, driver):
        turn = driver.hang(1)
        psutil.Process(turn.pid).parent().kill()
        assert driver.died(turn).reason == "exited"

    def test_node_without_tickwork_is_named_as_the_cause_and_used_once_mended(self, driver, python_path):
        driver.resize(beat_ms=20)
        breaker = python_path / "sitecustomize.py"
        breaker.write_text("import sys; sys.modules['tickwork'] = None")
        try:
            problem = driver.until(lambda: "cannot start" in (driver.pool.problem or "") and driver.pool.problem)
        finally:
            breaker.unlink()
        assert "No module named 'tickwork" in problem
        driver.run(1)
        assert driver.pool.problem is None

    def test_busy_pool_asks_again_for_a_worker_that_failed_to_start(self, driver, python_path):
        driver.resize(beat_ms=20)
        driver.hang(1)
        breaker = python_path / "sitecustomize.py"
        breaker.write_text(
            "import os, sys\nif '--multiprocessing-fork' in sys.orig_argv: os.unlink(__file__); os._exit(3)"
        )
        driver.hang(2)
        driver.until(lambda: driver.pool.send({}) or driver.workers() == 2)
        assert not breaker.exists()


@pytest.mark.usefixtures("cluster")
class TestLease:
    def test_frozen_actor_cannot_keep_its_turns_alive(self, tmp_path):
        with Driver(tmp_path, on_b()) as driver:
            turn = driver.hang(1, "setsid env -i sleep 600")
            # Silence that comes from the way to a worker is not the turn's fault.
            driver.resize(beat_ms=20, stale_s=1)
            psutil.Process(turn.pid).parent().suspend()
            assert driver.died(turn).reason == "lost"

    def test_killed_raylet_takes_the_turns_of_its_node_along(self, tmp_path, ray_cluster):
        with Driver(tmp_path, on_b()) as driver:
            turn = driver.hang(1)
            (raylet,) = ray_cluster.processes("b", "raylet")
            raylet.kill()
            died = driver.died(turn)
        ray_cluster.kill("b")
        assert (died.reason, died.message) == ("lost", "The scheduler lost touch with the worker on node-b.")

    def test_turn_outlives_its_lease_while_that_is_renewed_and_no_longer(self, tmp_path):
        with Driver(tmp_path, on_b()) as driver:
            turn = driver.hang(1)
            expiry = time.monotonic() + LEASE_MS / 1000
            driver.until(lambda: time.monotonic() > expiry)
            assert is_alive(turn.child)
            (gateway,) = [each for each in psutil.Process().children() if "gateway" in " ".join(each.cmdline())]
            os.kill(gateway.pid, signal.SIGSTOP)
            eventually(lambda: not is_alive(turn.child), "the node to end the turn by itself")
            assert driver.died(turn).reason == "lost"
            driver.run(1)


@pytest.mark.usefixtures("cluster")
class TestResources:
    def test_cluster_with_room_for_one_worker_runs_everything_on_that(self, tmp_path):
        with Driver(tmp_path, on_b(CPU=2)) as driver:
            busy = driver.hang(1)
            assert {driver.run(session).worker for session in range(2, 10)} == {busy.worker}
            assert driver.run(10, isolated=True).worker != busy.worker
            assert driver.pool.problem is None

    def test_resources_that_are_taken_or_missing_are_named_and_new_settings_take_effect(self, tmp_path, monkeypatch):
        monkeypatch.setattr(link, "_PATIENCE_S", 1)
        with Driver(tmp_path, on_b(CPU=2)) as holder, Driver(tmp_path, on_b(CPU=2)) as driver:
            holder.run(1)
            driver.until(lambda: "are free" in (driver.pool.problem or ""))
            driver.resize(cluster=on_b(GPU=1))
            driver.until(
                lambda: 'no live node with workers.resources ({"on-b":1,"GPU":1})' in (driver.pool.problem or "")
            )
            assert driver.pool.room(isolated=False) == driver.pool.room(isolated=True) == 0
            driver.resize(cluster=None)
            assert psutil.Process(driver.run(1).pid).ppid() == os.getpid()

    def test_wrong_token_is_named_as_the_cause_and_not_quoted(self, tmp_path, monkeypatch):
        monkeypatch.setenv("RAY_AUTH_TOKEN", "not-the-right-one")
        with Driver(tmp_path, on_b()) as driver:
            problem = driver.until(lambda: "joined" in (driver.pool.problem or "") and driver.pool.problem)
        assert "token" in problem
        assert "not-the-right-one" not in problem
