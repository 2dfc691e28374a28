"""`hybrid-moe plan` against a running server."""

from collections import defaultdict

import psutil
import pytest

from support.models import GRANITE
from support.servers import client_of, serve


def resident_bytes(pid):
    """Of a process and its children. A file that several of them map counts once."""
    private, files, root = 0, defaultdict(int), psutil.Process(pid)
    for process in (root, *root.children(recursive=True)):
        for mapping in process.memory_maps():
            private += mapping.anonymous
            files[mapping.path] = max(files[mapping.path], mapping.rss - mapping.anonymous)
    return private + sum(files.values())


@pytest.mark.slow
def test_granites_resident_memory_is_within_fifteen_percent(plan, tmp_path):
    with serve(GRANITE, tmp_path) as server:
        client_of(server).completions.create(model=GRANITE, prompt="Once " * 200, max_tokens=16)
        resident = resident_bytes(server.process.pid)
    planned = sum(plan(GRANITE, gpu_memory=0)["ram"].values())
    print(f"planned {planned:,}, resident {resident:,}")
    assert planned == pytest.approx(resident, rel=0.15)
