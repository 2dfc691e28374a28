"""`prepare`, `tune` and `eval` with a row for each neuron, which is their default."""

import json
import logging
import shutil
from itertools import product

import numpy as np
import pytest
import torch

from support.layers import generator
from support.sources import FORMATS, save_quantised
from vllm_hybrid_moe.adapters.transformers import from_pretrained
from vllm_hybrid_moe.calibrate import row_tuning
from vllm_hybrid_moe.calibrate.allocation import allocate_rows
from vllm_hybrid_moe.calibrate.prepare import prepare
from vllm_hybrid_moe.calibrate.row_rounding import ring_feedback, round_rows
from vllm_hybrid_moe.calibrate.statistics import second_moment
from vllm_hybrid_moe.checkpoint.reader import PACK_FILE
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats import TRELLIS
from vllm_hybrid_moe.formats.base import StoredMatrix
from vllm_hybrid_moe.formats.rotation import rotate_row
from vllm_hybrid_moe.layout import GATE_UP, GROUP, TRELLIS_ERRORS
from vllm_hybrid_moe.pack.reader import Pack


@pytest.fixture(scope="module")
def rows(tiny):
    """Read only."""
    folder = tiny.folder.with_name("rows")
    prepare(str(tiny.folder), folder, tiny.calibration, windows=8, workers=1)
    return folder


@pytest.fixture
def own_rows(rows, tmp_path):
    return shutil.copytree(rows, tmp_path / "rows")


@pytest.fixture
def evaluate(tiny, command):
    return lambda model, *words: command(
        "eval", model, "--text", tiny.fresh, "--windows", 2, *words
    )


def test_it_beats_whole_experts_and_no_calibration_at_fewer_bits(tiny, rows, evaluate):
    ours, plain = evaluate(rows), evaluate(tiny.folder, "--set", "recipe=5bit")
    assert ours["stored_bits"] <= plain["stored_bits"] == 5 + 16 / 128
    assert ours["read_bits"] < plain["read_bits"] and ours["kl"] < plain["kl"]
    whole = evaluate(tiny.folder, "--set", "recipe=2+2", "--set", "critical=2")
    assert ours["read_bits"] < whole["read_bits"] and 2 * ours["kl"] < whole["kl"]


def test_eval_judges_decoding_but_for_tiles_as_released(tiny, rows, prepared, evaluate):
    tiles = tiny.folder, "--set", "recipe=3+2"
    assert evaluate(rows)["phase"] == evaluate(*tiles)["phase"] == "decode"
    assert evaluate(prepared)["phase"] == "prefill"
    assert evaluate(*tiles, "--set", "critical=all")["phase"] == "prefill"
    assert evaluate(prepared, "--set", "quality=fast")["phase"] == "decode"


def test_prefill_reads_every_plane_on_any_pack_with_no_profile(tiny, rows, evaluate):
    for model, recipe in ((rows, "auto"), (tiny.folder, "3+2")):
        words = "--phase", "prefill", "--set", f"recipe={recipe}"
        assert evaluate(model, *words) == evaluate(model, *words, "--set", "critical=all")
        assert evaluate(model, *words)["kl"] < evaluate(model, *words, "--phase", "decode")["kl"]


def test_a_count_of_critical_experts_reads_them_whole_and_the_others_base(tiny, evaluate):
    figures = evaluate(tiny.folder, "--set", "recipe=6bit", "--set", "critical=1")
    # One expert of four, and for a window's first token all four.
    residual = 4 * (1 + 3 / 512) / 4
    assert figures["read_bits"] == pytest.approx(figures["stored_bits"] - 4 + residual)


def test_the_profile_alone_sets_the_bits_that_are_read(own_rows, command, evaluate):
    results = []
    for bits in (2.1, 3.6):
        assert bits - 0.06 < command("tune", own_rows, "--read-bits", bits)["read_bits"] <= bits
        results.append(evaluate(own_rows))
        assert results[-1]["read_bits"] == pytest.approx(bits, abs=0.1)
    assert results[0]["kl"] > 2 * results[1]["kl"]
    limit = 2.5 * json.loads((own_rows / "report.json").read_text())["frontier"][-1]["kl"]
    assert 0.85 * limit < command("tune", own_rows, "--max-kl", limit)["kl"] <= limit


def test_no_more_is_read_than_was_asked_where_any_price_saves_much(own_rows, command, monkeypatch):
    monkeypatch.setattr(row_tuning, "LOWEST_PRICE", 0.01)
    assert command("tune", own_rows, "--read-bits", 4.5)["read_bits"] <= 4.5


def test_a_pack_that_is_nearly_whole_reads_nearly_as_much(tiny, evaluate):
    whole, nearly = (evaluate(tiny.folder, "--set", f"recipe={n}bit") for n in (6, 5.96))
    assert nearly["read_bits"] == pytest.approx(whole["read_bits"], abs=0.08)


