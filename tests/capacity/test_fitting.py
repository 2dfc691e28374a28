"""The check before serving, on the configuration that vLLM makes."""

import pytest

from support.models import tiny_model
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.plugin import fitting

# Of the tiny model at its full length: 2 layers of one head's keys and values.
KV_BYTES = 2048 * 2 * 128 * 2


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    tiny_model(folder := tmp_path_factory.mktemp("model"))
    return Checkpoint(folder)


def configured(checkpoint, **options):
    from vllm import EngineArgs

    options = {"max_model_len": 2048, "skip_tokenizer_init": True, **options}
    return EngineArgs(checkpoint.name, moe_backend="hybrid", **options).create_engine_config()


@pytest.fixture
def check(checkpoint):
    def run(room, **options):
        """On a GPU with so much room beside the dense weights."""
        gpus = [checkpoint.dense_bytes // 2 + room]
        fitting.check_gpu_fit(configured(checkpoint, **options), checkpoint, gpus)

    return run


@pytest.fixture
def warnings(monkeypatch):
    monkeypatch.setattr(fitting.logger, "warning", lambda *words: seen.append(words))
    return (seen := [])


def test_only_what_cannot_fit_is_refused(check, warnings):
    with pytest.raises(HybridMoEError, match=r"does not fit.* It would fit with"):
        check(KV_BYTES - 1024)
    check(2**33)
    assert not warnings
    check(KV_BYTES + 1024)
    assert len(warnings) == 1


@pytest.mark.parametrize("options", [{"max_model_len": 512}, {"max_model_len": -1}])
def test_a_shorter_context_is_let_through(check, options):
    check(KV_BYTES // 2, **options)
    with pytest.raises(HybridMoEError, match="dense weights"):
        check(-1024, **options)


def test_with_no_gpu_the_dense_layers_must_fit_the_ram(checkpoint):
    config, ram = configured(checkpoint), checkpoint.dense_bytes // 2 - 1024
    fitting.check_ram_fit(config, checkpoint, Settings(), ram)
    with pytest.raises(HybridMoEError, match="every expert on disk"):
        fitting.check_ram_fit(config, checkpoint, Settings(dense="source"), ram)
