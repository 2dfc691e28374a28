"""The patches and overrides against the installed vLLM, and against one that has moved."""

import inspect
import json
import subprocess
import sys
from importlib import import_module
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest

from support.models import tiny_model
from support.servers import user_environment
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.plugin import patching
from vllm_hybrid_moe.plugin.patches import PATCHES

PLUGIN_PATCHES = {target: ours for table in PATCHES.values() for target, ours in table.items()}


def named_parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(p.name, p.default) for p in found if p.kind is p.POSITIONAL_OR_KEYWORD]


def test_at_most_eight_patches_remain():
    assert len(PLUGIN_PATCHES) <= 8


@pytest.mark.parametrize("target", PLUGIN_PATCHES)
def test_a_patch_has_vllms_signature(target):
    theirs = named_parameters(resolve_name(target))
    _, *ours = named_parameters(PLUGIN_PATCHES[target])
    first = 1 if theirs[0][0] == "self" else 0
    passes_all_on = inspect.getfullargspec(PLUGIN_PATCHES[target]).varargs
    assert ours[first:] == ([] if passes_all_on else theirs[first:])


def test_the_no_gpu_engines_patches_fit_and_those_for_loading_are_undone():
    from vllm_hybrid_moe.cpu_engine.patches import PATCHES

    patching.apply(PATCHES["worker"])
    assert {target: resolve_name(target) for target in PATCHES["worker"]} == PATCHES["worker"]
    theirs = {target: resolve_name(target) for target in PATCHES["loading"]}
    with patching.applied(PATCHES["loading"], None):
        assert all(resolve_name(target) is not theirs[target] for target in theirs)
    assert all(resolve_name(target) is theirs[target] for target in theirs)


def test_every_override_has_vllms_signature():
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    from vllm_hybrid_moe.plugin.runner import extend_runner

    for module in "plugin.worker", "plugin.method", "cpu_engine.worker", "cpu_engine.attention":
        import_module(f"vllm_hybrid_moe.{module}")
    assert hasattr(extend_runner(object.__new__(GPUModelRunner)), "on_padding")


def test_an_override_that_would_not_run_is_refused():
    from vllm.v1.worker.gpu_worker import Worker

    with pytest.raises(HybridMoEError, match=r"Worker\.run_model is gone\. Install vllm=="):
        patching.overriding()(type("Ours", (Worker,), {"run_model": lambda self: None}))
    with pytest.raises(HybridMoEError, match=r"takes \(self, scheduler_output\), not \(self\)"):
        patching.overriding()(type("Ours", (Worker,), {"execute_model": lambda self: None}))


@pytest.mark.parametrize(
    "theirs",
    [
        lambda self, *, usage_context=None, headless=False: None,
        lambda self, usage_context=None, headless=True: None,
        lambda self, usage_context=None, headless=False, **others: None,
        lambda self, *args, **kwargs: None,
    ],
    ids=["keywords only", "another default", "more keywords", "anything"],
)
def test_a_patch_that_would_change_others_calls_is_not_applied(monkeypatch, theirs):
    args = type("Args", (), {"create": theirs})
    monkeypatch.setitem(sys.modules, "moved", SimpleNamespace(Args=args))
    ours = PLUGIN_PATCHES["vllm.engine.arg_utils:EngineArgs.create_engine_config"]
    with pytest.raises(HybridMoEError, match=r"Args\.create takes \(self, "):
        patching.apply({"moved:Args.create": ours})
    assert args.create is theirs


def test_a_module_that_is_gone_is_refused(monkeypatch):
    monkeypatch.delitem(sys.modules, "vllm_hybrid_moe.plugin.worker", raising=False)
    monkeypatch.setitem(sys.modules, "vllm.v1.outputs", None)
    with pytest.raises(HybridMoEError, match=r"does not fit this vLLM.*vllm\.v1\.outputs"):
        getattr(import_module("vllm_hybrid_moe.plugin.worker_cls"), "any/Worker")
    with pytest.raises(HybridMoEError, match=r"vllm\.gone:function is gone"):
        patching.apply({"vllm.gone:function": print})


