"""Converting a checkpoint on first use."""

import logging
import os
import resource
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.layers import relative_error
from support.models import tiny_model
from vllm_hybrid_moe.checkpoint.places import is_expert_tensor
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.pack import store

pytestmark = pytest.mark.usefixtures("empty_cache")

# Prints each expert that it reads, and dies on reaching the layer in argv[2].
CONVERTER = """
import os, sys, time
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.pack.store import open_pack

class Watched(Checkpoint):
    def expert(self, layer, expert):
        if (layer, expert) == (int(sys.argv[2]), 5):
            os.kill(os.getpid(), 9)
        os.write(1, b"%d " % layer)
        time.sleep(0.1)
        return super().expert(layer, expert)

open_pack(Watched(sys.argv[1]), Settings()).verify()
"""


@pytest.fixture
def model(tmp_path):
    tiny_model(tmp_path / "model", num_hidden_layers=3)
    return tmp_path / "model"


def open_pack(model, **settings):
    return store.open_pack(Checkpoint(model), Settings.parse(settings))


def converter(model, fatal_layer=-1):
    command = [sys.executable, "-c", CONVERTER, model, str(fatal_layer)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def edit_weights(model, edit):
    tensors = load_file(path := model / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    edit(tensors, max(filter(is_expert_tensor, tensors)))
    save_file(tensors, path)


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "qwen3_moe"])
@pytest.mark.parametrize("original_names", [True, False])
def test_the_pack_holds_the_models_experts(tmp_path, family, original_names):
    source = tiny_model(tmp_path / "whole", family)
    options = {"max_shard_size": "2MB", "save_original_format": original_names}
    source.save_pretrained(tmp_path / "shards", **options)
    gate_up, down = (p.data for p in source.model.layers[1].parameters() if p.ndim == 3)
    stored = open_pack(tmp_path / "shards").layers[1].dequantise(6, precise=True)
    for ours, theirs in zip(stored, (*gate_up[6].chunk(2), down[6]), strict=True):
        assert relative_error(ours.flatten(), theirs.flatten()) < 0.07


def test_a_second_start_reads_no_expert(model, monkeypatch):
    first = open_pack(model)
    monkeypatch.setattr(Checkpoint, "expert", None)
    assert open_pack(model).path == first.path


def test_changed_experts_are_converted_again(model):
    before = open_pack(model).fingerprint
    edit_weights(model, lambda tensors, name: tensors[name].neg_())
    assert open_pack(model).fingerprint != before


def test_a_killed_conversion_resumes(model, empty_cache, tmp_path, monkeypatch):
    assert converter(model, fatal_layer=2).wait() == -signal.SIGKILL
    assert not list(empty_cache.glob("*.gguf"))
    assert converter(model).communicate()[0].split() == ["2"] * 8
    resumed = open_pack(model).path.read_bytes()
    monkeypatch.setenv("HYBRID_MOE_CACHE", str(tmp_path / "elsewhere"))
    assert open_pack(model).path.read_bytes() == resumed


def test_two_at_once_convert_once(model, empty_cache):
    both = [converter(model), converter(model)]
    assert sorted(len(process.communicate()[0].split()) for process in both) == [0, 24]
    assert [process.returncode for process in both] == [0, 0]
    assert len(list(empty_cache.glob("*.gguf"))) == 1


def test_short_ram_drops_to_the_smaller_recipe_and_says_so(model, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("vllm_hybrid_moe"), "handlers", [caplog.handler])
    roomy = open_pack(model)
    assert (roomy.origin.recipe, caplog.text.count("RAM is short")) == ("6bit", 0)
    roomy.path.unlink()
    monkeypatch.setattr(store, "total_memory", lambda: store.RESERVED_BYTES + 2**21 + 2**19)
    assert open_pack(model).origin.recipe == "4.5bit"
    assert "RAM is short" in caplog.text
    assert "Using recipe 4.5bit" in caplog.text and "1.8 times the KL" in caplog.text


@pytest.mark.parametrize("old", ["3+2", "2+2"])
def test_a_tiled_pack_in_the_cache_is_served_until_the_new_one_is_asked_for(
    model, monkeypatch, caplog, old
):
    monkeypatch.setattr(logging.getLogger("vllm_hybrid_moe"), "handlers", [caplog.handler])
    tiled = open_pack(model, recipe=old)
    assert open_pack(model).path == tiled.path and 'once with recipe="6bit"' in caplog.text
    rows = open_pack(model, recipe="6bit")
    caplog.clear()
    assert open_pack(model).path == rows.path and not caplog.text


def test_a_full_disk_stops_it_at_once_and_leaves_nothing(model, empty_cache):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(HybridMoEError, match=r"the disk is full.*HYBRID_MOE_CACHE"):
            open_pack(model)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sum(path.stat().st_size for path in empty_cache.iterdir()) == 0


def test_a_cache_that_cannot_be_made(model, monkeypatch):
    monkeypatch.setenv("HYBRID_MOE_CACHE", os.devnull + "/cache")
    with pytest.raises(HybridMoEError, match="Cannot write to the cache"):
        open_pack(model)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t, name: t[name].view(-1)[7:8].fill_(torch.nan), r"NaN.*2\..*experts\.7\.w3"),
        (lambda t, name: t[name].view(-1)[7:8].fill_(torch.inf), r"infinite.*experts\.7\.w3"),
        (lambda t, name: t.pop(name), "lacks the up weights of expert 7 in layer 2"),
        (lambda t, name: t.update({name: t[name].to(torch.int8)}), r"w3\.weight of type I8"),
        (lambda t, name: t.update({name + "_lut": torch.ones(1)}), r"tensor .*weight_lut"),
    ],
)
def test_bad_weights_are_named(model, edit, message):
    edit_weights(model, edit)
    with pytest.raises(HybridMoEError, match=message):
        open_pack(model)
