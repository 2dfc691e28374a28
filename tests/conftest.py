import os

import pytest
import torch

from support.models import GRANITE
from support.servers import serve, user_environment

if not torch.cuda.is_available():
    # Triton reads this when it is imported.
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    """Tests leave the user's cache alone, unless HYBRID_MOE_CACHE names one."""
    os.environ.setdefault("HYBRID_MOE_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="module", autouse=True)
def latent_attention_restored():
    """A CPU engine turns it off for its process, which would mislead a later `plan` for a GPU."""
    yield
    if os.environ.pop("VLLM_MLA_DISABLE", None):
        from vllm_hybrid_moe.plugin.description.requests import kept_builder

        kept_builder.cache_clear()


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_MOE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def spawned_ranks(monkeypatch):
    """A forked rank hangs if it collects an earlier engine's gloo group, whose threads it lacks."""
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")


@pytest.fixture(scope="session")
def granite_server(tmp_path_factory, session_cache):
    """With no flag but the backend."""
    environment = user_environment(VLLM_LOG_STATS_INTERVAL="1")
    with serve(GRANITE, tmp_path_factory.mktemp("server"), environment=environment) as server:
        yield server
