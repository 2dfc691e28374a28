import json
from dataclasses import replace
from itertools import product

import pytest

from vllm_hybrid_moe.adapters.transformers import from_pretrained
from vllm_hybrid_moe.calibrate.sample import Sample
from vllm_hybrid_moe.calibrate.search import first_within, latency_limits
from vllm_hybrid_moe.calibrate.tuning import OMEGAS, Tuner, open_judge
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.routing.latency import Estimator
from vllm_hybrid_moe.routing.profile import Profile


@pytest.mark.parametrize(("prefill", "decode"), [(0.8, 0.6), (1.0, 0.9)])
def test_the_search_picks_what_an_exhaustive_one_picks(own_copy, prefill, decode):
    tuner = Tuner(open_judge(Checkpoint(own_copy)), Sample.load(own_copy))
    thetas, alphas = (0.14, 0.21, 0.315), (1, 1.5, 2.25)
    forms = tuner.all_critical, replace(tuner.all_critical, beta={0: 1.5, 1: 0.7})
    limits = latency_limits(Estimator(), 4, prefill, decode)

    everything = [replace(f, theta=t, alpha=a) for f, t, a in product(forms, thetas, alphas)]
    feasible = [
        profile
        for profile in everything
        if limits.prefill(tuner.routing.usage(profile.rules()))
        and limits.decode(tuner.routing.usage(profile.rules(), decode=True))
    ]
    candidates = [first_within(form, tuner.routing, limits, thetas, alphas) for form in forms]
    assert all(candidates) and len(candidates) == 2 < len(feasible)
    assert tuner.best(candidates).profile == tuner.best(feasible).profile


def test_the_profile_alone_sets_the_bits_that_are_read(tiny, own_copy, command):
    weights, results = (own_copy / "experts.gguf").read_bytes(), []
    for bits in (2.2, 3.8):
        assert bits - 0.1 < command("tune", own_copy, "--read-bits", bits)["read_bits"] <= bits
        results.append(command("eval", own_copy, "--text", tiny.fresh, "--windows", 2))
        assert results[-1]["read_bits"] == pytest.approx(bits, abs=0.1)
    assert results[0]["kl"] > results[1]["kl"]
    assert (own_copy / "experts.gguf").read_bytes() == weights


def test_width_takes_the_bits_below_the_base_at_the_best_omega(own_copy):
    tuner = Tuner(open_judge(Checkpoint(own_copy)), Sample.load(own_copy))
    bits = 0.9 * tuner.least_bits(omega=0)
    assert tuner.at_bits(bits, 0.0) is None
    chosen, place = tuner.for_read_bits(bits), OMEGAS.index
    around = OMEGAS[max(1, place(chosen.profile.omega) - 1) : place(chosen.profile.omega) + 2]
    assert chosen.read_bits <= bits
    assert chosen.kl == min(tuner.at_bits(bits, omega).kl for omega in around)


def test_a_quality_target_is_met_with_little_to_spare(own_copy, command):
    limit = 2.5 * json.loads((own_copy / "report.json").read_text())["frontier"][-1]["kl"]
    assert 0.85 * limit < command("tune", own_copy, "--max-kl", limit)["kl"] <= limit


def test_a_tighter_decode_limit_raises_alpha(own_copy, command):
    limits = "--prefill-latency", 0.8, "--decode-latency", 0.65
    figures = command("tune", own_copy, *limits, "--machine", "paper")
    assert 0.77 < figures["prefill_latency"] <= 0.8 and 0.62 < figures["decode_latency"] <= 0.65
    assert figures["alpha"] > 1 and figures["mean_critical"] < figures["prefill_mean_critical"]


@pytest.mark.slow
def test_new_text_replaces_the_sample_and_this_machine_can_be_timed(tiny, own_copy, command):
    before = Sample.load(own_copy).windows.clone()
    figures = command("tune", own_copy, "--calibration", tiny.fresh, "--decode-latency", 5)
    assert not Sample.load(own_copy).windows.equal(before) and 0 < figures["knee"] <= 4


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--read-bits", 0.5], "the least is"),
        (["--max-kl", 1e-9], "With every expert critical KL is"),
        (["--decode-latency", 0.01, "--machine", "paper"], "No profile is that fast"),
        (["--read-bits", 3, "--max-kl", 1], "Give one target"),
    ],
)
def test_a_target_out_of_reach_leaves_the_profile_alone(own_copy, command, words, message):
    before = (own_copy / "profile.json").read_bytes()
    with pytest.raises(SystemExit, match=message):
        command("tune", own_copy, *words)
    assert (own_copy / "profile.json").read_bytes() == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pack": "another"}, "not made for the pack"),
        ({"beta": {"0": 1}}, "not made for the pack"),
        ({"block_factors": {"0": [0, 1, 2], "1": [0, 1]}}, "not made for the pack"),
        ({"theta": float("nan")}, "nan should be a finite number"),
        ({"beta": []}, "Cannot read the profile"),
        ({"format": 3}, "Upgrade"),
    ],
)
def test_a_bad_profile_is_refused_and_tune_mends_it(own_copy, command, change, message):
    path = own_copy / "profile.json"
    good = Profile.load(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(HybridMoEError, match=message):
        from_pretrained(own_copy)
    if "pack" in change:
        command("tune", own_copy)
        assert Profile.load(path) == good


def test_the_estimator_recovers_the_papers_curve():
    paper = Estimator()
    times = ([3e-3 * phase(r) for r in range(9)] for phase in (paper.prefill, paper.decode))
    fitted, miss = Estimator.fit(*times)
    assert vars(fitted) == pytest.approx(vars(paper)) and miss < 1e-9


@pytest.mark.parametrize("prefill_slope", [-0.002, 0.0, 0.02])
def test_the_estimator_fits_a_pool_with_no_gpu(prefill_slope):
    decode = [2.3 + 0.28 * r for r in range(9)]
    fitted, miss = Estimator.fit([1 + prefill_slope * r for r in range(9)], decode)
    assert miss < 0.03
    assert fitted.decode(0) / fitted.decode(8) == pytest.approx(decode[0] / decode[8], rel=0.06)
