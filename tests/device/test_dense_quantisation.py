"""vLLM's own quantisation of the dense layers, beside this backend's experts."""

import pytest
import torch

from support.engines import engine, generate, mean_error
from support.families import PRECISE, as_packed, build
from support.models import tiny_model
from support.pretended_gpu import reports, started
from vllm_hybrid_moe.checkpoint.reader import Checkpoint

pytestmark = pytest.mark.slow

FP8 = "Fp8PerTensorOnlineLinearMethod"
OVER_A_CHECKPOINT = {"quantization_config": {"linear": "fp8_per_tensor"}}
# By name: the checkpoint, further arguments, the attention's method and its bits, and the recipe.
CASES = {
    "online": ("mixtral", {"quantization": "fp8_per_tensor"}, FP8, 8, "6bit"),
    "online, old name": ("mixtral", {"quantization": "fp8"}, FP8, 8, "6bit"),
    "fp8": ("fp8-block", {}, "Fp8LinearMethod", 8, "6bit"),
    "gptq": ("gptq", {}, "AutoGPTQLinearMethod", 4, "exact"),
    "awq": ("awq", {}, "AutoAWQMarlinLinearMethod", 4, "exact"),
    "compressed-tensors": ("ct-int4", {}, "CompressedTensorsLinearMethod", 4, "exact"),
    "gpt-oss": ("gpt-oss", {}, "UnquantizedLinearMethod", 16, "exact"),
    "gpt-oss, online": ("gpt-oss", OVER_A_CHECKPOINT, FP8, 8, "exact"),
    "deepseek": ("deepseek-fp8", {}, "Fp8LinearMethod", 8, "6bit"),
}
HIDDEN = 256
SIZES = {"hidden_size": HIDDEN, "head_dim": 128, "initializer_range": 0.03}
# Those of the real model, which are the only ones that its attention kernels take.
DEEPSEEK_SIZES = {
    "hidden_size": HIDDEN,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
ROUTER_BIAS_BYTES = 8 * 4
# Of a log-probability. Simulated in torch, FP8 weights and activations cost this model 0.045,
# where leaving out the experts costs 0.19.
FP8_ROUNDING = 0.1


def any_rows(kind):
    """DeepSeek has a matrix of 576 rows, and Transformers' quantiser takes only whole blocks."""

    def encode(weight):
        fields, meant = kind.encode(torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % 128)))
        return fields | {"weight": fields["weight"][: len(weight)]}, meant[: len(weight)]

    return kind._replace(encode=encode)


def save_gpt_oss(folder):
    """As published: MXFP4 experts, and all else in 16 bits."""
    from safetensors.torch import load_file

    from support.sources import copy_without_weights, save_shards

    plain = folder.with_name("plain-gpt-oss")
    build("gpt_oss", **SIZES).bfloat16().save_pretrained(plain)
    tensors = load_file(plain / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, columns, rows = tensors.pop(name).shape
        scales = torch.full((experts, rows, columns // 32), 120, dtype=torch.uint8)
        blocks = torch.randint(256, (*scales.shape, 16), dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    copy_without_weights(plain, folder, quantization_config={"quant_method": "mxfp4"})
    save_shards(folder, tensors)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    pytest.importorskip("vllm")
    from support.sources import FORMATS, save_quantised

    root = tmp_path_factory.mktemp("checkpoints")
    tiny_model(root / "mixtral", **SIZES)
    for name in ("fp8-block", "gptq", "awq", "ct-int4"):
        save_quantised(root / "mixtral", root / name, FORMATS[name])
    tiny_model(root / "deepseek", "deepseek_v3", **DEEPSEEK_SIZES)
    save_quantised(root / "deepseek", root / "deepseek-fp8", any_rows(FORMATS["fp8-block"]))
    save_gpt_oss(root / "gpt-oss")
    return root


@pytest.fixture(scope="module")
def loaded(checkpoints):
    cases = {n: {"model": str(checkpoints / case[0]), **case[1]} for n, case in CASES.items()}
    cases |= {
        f"{name}, short": {"model": str(checkpoints / name), "card": {"size": 3.9, "graphs": 0}}
        for name in ("mixtral", "gpt-oss", "deepseek", "gptq")
    }
    # In the shared cache, "auto" would make do with the tiled packs that the GPU's tests leave.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HYBRID_MOE_CACHE", str(checkpoints / "cache"))
        return reports(cases, checkpoints)


@pytest.mark.parametrize("name", CASES)
def test_the_cuda_platform_loads_both(loaded, name):
    *_, method, bits, recipe = CASES[name]
    (model,) = started(loaded[name])
    assert model["recipe"] == recipe
    assert {layer["method"] for layer in model["routed"].values()} == {"HybridMethod"}
    assert all(layer["bytes"] <= ROUTER_BIAS_BYTES for layer in model["routed"].values())
    projections = [layer for key, layer in model["linear"].items() if key.endswith("o_proj")]
    assert len(projections) == 2
    for layer in projections:
        assert layer["method"] == method
        assert bits <= 8 * layer["bytes"] / HIDDEN**2 < bits + 0.5
    computed = {"weight_scale"} if method == FP8 else set()
    assert {key for layer in model["linear"].values() for key in layer["unloaded"]} == computed


@pytest.mark.parametrize("name", ["mixtral", "gpt-oss", "deepseek", "gptq"])
def test_a_short_card_rounds_only_16_bit_layers_and_no_router(loaded, name):
    report = loaded[f"{name}, short"]
    (model,) = started(report)
    rounded = {key for key, layer in model["linear"].items() if layer["method"] == FP8}
    assert bool(rounded) == ("rounded to 8 bits" in report["log"]) == (name != "gptq")
    routers = {key for key in model["linear"] if key.endswith((".gate", ".router"))}
    assert routers and (name == "gptq" or rounded == model["linear"].keys() - routers)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["online", "fp8", "gptq", "awq"])
def test_a_gpu_serves_both(checkpoints, name):
    from transformers import AutoModelForCausalLM

    folder, arguments, *_ = CASES[name]
    source = Checkpoint(checkpoints / folder)
    model = AutoModelForCausalLM.from_pretrained(checkpoints / "mixtral", dtype=torch.float32)
    dense = {n: values for n, values in source.dense_tensors(decoded=True) if "self_attn" in n}
    assert not model.load_state_dict(dense, strict=False).unexpected_keys
    model = as_packed(source.folder, model)
    settings = PRECISE | {"device_budget": "50%"}
    with engine(source.folder, settings, dtype="float16", max_model_len=256, **arguments) as llm:
        results = generate(llm, logprobs=0, prompt_logprobs=0)
    assert mean_error(model, results) < FP8_ROUNDING
