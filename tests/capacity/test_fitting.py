"""The check before serving, on the configuration that vLLM makes."""

import pytest

from support.models import tiny_model
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.plugin import fitting
from vllm_hybrid_moe.plugin.cards import Card

GIB = 2**30


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    tiny_model(folder := tmp_path_factory.mktemp("model"))
    return Checkpoint(folder)


def configured(checkpoint, **options):
    from vllm import EngineArgs

    options = {"max_model_len": 2048, "skip_tokenizer_init": True, **options}
    return EngineArgs(checkpoint.name, moe_backend="hybrid", **options).create_engine_config()


def test_only_what_cannot_fit_is_refused(checkpoint, monkeypatch):
    config, warnings = configured(checkpoint), []
    monkeypatch.setattr(fitting.logger, "warning", lambda *words: warnings.append(words))

    def check(free, total=8 * GIB):
        fitting.check_gpu_fit(config, fitting.described(config), [Card(total, free)])

    check(3 * GIB)
    assert not warnings
    check(2 * GIB)
    assert len(warnings) == 1
    with pytest.raises(HybridMoEError, match=r"does not fit.* It would fit with.*nvidia-smi"):
        check(GIB)
    with pytest.raises(HybridMoEError, match=r"It would fit with a GPU with 3 GiB free\.$"):
        check(GIB, total=GIB)


def test_with_no_gpu_the_dense_layers_must_fit_the_ram(checkpoint):
    config, ram = configured(checkpoint), checkpoint.dense_bytes // 2 - 1024
    model = fitting.described(config)
    fitting.check_ram_fit(config, model, Settings(), ram)
    with pytest.raises(HybridMoEError, match="every expert on disk"):
        fitting.check_ram_fit(config, model, Settings(dense="source"), ram)
