"""What ModelOpt's configurations say of the experts."""

import json
import os
from pathlib import Path

import pytest
from safetensors.torch import load_file

from support.sources import FORMATS, save_quantised
from vllm_hybrid_moe.checkpoint.config import Quantisation, read_config
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.plugin.description import describe

PUBLISHED = sorted(Path(os.environ.get("HYBRID_MOE_CONFIGS", "/nowhere")).glob("nvidia--*"))


def mixed(experts, shared):
    layers = {"layers.0.mlp.experts": experts, "layers.0.mlp.shared_experts.up_proj": shared}
    algorithms = {name: {"quant_algo": algorithm} for name, algorithm in layers.items()}
    section = {"quant_algo": "MIXED_PRECISION", "quantized_layers": algorithms}
    return Quantisation.of({"quantization_config": section})


def test_in_mixed_precision_the_experts_own_entry_counts():
    assert mixed("W4A16_NVFP4", "FP8").four_bit == "nvfp4"
    assert mixed("FP8", "NVFP4").four_bit is None
    with pytest.raises(HybridMoEError, match="ModelOpt's NVFP4_AWQ"):
        mixed("FP8", "NVFP4_AWQ")


def test_what_config_json_leaves_out_is_taken_from_modelopts_file(tmp_path):
    def stated(section, **settings):
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": section}))
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
        return Quantisation.of(read_config(tmp_path))

    section, layers = {"quant_algo": "MIXED_PRECISION"}, {"0.mlp.experts": {"quant_algo": "NVFP4"}}
    assert stated(section, **section, quantized_layers=layers).four_bit == "nvfp4"
    assert stated(None, quant_algo=None, kv_cache_quant_algo="FP8") == Quantisation()
    assert Quantisation.of({"quantization_config": {"quant_method": "modelopt"}}) == Quantisation()


@pytest.mark.parametrize("folder", PUBLISHED, ids=lambda folder: folder.name)
def test_nvidias_published_models(folder):
    stated = Quantisation.of(read_config(folder))
    assert (stated.four_bit == "nvfp4") == folder.name.endswith("NVFP4")
    assert bool(stated.method) != folder.name.endswith("BF16")


def test_plan_knows_the_sizes_of_the_download_and_the_pack(plain, tmp_path, prepare):
    save_quantised(plain, source := tmp_path / "nvfp4", FORMATS["modelopt-nvfp4"])
    model, stored = describe(str(source)), load_file(source / "model.safetensors")
    experts = sum(tensor.nbytes for name, tensor in stored.items() if ".experts." in name)
    assert model.source_bytes - model.dense.stored_bytes == pytest.approx(experts, rel=1e-3)
    assert model.pack_bytes("exact") == prepare(source, "--no-calibration")["expert_bytes"]
