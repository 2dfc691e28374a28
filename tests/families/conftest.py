from functools import cache
from types import SimpleNamespace

import pytest

from support.families import as_packed, build
from support.text import byte_tokenizer


@pytest.fixture(scope="session")
def family(tmp_path_factory, session_cache):
    """By name: a folder, its model, and the model with the pack's weights. Read only."""

    @cache
    def make(name):
        folder, source = tmp_path_factory.mktemp(name), build(name)
        source.save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        model = as_packed(folder, source)
        return SimpleNamespace(name=name, folder=folder, source=source, model=model)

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
