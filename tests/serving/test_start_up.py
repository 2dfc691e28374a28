"""What stops vLLM before an engine starts, and what the plugin leaves alone."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from support.models import tiny_model
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.plugin import patching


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


def test_a_flag_that_cannot_work(model):
    with pytest.raises(HybridMoEError, match="does not work with --load-format dummy"):
        start(model, load_format="dummy")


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
        quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
    )
    with pytest.raises(HybridMoEError, match="quantised with 'modelopt', which is not supported"):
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


def test_another_version_of_vllm_stops_only_those_who_ask_for_hybrid(monkeypatch):
    from vllm.config import KernelConfig
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    monkeypatch.setattr(patching, "version", lambda _: "0.36.1")
    assert KernelConfig(moe_backend="triton").moe_backend == "triton"
    with pytest.raises(HybridMoEError, match=r"works with vLLM 0\.35\.x, and this is 0\.36\.1"):
        KernelConfig(moe_backend="hybrid")


def test_other_backends_keep_vllms_method_beside_a_hybrid_engine():
    from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    from vllm_hybrid_moe.plugin.loading import install

    class Theirs(FusedMoEMethodBase):
        create_weights = get_fused_moe_quant_config = None

    install()
    config = SimpleNamespace(moe_backend="auto")
    quantisation = SimpleNamespace(
        get_quant_method=lambda *_, **__: Theirs(config), online_quantization_config=None
    )
    layer = SimpleNamespace(moe_config=config)
    assert type(RoutedExperts._get_quant_method(layer, "experts", quantisation, config)) is Theirs


@pytest.mark.slow
def test_registering_touches_neither_the_moe_layer_nor_our_runtime():
    program = """
import sys
from vllm.plugins import load_general_plugins
load_general_plugins()
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
assert not hasattr(RoutedExperts._get_quant_method, "__wrapped__")
assert "vllm_hybrid_moe.plugin" in sys.modules
assert "vllm_hybrid_moe.moe.experts" not in sys.modules
"""
    subprocess.run([sys.executable, "-P", "-c", program], check=True)
