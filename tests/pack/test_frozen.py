"""Packs and profiles that every release must open. Their files are never made again.

In format_1/, nested.gguf and profile.json have none of the optional entries. format_2/ has a pack
with a row for each neuron, whose layers differ in format, activation and number of experts.
"""

import lzma
from pathlib import Path

import numpy as np
import pytest
import torch

from support.layers import ACTIVATION_ROUNDING, TRELLIS_ROUNDING, relative_error
from vllm_hybrid_moe.formats import PAPER
from vllm_hybrid_moe.moe.levels import levels_of
from vllm_hybrid_moe.moe.reference import reference
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pool.local import LocalPool
from vllm_hybrid_moe.routing.plan import Plan
from vllm_hybrid_moe.routing.profile import Profile

FOLDER, ROWS = (Path(__file__).with_name(f"format_{n}") for n in (1, 2))
PRICES = torch.tensor([[0.03, 0.002], [0, 0], [0.01, 0]])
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


def question(shape):
    x = torch.linspace(0, 50, 3 * shape.hidden).sin().view(3, -1) * 1.5
    return x, Plan.unpriced(
        torch.tensor([[0, 1], [1, 0], [0, 1]]).int() % shape.experts,
        torch.tensor([[0.7, 0.3]] * 3),
        torch.tensor([[True, True], [False, False], [True, False]]),
        torch.tensor([[2, 2], [2, 2], [2, 1]]).int(),
    )


@pytest.fixture
def rows(tmp_path):
    (tmp_path / "rows.gguf").write_bytes(lzma.decompress((ROWS / "rows.gguf.xz").read_bytes()))
    return Pack(tmp_path / "rows.gguf")


@pytest.mark.parametrize(
    "name", ["nested", "nested-gelu", "mxfp4-gpt-oss", "int4-ungated", "paper"]
)
def test_it_opens_whole_and_gives_the_stored_outputs(name, tmp_path):
    (pack := open_frozen(name, tmp_path)).verify()
    x, plan = question((layer := pack.layers[1]).shape)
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


@pytest.mark.parametrize("index", range(5))
def test_rows_open_whole_and_give_the_stored_outputs(rows, index):
    rows.verify()
    x, plan = question((layer := rows.layers[index]).shape)
    plan = plan._replace(prices=PRICES)
    expected = torch.from_numpy(np.load(ROWS / "outputs.npz")[str(index)])
    assert relative_error(reference(x, plan, layer), expected) < 1e-4
    with LocalPool({index: layer}, 2, 1) as pool:
        assert relative_error(pool.run(index, x, plan), expected) < TRELLIS_ROUNDING


def test_a_profile_of_format_2_keeps_its_prices_and_levels(rows):
    profile = Profile.load(ROWS / "profile.json")
    shapes = {index: layer.shape for index, layer in rows.layers.items()}
    assert profile.misfit(rows.fingerprint, shapes) is None
    assert [profile.rules()[n].price for n in (0, 1)] == [0.005, 0.02]
    assert levels_of(rows, profile.rules(), 2, profile)["balanced"] == (2.5, 0.03)
