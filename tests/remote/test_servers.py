"""Real servers on a cluster of two nodes."""

import os
import sys
import time
from pathlib import Path

import openai
import psutil
import pytest

from support.answers import assert_same_up_to_rounding, complete
from support.cluster import two_nodes
from support.models import GRANITE
from support.processes import wait_until
from support.servers import serve, user_environment
from vllm_hybrid_moe.bench.servers import running
from vllm_hybrid_moe.paths import cache_folder

pytestmark = pytest.mark.slow

EXAMPLE = str(Path(__file__).parents[2] / "examples/serve_cluster.sh")
SHORT = "--max-model-len", "512"


def test_granite_with_a_remote_unit_until_its_link_is_cut(granite_server, tmp_path):
    with two_nodes(cache_folder(), tmp_path) as nodes:
        nodes.start_head()
        nodes.start_far_node()
        environment = user_environment(RAY_ADDRESS=nodes.address)
        with serve(GRANITE, tmp_path, *SHORT, environment=environment, remote_units=1) as server:
            assert (
                f"Sending 0.45 GB to remote unit 0 at tcp://{nodes.far}" in server.log.read_text()
            )
            assert_same_up_to_rounding(server, granite_server)
            sizes = [psutil.Process(pid).memory_info() for pid in nodes.far_processes()]
            assert 0 < max(size.rss - size.shared for size in sizes) - 0.45e9 < 0.22e9

            nodes.set_link("down")
            start = time.monotonic()
            with pytest.raises(openai.InternalServerError):
                complete(server, max_tokens=8)
            print(f"The request failed after {time.monotonic() - start:.1f} s")
            wait_until(lambda: not server.is_healthy())
            assert "remote unit 0" in server.log.read_text().split("Restarting", 1)[1]


def test_the_cluster_example(granite_server, tmp_path, monkeypatch):
    (empty := tmp_path / "empty").mkdir()
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)  # left by an engine in this process
    with two_nodes(empty, tmp_path) as nodes:
        monkeypatch.setenv("RAY_PORT", str(nodes.port))
        nodes.start_head(EXAMPLE, "head", nodes.near)
        nodes.start_far_node(EXAMPLE, "join", nodes.far, nodes.near)
        command = [EXAMPLE, "serve", nodes.near, "2", *SHORT]
        with running(command, tmp_path / "server.log", user_environment()) as server:
            assert_same_up_to_rounding(server, granite_server)
            titles = [" ".join(psutil.Process(pid).cmdline()) for pid in nodes.far_processes()]
            assert any("UnitActor" in title for title in titles)
