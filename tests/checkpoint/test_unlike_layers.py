"""Checkpoints whose layers differ in format, in their number of experts, or in activation."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from support.layers import ACTIVATION_ROUNDING, random_input, relative_error
from support.sources import FORMATS, save_quantised, save_shards
from vllm_hybrid_moe.checkpoint.reader import PACK_FILE, Checkpoint
from vllm_hybrid_moe.cli import main as hybrid_moe
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import ActivationSpec
from vllm_hybrid_moe.moe.experts import open_experts
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pack.store import open_pack

PARTS = "gate", "up", "down"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_MOE_CACHE", str(tmp_path / "cache"))


def with_layer(checkpoint, layer, **changes):
    """As vLLM would describe it."""
    first = checkpoint.family.first
    specs = {0: first, 1: first, layer: first._replace(**changes)}
    checkpoint.family = replace(checkpoint.family, specs=specs)
    return checkpoint


@pytest.mark.parametrize(
    ("name", "recipe", "count", "formats"),
    [
        ("gptq", "exact", 2, ("int4 rows", "trellis")),
        ("gptq", "source", 5, ("int4", "nested")),
        ("modelopt-nvfp4", "source", 3, ("nvfp4 rows", "trellis")),
    ],
)
def test_a_prediction_layer_has_its_own_format_and_count(
    plain, tmp_path, prepare, capsys, name, recipe, count, formats
):
    meant = save_quantised(plain, source := tmp_path / name, FORMATS[name])
    tensors = {key: t.clone() for key, t in load_file(source / "model.safetensors").items()}
    weights = [meant[f"model.layers.1.mlp.experts.1.{part}_proj.weight"] for part in PARTS]
    for n in range(count):
        for part, weight in zip(PARTS, weights, strict=True):
            tensors[f"mtp.layers.0.mlp.experts.{n}.{part}_proj.weight"] = (weight * (n + 1)).half()
    save_shards(source, tensors)
    words = [] if recipe == "exact" else ["--recipe", recipe]
    assert prepare(source, "--no-calibration", *words)["recipe"] == recipe
    _, main, draft = Pack(tmp_path / "out" / PACK_FILE).layers.values()
    assert (main.shape.format.name, draft.shape.format.name) == formats
    assert (main.shape.experts, draft.shape.experts) == (3, count)
    hybrid_moe(["inspect", str(tmp_path / "out")])
    last = capsys.readouterr().out.splitlines()[-1]
    assert f"code {formats[1]}" in last and (f"experts {count}" in last) == (count != 3)
    assert all(map(torch.equal, main.dequantise(1, precise=True), weights))
    x, gates, spec = random_input(4, 128), torch.ones(4), ActivationSpec()
    exact = Checkpoint(source).expert(2, count - 1).run(x, gates, spec)
    assert relative_error(draft.dequantise(count - 1, True).run(x, gates, spec), exact) < 0.15


def test_a_pruned_layer_with_a_limit_of_its_own(plain, tmp_path):
    meant = save_quantised(plain, source := tmp_path / "nvfp4", FORMATS["nvfp4"])
    stored = load_file(source / "model.safetensors").items()
    save_shards(source, {n: t.clone() for n, t in stored if ".1.mlp.experts.2." not in n})
    with pytest.raises(HybridMoEError, match="lacks the gate weights of expert 2 in layer 1"):
        Checkpoint(source).check_convertible()
    checkpoint = with_layer(
        Checkpoint(source), 1, experts=2, activation_spec=ActivationSpec(limit=1)
    )
    experts = open_experts(checkpoint, Settings(critical="all"))
    x, chosen = random_input(4, 128), torch.tensor([[0, 1]] * 4)
    gates, flags = torch.tensor([[0.0, 1.0]] * 4), torch.zeros(4, dtype=torch.uint8)
    with experts.pool:
        assert experts.host_bytes == experts.pack.nbytes
        for layer, limit in enumerate([torch.inf, 1]):
            prefix = f"model.layers.{layer}.mlp.experts.1"
            gate, up, down = (meant[f"{prefix}.{part}_proj.weight"].T for part in PARTS)
            neurons = torch.nn.functional.silu((x @ gate).clamp(max=limit))
            exact = neurons * (x @ up).clamp(-limit, limit) @ down
            y = experts.layer(layer, None).routed(x, chosen, gates, flags)
            assert relative_error(y, exact) < ACTIVATION_ROUNDING


def test_only_layers_that_differ_change_the_stamp(plain):
    limits = [ActivationSpec(limit=limit) for limit in (torch.inf, 7.0, 16.0)]
    alike, *others = (with_layer(Checkpoint(plain), 1, activation_spec=n).stamp for n in limits)
    assert alike == Checkpoint(plain).stamp and len({alike, *others}) == 3


def test_experts_of_two_sizes_are_refused(plain):
    with pytest.raises(HybridMoEError, match="experts whose size differs by layer"):
        with_layer(Checkpoint(plain), 1, intermediate=64)


def test_nvfp4_is_converted_once_under_either_name(plain, tmp_path):
    save_quantised(plain, source := tmp_path / "nvfp4", FORMATS["nvfp4"])
    packs = (open_pack(Checkpoint(source), Settings(recipe=n)) for n in ("exact", "source"))
    assert len({pack.path for pack in packs}) == 1
