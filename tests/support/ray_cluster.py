"""A real Ray cluster on one machine. Each node has a network namespace, and none has a route out. It needs root."""

import ctypes
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from .servers import eventually

HOSTS = {"head": "10.77.0.1", "a": "10.77.0.2", "b": "10.77.0.3"}
# Ray refuses a head whose address any process of the machine uses, even in another namespace, as a parallel test does.
_PORT = 6379 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
ADDRESS = f"{HOSTS['head']}:{_PORT}"
LEASE_MS = 8000
_CLONE_NEWNET = 0x40000000


def _ip(arguments):
    path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])
    command = [shutil.which("ip", path=path), *arguments.split()]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot enter the network namespace")


class RayCluster:
    """Within `with`, the calling thread and all that it starts are on the head's network. No node is started yet.

    Each node sees a directory of its own at `own`, which is empty for the caller.
    """

    def __init__(self, cpus=2):
        self.token = secrets.token_hex(32)
        self._cpus = cpus
        self._name = f"tickwork-{secrets.token_hex(4)}"
        self._made = []
        self._nodes = {}

    def __enter__(self):
        # Ray's sockets go here, and their paths must be short.
        self.root = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))
        self.own = self.root / "own"
        self.own.mkdir()
        (self.root / "python").mkdir()
        self._outside = Path("/proc/thread-self/ns/net").open()
        try:
            self._wire()
            with Path("/run/netns", self._namespace("head")).open() as head:
                _enter(head)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for node in self._made:
            self._kill(lambda node=node: self.pids(node))
        for process in self._nodes.values():
            process.wait()
        with self._outside:
            _enter(self._outside)
        for node in self._made:
            _ip(f"netns delete {self._namespace(node)}")
        shutil.rmtree(self.root)

    def home(self, node):
        """What the node sees at `own`."""
        return self.root / node

    def start(self):
        """Start the nodes that are not running. The head has no CPU, so it gets no worker."""
        # One at a time, since two that share a /tmp could choose the same name for a socket.
        for node in HOSTS:
            if node not in self._nodes:
                self._launch(node)
                eventually(lambda node=node: self._is_up(node), f"Ray to start on {node}")

    def kill(self, node):
        """Every process of the node dies at once. On the head, what the caller started is spared."""
        if node == "head":
            self._kill(lambda: [each.pid for each in self.processes(node) if _variable(each, "NODE") == node])
        else:
            self._kill(lambda: self.pids(node))
        if process := self._nodes.pop(node, None):
            process.wait()

    @contextmanager
    def cut_off(self, node):
        """The node runs on, and its packets vanish."""
        _ip(f"-n {self._namespace('head')} link set to-{node} nomaster")
        try:
            yield
        finally:
            _ip(f"-n {self._namespace('head')} link set to-{node} master switch")

    @contextmanager
    def on_network_of(self, node):
        """A server that starts within the block listens on the node's own loopback."""
        with Path("/proc/thread-self/ns/net").open() as here, Path("/run/netns", self._namespace(node)).open() as there:
            _enter(there)
            try:
                yield
            finally:
                _enter(here)

    def pids(self, node):
        # The list includes the `ip` that made it.
        listed = map(int, _ip(f"netns pids {self._namespace(node)}").split())
        return [pid for pid in listed if pid != os.getpid() and psutil.pid_exists(pid)]

    def processes(self, node, name=""):
        found = []
        for pid in self.pids(node):
            with suppress(psutil.Error):
                if (process := psutil.Process(pid)).name().startswith(name):
                    found.append(process)
        return found

    def _namespace(self, node):
        return f"{self._name}-{node}"

    def _wire(self):
        head = self._namespace("head")
        for node, host in HOSTS.items():
            here = self._namespace(node)
            _ip(f"netns add {here}")
            self._made.append(node)
            self.home(node).mkdir()
            device = "switch" if node == "head" else "eth0"
            if node == "head":
                _ip(f"-n {head} link add switch address 02:00:00:00:00:01 type bridge")
            else:
                _ip(f"-n {head} link add to-{node} type veth peer name eth0 netns {here}")
                _ip(f"-n {head} link set to-{node} master switch up")
            _ip(f"-n {here} address add {host}/24 dev {device}")
            _ip(f"-n {here} link set {device} up")
            _ip(f"-n {here} link set lo up")
            assert not _ip(f"-n {here} route show default")

    def _launch(self, node):
        ray = [Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats"]
        ray += [f"--node-ip-address={HOSTS[node]}", f"--object-store-memory={80 << 20}"]
        # Tickwork uses neither the process that forwards logs nor the autoscaler, and both are costly to start.
        ray += ["--include-log-monitor=false", "--no-monitor"]
        if node == "head":
            ray += ["--head", f"--port={_PORT}", "--num-cpus=0", "--include-dashboard=false", f"--temp-dir={self.root}"]
        else:
            ray += [f"--address={ADDRESS}", f"--num-cpus={self._cpus}", f'--resources={{"on-{node}": 100}}']
        apart = 'hostname "node-$NODE" && mount --bind "$1" "$HOME" && shift && exec "$@"'
        command = ["nsenter", f"--net=/run/netns/{self._namespace(node)}", "unshare", "--uts", "--mount"]
        env = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.own),
            "NODE": node,
            "PYTHONPATH": str(self.root / "python"),
            "PYTHONUNBUFFERED": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",
            "RAY_enable_worker_prestart": "0",
        }
        with (self.root / f"{node}.log").open("wb") as log:
            self._nodes[node] = subprocess.Popen(
                [*command, "sh", "-c", apart, "sh", self.home(node), *ray],
                env=env,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _is_up(self, node):
        log = (self.root / f"{node}.log").read_text()
        assert self._nodes[node].poll() is None, log
        return "Ray runtime started" in log

    def _kill(self, find):
        def none_left():
            pids = find()
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for pid in pids:
                    with suppress(ProcessLookupError):
                        os.kill(pid, number)
            return not pids

        eventually(none_left, "the node's processes to die")


def _variable(process, name):
    with suppress(psutil.Error):
        return process.environ().get(name)
    return None
