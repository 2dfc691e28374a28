"""What is said of each level, beside what `eval` finds; and `tune` on a server's own pack."""

import gc
import json
import shutil

import pytest

from vllm_hybrid_moe.calibrate import own_text
from vllm_hybrid_moe.calibrate.evaluation import Judge
from vllm_hybrid_moe.calibrate.sample import Sample
from vllm_hybrid_moe.calibrate.work import alone_in
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.cli import main
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.layout import LEVELS
from vllm_hybrid_moe.moe.experts import open_experts


def served(model, **settings):
    return open_experts(model, Settings.parse({"pool": "local", "threads": 1} | settings))


def test_tune_measures_the_servers_pack_and_converts_nothing(tiny, empty_cache, command):
    before = served(tiny.folder)
    pack, written = before.pack.path, before.pack.path.stat().st_mtime_ns
    assert "`hybrid-moe tune` measures KL" in before.summary()
    assert [level["kl"] for level in command("inspect", pack)["levels"].values()] == [None] * 3
    untuned = command("eval", tiny.folder, "--text", tiny.fresh)

    tuned = command("tune", tiny.folder, "--calibration", tiny.calibration)
    assert tuned["read_bits"] == pytest.approx(untuned["read_bits"], abs=0.05)
    assert list(empty_cache.glob("*.gguf")) == [pack] and pack.stat().st_mtime_ns == written
    levels, sample = command("inspect", pack)["levels"], Sample.load(pack.with_suffix(".tuned"))
    for name in LEVELS:
        judge = Judge(Checkpoint(tiny.folder), Settings(quality=name, pool="local", threads=1))
        found, said = judge.evaluate(sample.windows), levels[name]
        assert said["kl"] == pytest.approx(found["kl"], rel=0.01)
        assert said["read_bits"] == pytest.approx(found["read_bits"], abs=0.03)
        line = f"{name} (default) {said['read_bits']:.2f} bits at KL {said['kl']:.3g}"
        assert line in judge.experts.summary() and ".tuned/profile.json" in judge.experts.summary()


def test_a_path_picks_one_of_several_packs_and_needs_no_text(
    tiny, empty_cache, command, monkeypatch
):
    monkeypatch.setattr(own_text, "NEW_TOKENS", 8)
    usual, small = (served(tiny.folder, recipe=recipe).pack.path for recipe in ("6bit", "4.5bit"))
    assert 2.3 < command("tune", small, "--read-bits", 2.4)["read_bits"] <= 2.4
    assert 2.3 < served(tiny.folder, recipe="4.5bit").levels["balanced"].read_bits <= 2.4
    assert served(tiny.folder).pack.path == usual and served(tiny.folder).levels["fast"].kl is None

    with pytest.raises(SystemExit, match=f"several packs(.|\n)*{small.name}"):
        command("tune", tiny.folder)
    assert 2.3 < command("tune", small)["read_bits"] <= 2.4

    other = shutil.copytree(tiny.folder, empty_cache.with_name("other"), copy_function=shutil.copy)
    with pytest.raises(SystemExit, match="another model, or has changed"):
        command("tune", small, "--reference", other)

    folder = small.with_suffix(".tuned")
    [entry] = (e for e in command("cache")["entries"] if e["kind"] == "tuned profile")
    assert entry["bytes"] > (folder / "calibration" / "sample").stat().st_size
    with alone_in(folder), pytest.raises(SystemExit, match="being written"):
        command("cache", "prune", folder.name, "--yes")
    server = served(tiny.folder, recipe="4.5bit")
    with pytest.raises(SystemExit, match="in use"):
        command("cache", "prune", folder.name, "--yes")
    del server
    gc.collect()
    main(["cache", "prune", folder.name, "--yes"])
    assert not folder.exists() and small.exists()


def test_a_models_only_pack_is_tuned_and_tiles_keep_whole_prompts(tiny, empty_cache, command):
    pack = served(tiny.folder, recipe="2+2").pack.path
    assert command("inspect", pack)["levels"]["fast"] == {"read_bits": None, "kl": None}
    tuned = command("tune", tiny.folder, "--calibration", tiny.calibration)
    # Three of four experts were critical.
    assert (tuned["prefill_mean_critical"], tuned["read_bits"]) == (
        4,
        pytest.approx(3.56, abs=0.03),
    )
    assert list(empty_cache.glob("*.gguf")) == [pack]

    for name in LEVELS:
        judge = Judge(Checkpoint(tiny.folder), Settings(quality=name, pool="local", threads=1))
        found = judge.evaluate(Sample.load(pack.with_suffix(".tuned")).windows)
        said = judge.experts.levels[name]
        assert said == pytest.approx((found["read_bits"], found["kl"]), rel=0.15)


def test_an_edit_to_the_configuration_is_measured_afresh(tiny, empty_cache, command, tmp_path):
    model = shutil.copytree(tiny.folder, tmp_path / "model")
    before = command("tune", model, "--calibration", tiny.calibration, "--read-bits", 3)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"norm_topk_prob": False}))
    after = command("tune", model, "--read-bits", 3)
    shutil.rmtree(*empty_cache.glob("*.tuned"))
    fresh = command("tune", model, "--calibration", tiny.calibration, "--read-bits", 3)
    assert before["kl"] != after["kl"] == pytest.approx(fresh["kl"], rel=0.02)


@pytest.mark.parametrize(
    "settings",
    [
        *({"recipe": recipe} for recipe in ("6bit", "4bit", "2bit", "3+2")),
        {"recipe": "2+2", "critical": 2},
    ],
)
def test_estimates_are_near_what_is_read(tiny, command, settings):
    for name, level in served(tiny.folder, **settings).levels.items():
        words = [f"--set={key}={value}" for key, value in (settings | {"quality": name}).items()]
        text = "--text", tiny.fresh, "--windows", 1, "--phase", "decode"
        read = command("eval", tiny.folder, *text, *words)["read_bits"]
        is_fitted = "bit" in settings["recipe"] and name != "best"
        assert level == (pytest.approx(read, rel=0.2 if is_fitted else 0.01), None)


def test_figures_for_other_rules_are_not_shown(own_copy, command, caplog):
    def known(**settings):
        return [level.kl is not None for level in served(own_copy, **settings).levels.values()]

    assert all(known()) and not any(known(critical=2) + known(width="tiers"))
    profile = json.loads((path := own_copy / "profile.json").read_text())
    path.write_text(json.dumps(profile | {"note": "mine"}, sort_keys=True))
    assert all(known())
    path.write_text(json.dumps(profile | {"theta": profile["theta"] * 1.1}))
    assert not any(known())
    path.write_text(json.dumps(profile | {"levels": {"best": {"kl": 1}}}))
    assert command("inspect", own_copy)["levels"]["best"]["kl"] is None
    assert "lacks levels[best][read_bits]" in caplog.text