@pytest.mark.parametrize("installed", ["0.34.1", "0.37.0", "0.350.0"])
def test_another_version_stops_only_those_who_ask_for_hybrid(monkeypatch, installed):
    from vllm.config import KernelConfig
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    monkeypatch.setattr(patching, "version", lambda _: installed)
    assert KernelConfig(moe_backend="triton").moe_backend == "triton"
    with pytest.raises(HybridMoEError, match=f"0.35.x and 0.36.x, and this is {installed}"):
        KernelConfig(moe_backend="hybrid")


def test_other_backends_keep_vllms_method_beside_a_hybrid_engine():
    from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    class Theirs(FusedMoEMethodBase):
        create_weights = get_fused_moe_quant_config = None

    patching.apply(PATCHES["worker"])
    config = SimpleNamespace(moe_backend="auto")
    quantisation = SimpleNamespace(
        get_quant_method=lambda *_, **__: Theirs(config), online_quantization_config=None
    )
    layer = SimpleNamespace(moe_config=config)
    assert type(RoutedExperts._get_quant_method(layer, "experts", quantisation, config)) is Theirs


@pytest.mark.parametrize(("backend", "tokens"), [("auto", 65536), ("hybrid", 2048)])
def test_only_a_hybrid_engine_expands_less_latent_context(backend, tokens):
    from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder

    patching.apply(PATCHES["worker"])
    config = SimpleNamespace(
        moe_backend=backend,
        model_config=SimpleNamespace(max_model_len=32768),
        scheduler_config=SimpleNamespace(max_num_seqs=32, max_num_batched_tokens=8192),
        cache_config=SimpleNamespace(block_size=16),
        parallel_config=SimpleNamespace(decode_context_parallel_size=1),
    )
    builder = object.__new__(MLACommonMetadataBuilder)
    assert builder.determine_chunked_prefill_workspace_size(config) == tokens


# Rewrites one of vLLM's modules as it is imported, and so before the plugin loads.
MOVED_VLLM = """
import json, sys
from importlib.machinery import SourceFileLoader

module, old, new, dense, moe, report = sys.argv[1:]
get_code = SourceFileLoader.get_code

def rewritten(loader, name):
    if name != module:
        return get_code(loader, name)
    assert old in (source := loader.get_source(name))
    return loader.source_to_code(source.replace(old, new), loader.path)

SourceFileLoader.get_code = rewritten
from vllm import LLM, SamplingParams

options = {"skip_tokenizer_init": True, "max_model_len": 64}
greedy = SamplingParams(temperature=0, max_tokens=1)
(answer,) = LLM(dense, **options).generate({"prompt_token_ids": [5, 77, 301]}, greedy)
outcome = {"tokens": list(answer.outputs[0].token_ids), "modules": list(sys.modules)}
try:
    LLM(moe, moe_backend="hybrid", **options)
except Exception as error:
    outcome["refusal"] = f"{type(error).__name__}: {error}"
json.dump(outcome, open(report, "w"))
"""
START_EXECUTOR = "vllm_config: VllmConfig,\n    ) -> None:\n        self.vllm_config"


@pytest.mark.parametrize(
    ("module", "old", "new", "cause"),
    [
        pytest.param(
            "vllm.v1.executor.abstract",
            START_EXECUTOR,
            START_EXECUTOR.replace(",", ", added=None,"),
            "Executor.__init__ takes (self, vllm_config, added=None)",
            id="another signature",
        ),
        pytest.param(
            "vllm.model_executor.layers.fused_moe.routed_experts",
            "_get_quant_method",
            "_choose_method",
            "_get_quant_method is gone",
            id="renamed in the worker",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_vllm_that_has_moved_refuses_only_hybrid(tmp_path, module, old, new, cause):
    import torch

    dense = tiny_model(tmp_path / "dense", "llama")
    tiny_model(tmp_path / "moe")
    paths = [tmp_path / name for name in ("dense", "moe", "report")]
    done = subprocess.run(
        [sys.executable, "-Pc", MOVED_VLLM, module, old, new, *paths],
        env=user_environment(VLLM_ENABLE_V1_MULTIPROCESSING="0"),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    outcome = json.loads(paths[-1].read_text())
    assert outcome["tokens"] == [dense(torch.tensor([[5, 77, 301]])).logits[0, -1].argmax()]
    assert "vllm_hybrid_moe.plugin.worker" not in outcome["modules"]
    assert outcome["refusal"].startswith("HybridMoEError: vllm-hybrid-moe does not fit this vLLM")
    assert cause in outcome["refusal"] and "Install vllm==" in outcome["refusal"]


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
