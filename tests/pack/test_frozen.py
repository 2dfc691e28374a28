"""Packs of format 1, which every release must open. The files in format_1/ are never made again.

nested.gguf and profile.json are in the format's first form, with none of the optional entries.
"""

import lzma
from pathlib import Path

import numpy as np
import pytest
import torch

from support.layers import ACTIVATION_ROUNDING, relative_error
from vllm_hybrid_moe.formats import PAPER
from vllm_hybrid_moe.moe.reference import reference
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pool.local import LocalPool
from vllm_hybrid_moe.routing.plan import Plan
from vllm_hybrid_moe.routing.profile import Profile

FOLDER = Path(__file__).with_name("format_1")
# IQ1_M's grid is ggml's, and is left blank in the file that is kept here.
CODEBOOK_START = 20480


def open_frozen(name, folder):
    if name == "nested":
        return Pack(FOLDER / "nested.gguf")
    data = bytearray(lzma.decompress((FOLDER / f"{name}.gguf.xz").read_bytes()))
    if name == "paper":
        grid = PAPER.codebook().numpy().tobytes()
        data[CODEBOOK_START : CODEBOOK_START + len(grid)] = grid
    (folder / "experts.gguf").write_bytes(data)
    return Pack(folder / "experts.gguf")


@pytest.mark.parametrize(
    "name", ["nested", "nested-gelu", "mxfp4-gpt-oss", "int4-ungated", "paper"]
)
def test_it_opens_whole_and_gives_the_stored_outputs(name, tmp_path):
    (pack := open_frozen(name, tmp_path)).verify()
    shape = (layer := pack.layers[1]).shape
    x = torch.linspace(0, 50, 3 * shape.hidden).sin().view(3, -1) * 1.5
    plan = Plan.unpriced(
        torch.tensor([[0, 1], [1, 0], [0, 1]]).int() % shape.experts,
        torch.tensor([[0.7, 0.3]] * 3),
        torch.tensor([[True, True], [False, False], [True, False]]),
        torch.tensor([[2, 2], [2, 2], [2, 1]]).int(),
    )
    expected = torch.from_numpy(np.load(FOLDER / "outputs.npz")[name])
    assert relative_error(reference(x, plan, layer), expected) < 1e-4
    with LocalPool({1: layer}, 2, 1) as pool:
        assert relative_error(pool.run(1, x, plan), expected) < ACTIVATION_ROUNDING


def test_its_profile_fits_it_and_gives_the_same_rule():
    pack, profile = Pack(FOLDER / "nested.gguf"), Profile.load(FOLDER / "profile.json")
    assert profile.misfit(pack.fingerprint, {1: pack.layers[1].shape}) is None
    rule = profile.rules()[1]
    assert (rule.prefill_threshold, rule.decode_threshold) == (0.5, 0.25)
    assert rule.width_thresholds == (0, 0.25)
