from functools import cache
from types import SimpleNamespace

import pytest

from support.families import PRECISE, build, with_weights_from
from support.text import byte_tokenizer
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.pack.checkpoint import Checkpoint
from vllm_hybrid_moe.pack.store import open_pack


@pytest.fixture(scope="session")
def family(tmp_path_factory, session_cache):
    """By name: a folder, its model, its pack, and the model with the pack's weights. Read only."""

    @cache
    def make(name):
        folder, source = tmp_path_factory.mktemp(name), build(name)
        source.save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        pack = open_pack(Checkpoint(folder), Settings.parse(PRECISE))
        model = with_weights_from(pack, source)
        return SimpleNamespace(name=name, folder=folder, source=source, pack=pack, model=model)

    return make


@pytest.fixture
def in_process(monkeypatch):
    """vLLM is imported once, not again for each engine and each architecture."""
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.model_executor.models import registry

    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    monkeypatch.setattr(registry, "_run_in_subprocess", lambda function: function())
    yield
    cleanup_dist_env_and_memory()
