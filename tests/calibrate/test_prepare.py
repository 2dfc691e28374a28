import json
import shutil
import subprocess
import sys
import time

import pytest

from support.models import tiny_model
from support.text import byte_tokenizer
from vllm_hybrid_moe.adapters.transformers import from_pretrained
from vllm_hybrid_moe.calibrate.quantiser import LayerJob
from vllm_hybrid_moe.checkpoint.reader import PACK_FILE, Checkpoint
from vllm_hybrid_moe.pack.reader import Pack

EIGHT_WINDOWS, NESTED = ("--windows", "8"), ("--recipe", "2.4+2.1")


def fingerprint(folder):
    return Pack(folder / PACK_FILE).fingerprint


def test_calibration_beats_plain_rounding_that_reads_more(tiny, prepared, command):
    text = "--text", tiny.fresh, "--windows", 2, "--set", "critical=all"
    calibrated = command("eval", prepared, *text)
    plain = command("eval", tiny.folder, *text, "--set", "recipe=3+2")
    assert calibrated["stored_bits"] <= 4.6 < plain["stored_bits"]
    assert calibrated["kl"] < plain["kl"]


def test_the_folder_is_whole_and_holds_no_work(prepared, command):
    assert not Checkpoint(prepared).layers and not (prepared / ".work").exists()
    assert command("inspect", prepared)["base_bits"] <= 2.5
    assert (prepared / "report.png").read_bytes().startswith(b"\x89PNG")
    report = json.loads((prepared / "report.json").read_text())
    assert report["chosen"] in report["frontier"] and len(report["layers"]) == 2


def test_an_interrupted_run_redoes_no_finished_layer(
    tiny, prepared, command, tmp_path, monkeypatch
):
    quantise, layers = LayerJob.quantise, []

    def interrupted_once(job, task):
        layers.append(job.layer)
        if len(layers) == 11:
            raise KeyboardInterrupt
        return quantise(job, task)

    monkeypatch.setattr(LayerJob, "quantise", interrupted_once)
    words = "prepare", tiny.folder, "-o", tmp_path, "--calibration", tiny.calibration, *NESTED
    with pytest.raises(SystemExit):
        command(*words, *EIGHT_WINDOWS, "--workers", 1)
    assert not (tmp_path / PACK_FILE).exists()
    command(*words, *EIGHT_WINDOWS, "--workers", 1)
    assert layers[11:] == [1] * 8
    assert fingerprint(tmp_path) == fingerprint(prepared)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [(), NESTED], ids=["rows", "tiles"])
def test_killed_at_each_stage_and_spread_over_ray_it_is_as_good(tiny, recipe, command, tmp_path):
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    job = "prepare", tiny.folder, *EIGHT_WINDOWS, "--calibration", tiny.calibration, *recipe
    command(*job, "-o", whole, "--workers", 1)
    program = "from vllm_hybrid_moe.cli import main; main()"
    words = [sys.executable, "-Pc", program, *job, "-o", killed, "--json"]
    for step in ("inputs-0", "gradients-1"):
        with subprocess.Popen([*words, "--workers", "1"]) as process:
            while process.poll() is None and not (killed / ".work" / step).exists():
                time.sleep(0.005)
            process.kill()
        assert not (killed / "profile.json").exists()
    subprocess.run([*words, "--workers", "2"], check=True)
    ours, theirs = (json.loads((f / "report.json").read_text()) for f in (killed, whole))
    assert ours["frontier"][-1]["kl"] == pytest.approx(theirs["frontier"][-1]["kl"], rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [["--quick"], [], NESTED])
def test_odd_sizes_and_its_own_text_need_no_source_afterwards(mode, command, tmp_path):
    source, folder = tmp_path / "source", tmp_path / "prepared"
    tiny_model(source, hidden_size=96, intermediate_size=200, vocab_size=259)
    byte_tokenizer().save_pretrained(source)
    figures = command("prepare", source, "-o", folder, *EIGHT_WINDOWS, "--workers", 1, *mode)
    assert figures["kl"] < 0.2
    shutil.rmtree(source)
    assert command("tune", folder, "--read-bits", 6)["read_bits"] <= 6
    inputs = byte_tokenizer()("river", return_tensors="pt").input_ids
    assert from_pretrained(folder)(inputs).logits.isfinite().all()
    with pytest.raises(SystemExit, match="--reference"):
        command("eval", folder, "--text", __file__)


def test_mistakes_stop_before_any_work(tiny, prepared, command, tmp_path):
    new = tmp_path / "new"
    for words, message in [
        ((tiny.folder, "-o", prepared), "is not empty. `hybrid-moe tune`"),
        ((prepared, "-o", new), "prepared already"),
        ((tiny.folder, "-o", new, "--recipe", "1+2"), "recipe cannot be"),
        ((tiny.folder, "-o", new, "--recipe", "2.5+2", "--quick"), "the same bits"),
        ((tiny.folder, "-o", new, "--calibration", tiny.folder / "config.json"), "not JSON"),
    ]:
        with pytest.raises(SystemExit, match=message):
            command("prepare", *words)
    assert not new.exists()
