"""Granite through `vllm serve`, with most of its experts on disk."""

import os
import shutil
from pathlib import Path

import openai
import psutil
import pytest

from support.disks import cache_resident_bytes, page_cache_bytes
from support.models import GRANITE
from support.servers import client_of, serve, user_environment
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.pack.store import open_pack

pytestmark = pytest.mark.slow

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Egypt": "Cairo"}


def capital_of(server, country):
    question = {"role": "user", "content": f"What is the capital of {country}?"}
    reply = client_of(server).chat.completions.create(
        model=GRANITE, messages=[question], temperature=0, max_tokens=12
    )
    return reply.choices[0].message.content


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    """What a first start that must stream converts. In the shared cache, others would serve it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HYBRID_MOE_CACHE", str(tmp_path_factory.mktemp("tiles")))
        pack = open_pack(Checkpoint(GRANITE), Settings.parse({"host_budget": "50%"}))
    assert pack.origin.recipe == "3+2"
    return pack


@pytest.fixture(scope="module")
def rows():
    """Streamed only where the cache has it already."""
    return open_pack(Checkpoint(GRANITE), Settings.parse({"recipe": "6bit"}))


@pytest.mark.parametrize(
    ("kind", "percent"), [("tiles", 10), ("tiles", 30), ("tiles", 50), ("rows", 30), ("rows", 100)]
)
def test_right_answers_within_the_budget_until_the_pack_is_truncated(
    request, kind, percent, tmp_path
):
    pack = request.getfixturevalue(kind)
    path, budget = Path(shutil.copy(pack.path, tmp_path)), pack.nbytes * percent / 100
    environment = user_environment(HYBRID_MOE_CACHE=str(tmp_path))
    with serve(GRANITE, tmp_path, environment=environment, host_budget=f"{percent}%") as server:
        assert f"Hybrid MoE: recipe {pack.origin.recipe}," in server.log.read_text()
        processes = [parent := psutil.Process(server.process.pid), *parent.children(recursive=True)]
        for country, capital in CAPITALS.items():
            assert capital in capital_of(server, country)
            if percent < 100:
                held = sum(cache_resident_bytes(process.pid) for process in processes)
                print(f"budget {budget:.0f}, held {held}, page cache {page_cache_bytes(path)}")
                assert 0.9 * budget < held + page_cache_bytes(path) <= budget

        os.truncate(path, 2**20)
        with pytest.raises(openai.APIError):
            capital_of(server, "Italy")
        server.process.wait(120)
    assert "The pack was truncated, overwritten or damaged" in server.log.read_text()
