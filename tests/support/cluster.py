"""A Ray cluster of two nodes, the second in network and mount namespaces of its own."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from support.servers import user_environment

RAY = str(Path(sys.executable).with_name("ray"))
SMALL = "--num-cpus=0", f"--object-store-memory={80 * 2**20}", "--disable-usage-stats", "--block"


def ip(*words, check=True):
    return subprocess.run(["ip", *words], check=check, capture_output=True, text=True)


class TwoNodes:
    """The far node sees an empty folder at `hidden`."""

    def __init__(self, hidden, logs):
        self._hidden, self._logs, self._started = hidden, logs, []
        number = os.getpid() % 250 + 1
        self.name = f"hmoe{os.getpid()}"
        # A range that is set aside for tests.
        self.near, self.far = f"198.18.{number}.1", f"198.18.{number}.2"
        self.port = 20000 + os.getpid() % 10000
        self.address = f"{self.near}:{self.port}"
        # A socket's path may not be long.
        self._folder = tempfile.mkdtemp(prefix="ray")

    def connect(self):
        near, far = self.name + "a", self.name + "b"
        ip("link", "add", near, "type", "veth", "peer", far, "netns", self.name)
        ip("address", "add", self.near + "/24", "dev", near)
        ip("-n", self.name, "address", "add", self.far + "/24", "dev", far)
        ip("-n", self.name, "link", "set", far, "up")
        ip("-n", self.name, "link", "set", "lo", "up")
        ip("-n", self.name, "route", "add", "default", "via", self.near)
        self.set_link("up")

    def set_link(self, state):
        ip("link", "set", self.name + "a", state)

    def _start(self, *command):
        log = self._logs / f"node{len(self._started)}.log"
        # An embedded Ray sets this to 0, which confines a node to its loopback address.
        environment = user_environment(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1")
        with log.open("w") as output:
            process = subprocess.Popen(
                [*command, *SMALL],
                stdout=output,
                stderr=output,
                env={**environment, "PYTHONUNBUFFERED": "1", "RAY_worker_niceness": "0"},
                cwd=self._logs,
                start_new_session=True,
            )
        self._started.append(process)
        while "Ray runtime started" not in log.read_text():
            assert process.poll() is None, log.read_text()
            time.sleep(0.2)

    def start_head(self, *command):
        plain = RAY, "start", "--head", f"--node-ip-address={self.near}", f"--port={self.port}"
        self._start(*command or plain, "--include-dashboard=false", f"--temp-dir={self._folder}")

    def start_far_node(self, *command):
        hide = 'mount -t tmpfs none "$0" && exec "$@"'
        plain = RAY, "start", f"--address={self.address}", f"--node-ip-address={self.far}"
        inside = "ip", "netns", "exec", self.name, "sh", "-c", hide, str(self._hidden)
        self._start(*inside, *command or plain)

    def far_processes(self):
        return [int(pid) for pid in ip("netns", "pids", self.name).stdout.split()]

    def lose_far_node(self):
        while processes := self.far_processes():
            for pid in processes:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.05)

    def close(self):
        self.lose_far_node()
        for process in self._started:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        ip("link", "delete", self.name + "a", check=False)
        ip("netns", "delete", self.name)
        shutil.rmtree(self._folder, ignore_errors=True)


@contextmanager
def two_nodes(hidden, logs):
    """Joined by a link. Ray is not started yet."""
    nodes = TwoNodes(hidden, logs)
    if not shutil.which("ip") or ip("netns", "add", nodes.name, check=False).returncode:
        pytest.skip("needs iproute2, and the right to make a network namespace")
    try:
        nodes.connect()
        yield nodes
    finally:
        nodes.close()
