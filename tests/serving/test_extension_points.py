"""Our worker and loader, beside what a user has chosen."""

from importlib.metadata import version

import pytest
import torch

from support.engines import PROMPTS, engine, tokens
from support.models import tiny_model
from vllm_hybrid_moe.errors import HybridMoEError

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="the platform yields to a GPU"),
]


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tiny_model(folder := tmp_path_factory.mktemp("model"))
    return folder


def test_a_users_worker_runner_and_extension_are_honoured(model):
    own = {"worker_cls": "OwnWorker", "worker_extension_cls": "Extension"}
    with engine(model, **{key: f"support.workers.{name}" for key, name in own.items()}) as llm:
        tokens(llm, PROMPTS[2:], max_tokens=5)
        assert llm.collective_rpc("steps") == [5]
        (reading,) = llm.collective_rpc("hybrid_moe_reading")
    routing = reading["routing"]
    assert routing["prefill_tokens"] == len(PROMPTS[2]) * routing["layers"]


def test_a_worker_of_another_kind_is_refused(model):
    with (
        pytest.raises(HybridMoEError, match="cannot extend the worker class WorkerBase"),
        engine(model, worker_cls="vllm.v1.worker.worker_base.WorkerBase"),
    ):
        pass


def test_each_way_of_asking_gives_the_same_tokens_and_spares_other_engines(model, tmp_path):
    from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader_cls

    answers = []
    by_kernel_config = {"moe_backend": "auto", "kernel_config": {"moe_backend": "hybrid"}}
    for options in {}, {"load_format": "hf"}, {"load_format": "safetensors"}, by_kernel_config:
        with engine(model, **options) as llm:
            assert llm.apply_model(lambda model: hasattr(model, "hybrid_moe")) == [True]
            answers.append(tokens(llm))
    assert answers == answers[:1] * 4
    tiny_model(tmp_path, "llama")
    with engine(tmp_path, moe_backend="auto") as llm:
        (worker,) = llm.collective_rpc(lambda worker: worker)
        assert not hasattr(worker, "hybrid_moe_reading")
        assert get_model_loader_cls(worker.load_config) is DefaultModelLoader


@pytest.mark.skipif(version("vllm").startswith("0.35."), reason="the flag came with vLLM 0.36")
def test_the_checkpoints_pages_are_released_on_request(model, monkeypatch):
    from vllm.model_executor.model_loader import weight_utils

    released = []
    monkeypatch.setattr(weight_utils, "_release_page_cache", lambda f: released.extend(f) or 0)
    with engine(model, release_weight_page_cache=True):
        assert released == [str(model / "model.safetensors")]
