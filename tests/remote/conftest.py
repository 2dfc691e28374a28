import pytest

from support.layers import random_layer
from vllm_hybrid_moe.pack.container import Origin
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pack.writer import write_pack


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    """Large enough that a shard travels in several pieces."""
    path = tmp_path_factory.mktemp("near") / "pack.gguf"
    layers = {index: random_layer(16, 600, 512, seed=index) for index in (0, 2)}
    write_pack(path, Origin("", "", ""), layers)
    return Pack(path)
