"""What stops vLLM before an engine starts."""

import json
import re

import pytest

from support.models import tiny_model
from vllm_hybrid_moe.errors import HybridMoEError


def start(model, settings=None, **options):
    from vllm import LLM

    config = {"hybrid_moe": settings or {}}
    LLM(str(model), moe_backend="hybrid", additional_config=config, **options)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


@pytest.fixture
def model(tmp_path, empty_cache):
    tiny_model(tmp_path / "model")
    return tmp_path / "model"


def converted(model, cache):
    from vllm import EngineArgs

    EngineArgs(str(model), moe_backend="hybrid").create_engine_config()
    return max(cache.glob("*.gguf"), key=lambda path: path.stat().st_mtime_ns)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"critcal": 2}, "no hybrid_moe setting 'critcal'. Did you mean 'critical'"),
        ({"critical": 3}, "has 2 experts. Use 0 to 2"),
        ({"pool": "local", "units": 2}, "has one unit"),
    ],
)
def test_bad_settings(model, settings, message):
    with pytest.raises(HybridMoEError, match=message):
        start(model, settings)


def test_a_model_with_no_experts(tmp_path):
    tiny_model(tmp_path, "llama")
    with pytest.raises(HybridMoEError, match="has no experts"):
        start(tmp_path)


def test_an_unsupported_activation(model):
    edit_config(model, hidden_act="quick_gelu")
    with pytest.raises(HybridMoEError, match="the activation 'quick_gelu'"):
        start(model)


def test_an_unsupported_checkpoint_type(model):
    (model / "model.safetensors").rename(model / "pytorch_model.bin")
    with pytest.raises(HybridMoEError, match=r"no \.safetensors file"):
        start(model)


def test_an_unsupported_quantisation(model):
    edit_config(
        model,
        quantization_config={
            "quant_method": "modelopt",
            "quant_algo": "INT8_PB_WO",
            "group_size": 128,
        },
    )
    with pytest.raises(
        HybridMoEError, match="quantised with ModelOpt's INT8_PB_WO, which is not supported"
    ):
        start(model)


def test_a_truncated_pack(model, empty_cache):
    pack = converted(model, empty_cache)
    pack.write_bytes(pack.read_bytes()[:-9000])
    with pytest.raises(HybridMoEError, match=re.escape(f"{pack} is damaged: it is truncated")):
        start(model)


def test_a_pack_of_another_model(model, empty_cache, tmp_path):
    tiny_model(other := tmp_path / "other", seed=1)
    converted(other, empty_cache).rename(model / "experts.gguf")
    with pytest.raises(HybridMoEError, match="made from another model"):
        start(model)