def test_a_latency_limit_is_for_decoding(own_rows, command):
    loose, tight = (
        command("tune", own_rows, "--decode-latency", limit, "--machine", "paper")
        for limit in (0.9, 0.6)
    )
    assert 0.58 < tight["decode_latency"] <= 0.6 and tight["read_bits"] < loose["read_bits"]
    assert tight["prefill_read_bits"] == loose["prefill_read_bits"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--read-bits", 1], "the least is"),
        (["--decode-latency", 0.01, "--machine", "paper"], "No profile is that fast"),
    ],
)
def test_a_target_out_of_reach_is_refused(own_rows, command, words, message):
    with pytest.raises(SystemExit, match=message):
        command("tune", own_rows, *words)


def test_a_price_is_only_for_a_pack_with_rows(rows, own_copy):
    assert json.loads((rows / "profile.json").read_text())["format"] == 2
    tiled = json.loads((path := own_copy / "profile.json").read_text())
    assert "price" not in tiled
    path.write_text(json.dumps(tiled | {"price": 0.01}))
    with pytest.raises(HybridMoEError, match="no row for each neuron"):
        from_pretrained(own_copy)


@pytest.mark.parametrize("mode", [["--no-calibration"], ["--windows", 8, "--workers", 1]])
def test_a_pack_has_the_size_that_was_asked_for(tiny, command, tmp_path, mode):
    text = ["--calibration", tiny.calibration] * (len(mode) > 1)
    command("prepare", tiny.folder, "-o", tmp_path, "--stored-bits", 3.44, *text, *mode)
    assert 3.4 < command("inspect", tmp_path)["stored_bits"] <= 3.44


@pytest.mark.parametrize("tools", [None, [], [{"type": "function", "function": {"name": "f"}}]])
def test_text_with_no_tools_gets_a_warning(tiny, tmp_path, monkeypatch, caplog, tools):
    monkeypatch.setattr(logging.getLogger("vllm_hybrid_moe"), "handlers", [caplog.handler])
    chat = {"messages": [{"role": "user", "content": "Hello. " * 1000}], "tools": tools}
    (text := tmp_path / "chats.jsonl").write_text(json.dumps(chat))
    prepare(str(tiny.folder), tmp_path / "out", text, quick=True, workers=1)
    assert ("no chats with tools" in caplog.text) == (not tools)


def test_impossible_sizes_are_refused(tiny, command, tmp_path):
    for words, message in [
        (("--stored-bits", 2), "alone take 2.13 bits"),
        (("--stored-bits", 4, "--recipe", "3+2"), "Leave it or --recipe out"),
        (("--recipe", "7bit"), '"2bit" to "6bit"'),
    ]:
        with pytest.raises(SystemExit, match=message):
            command("prepare", tiny.folder, "-o", tmp_path / "new", *words)


def test_a_four_bit_source_is_calibrated_and_stays_exact(tiny, command, evaluate, tmp_path):
    save_quantised(tiny.folder, source := tmp_path / "source", FORMATS["gptq"])
    words = "--calibration", tiny.calibration, "--workers", 1
    folder = tmp_path / "out"
    assert command("prepare", source, "-o", folder, *words)["price"] > 0
    assert all(layer.row_tables.energy > 0 for layer in Pack(folder / PACK_FILE).layers.values())
    tiled = evaluate(source, "--set", "recipe=source", "--phase", "prefill")
    decoded = evaluate(folder)
    assert decoded["stored_bits"] == tiled["stored_bits"] and decoded["read_bits"] < 3
    assert evaluate(folder, "--phase", "prefill")["kl"] < 2 * tiled["kl"] < decoded["kl"]


def test_feedback_lowers_the_error_at_every_depth_on_inputs_that_are_alike():
    random = generator(0)
    weights, directions = torch.randn(2, GROUP, 512, generator=random)
    x = torch.randn(4000, 32, generator=random) @ directions[:32] / 3
    x += torch.randn(4000, 512, generator=random)
    feedback = ring_feedback(second_moment(rotate_row(x[:2000]))).weights
    planes, scales = round_rows(weights, feedback, np.array([GROUP, GROUP]))
    for depth in (1, 2, 3):
        parts = planes[0].flatten(), planes[1:].flatten(), scales.view(torch.uint8)
        matrix = StoredMatrix(GATE_UP, GROUP, 512, [GROUP] * 2, *parts, 512, 1, depth, 1.0)
        missed = (TRELLIS.decode(matrix) - weights) @ x[2000:].T
        assert missed.square().mean() / x.square().sum(1).mean() < 0.7 * TRELLIS_ERRORS[depth]


@pytest.mark.parametrize("seed", range(4))
def test_planes_go_where_brute_force_would_put_them(seed):
    stakes = -np.sort(-np.random.default_rng(seed).lognormal(0, 2, (2, 8)))

    def harm(steps):
        depths = 1 + (np.arange(8) < np.array(steps)[..., None]).sum(1)
        return (stakes * np.array(TRELLIS_ERRORS)[depths]).sum()

    ours = allocate_rows(stakes, 3.5 + seed / 2, input_matrices=2).astype(int) // 16
    spent = 2 * ours[0].sum() + ours[1].sum()
    assert 3.5 + seed / 2 - 1 / 6 < 2 + spent / 12 <= 3.5 + seed / 2
    covers = [(second, third) for second in range(9) for third in range(second + 1)]
    others = [both for both in product(covers, covers) if 2 * sum(both[0]) + sum(both[1]) <= spent]
    assert harm(ours) == min(map(harm, others))
