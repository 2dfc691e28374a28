"""`hybrid-moe plan`, against real packs and the models' published sizes."""

import json
import re
import shlex
from pathlib import Path

import pytest

from support.families import build
from support.gguf_files import Type, save_gguf
from support.models import GRANITE
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.cli import main
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.pack.store import open_pack
from vllm_hybrid_moe.plugin.description import describe

MODELS = Path(__file__).parents[2] / "examples" / "models"
QWEN, DEEPSEEK = MODELS / "Qwen3-235B-A22B", MODELS / "DeepSeek-V3"


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def test_granites_pack_is_within_three_percent(plan):
    size = open_pack(Checkpoint(GRANITE), Settings()).path.stat().st_size
    assert plan(GRANITE)["pack_bytes"] == pytest.approx(size, rel=0.03)


def test_the_gpu_is_filled_and_the_command_holds_what_was_forecast(plan):
    figures = plan(QWEN, "--set", "critical=2", "--set", "recipe=2+2")
    assert sum(figures["gpu"].values()) == 24 * 2**30 and not figures["streamed_bytes"]
    words = shlex.split(figures["command"])
    flags = dict(zip(words[3::2], words[4::2], strict=True))
    assert words[:3] == ["vllm", "serve", str(QWEN)] and flags["--moe-backend"] == "hybrid"
    assert int(flags["--max-model-len"]) == figures["max_model_len"]
    settings = Settings.from_additional_config(json.loads(flags["--additional-config"]))
    assert (settings.critical, str(settings.recipe)) == (2, figures["recipe"])


def test_each_cure_for_a_small_gpu_works(plan):
    exact, long = ("--set", "dense=source"), ("--max-model-len", 40960)
    with pytest.raises(SystemExit, match="does not fit") as refusal:
        plan(QWEN, *exact, *long)
    length, cards, size = re.search(
        r"--max-model-len (\d+), .* 8 bits.* (\d+) such GPUs .* (\d+) GiB free", str(refusal.value)
    ).groups()
    assert plan(QWEN, *exact, "--max-model-len", length)["gpu"]["bases"] >= 0
    assert "rounded to 8 bits" in " ".join(plan(QWEN, *long)["advice"])
    assert plan(QWEN, *exact, *long, "--split", "pipeline", gpus=cards)
    assert plan(QWEN, *exact, *long, gpu_memory=size)
    with pytest.raises(SystemExit, match="does not fit"):
        plan(QWEN, *exact, "--max-model-len", int(length) + 1024)


def test_the_gpu_that_is_named_will_do(plan):
    with pytest.raises(SystemExit, match="does not fit") as refusal:
        plan(DEEPSEEK, gpu_memory=12)
    size = re.search(r"(\d+) GiB free", str(refusal.value))[1]
    assert plan(DEEPSEEK, gpu_memory=size)["max_model_len"] >= 8192


@pytest.mark.parametrize(("critical", "recipe"), [("auto", "3bit"), (2, "2+1")])
def test_a_count_is_advised_smaller_tiles_and_not_rows(plan, critical, recipe):
    figures = plan(DEEPSEEK, "--set", f"critical={critical}", gpu_memory=48, ram=272)
    assert f"recipe={recipe}." in figures["advice"][1]


def test_short_ram_streams_and_says_how_much_would_do(plan):
    figures = plan(DEEPSEEK, gpu_memory=48)
    ram = re.search(r"(\d+) GiB would hold", figures["advice"][0])[1]
    roomy = plan(DEEPSEEK, "--set", f"recipe={figures['recipe']}", gpu_memory=48, ram=ram)
    assert figures["streamed_bytes"] > 0 == roomy["streamed_bytes"]
    assert plan(DEEPSEEK, gpu_memory=48, ram=ram)["streamed_bytes"] == 0
    assert roomy["simulated"]["decode"]["1"] > 5 * figures["simulated"]["decode"]["1"]


@pytest.mark.parametrize("text", ["32", "32GB", "32 GiB", "32g", "32768mb", " 32. Gi"])
def test_sizes_as_people_type_them(plan, tmp_path, text):
    (tmp_path / "config.json").write_text(json.dumps(config_of(QWEN) | {"num_hidden_layers": 1}))
    figures = plan(tmp_path, gpu_memory=text, ram="1.5 TB", bandwidth="80GB/s")
    assert (
        figures["gpu"]
        == plan(tmp_path, gpu_memory=32)["gpu"]
        != plan(tmp_path, gpu_memory=8)["gpu"]
    )


@pytest.mark.parametrize(
    "changes, words, message",
    [
        ({"num_experts": 0}, [], "No Qwen3MoE layer"),
        ({"model_type": "unheard_of"}, [], "does not recognize this architecture"),
        ({"architectures": ["DbrxForCausalLM"]}, [], "last version with Dbrx"),
        ({"num_attention_heads": "many"}, [], "cannot build"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, [], "bitsandbytes"),
        ({}, ["--set", "recipe=source"], "has none"),
        ({}, ["--set", "token_averaged=true"], "would change nothing"),
        ({}, ["--set", "critical=9"], "Use 0 to 8"),
        ({}, ["--set", "device_budget=100%", "--gpu-memory", "7"], "to spare"),
        ({}, ["--ram", "2", "--gpu-memory", "0"], "every expert on disk"),
        ({}, ["--max-model-len", "50000"], "40,960 tokens at most"),
        ({}, ["--gpus", "3", "--split", "tensor"], "cannot share 64 heads"),
        ({}, ["--gpus", "2", "--gpu-memory", "0"], "no GPU to go by"),
        ({}, ["--quantization", "experts_int8"], "does not work with"),
        ({}, ["--kv-cache-dtype", "fp7"], "cannot build.*fp7"),
        ({}, ["--routing", __file__], "Cannot read routing"),
    ],
)
def test_bad_input_is_named(plan, tmp_path, changes, words, message):
    config = config_of(QWEN) | {"num_hidden_layers": 2} | changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SystemExit, match=message):
        plan(tmp_path, *words)


def test_decoding_is_at_the_context_and_with_the_cache_that_are_asked_for(plan):
    def at(context, *flags):
        return plan(QWEN, "--max-model-len", context, *flags, gpu_memory=48)

    short, long, small = at(1024), at(32768), at(32768, "--kv-cache-dtype", "fp8")
    speeds = [figures["simulated"]["decode"]["1"] for figures in (short, small, long)]
    assert speeds[0] > speeds[1] > speeds[2] and "32768" in long["simulated"]["prefill"]
    assert small["gpu"]["kv"] == pytest.approx(long["gpu"]["kv"] / 2, rel=0.01)
    assert "--kv-cache-dtype fp8" in small["command"]


def test_vllms_quantisation_is_sized_as_our_own_rounding_is(plan):
    ours, theirs = plan(QWEN), plan(QWEN, "--quantization", "fp8")
    assert theirs["gpu"]["dense"] == pytest.approx(ours["gpu"]["dense"], rel=0.01)
    assert "--quantization fp8" in theirs["command"]
    assert "rounded to 8 bits" not in " ".join(theirs["advice"])


def test_each_recipe_on_offer_is_as_it_would_be_planned(plan):
    offers = plan(QWEN)["recipes"]
    assert [row["granite_kl"] for row in offers] == sorted(row["granite_kl"] for row in offers)
    assert offers[0]["streams"] and not offers[-1]["streams"]
    for row in offers[0], offers[-1]:
        figures = plan(QWEN, "--set", f"recipe={row['recipe']}")
        assert (figures["pack_bytes"], figures["streamed_bytes"] > 0) == (
            row["pack_bytes"],
            row["streams"],
        )


def test_the_engines_of_several_gpus_are_left_their_ram(plan):
    for ram in (64, 80, 96):
        figures = plan(QWEN, gpus=2, gpu_memory=48, ram=ram)
        assert sum(figures["ram"].values()) < ram * 2**30


def test_a_lower_level_is_faster(plan):
    levels = (plan(QWEN, "--set", f"quality={level}") for level in ("best", "balanced", "fast"))
    best, balanced, fast = (figures["simulated"]["decode"]["1"] for figures in levels)
    assert best < balanced < fast


def test_a_short_disk_gets_the_route_by_shard(plan):
    roomy, short = (plan(QWEN, free_disk=size, download=0.05) for size in ("1TB", "200GB"))
    source, pack = roomy["source_bytes"], roomy["pack_bytes"]
    assert roomy["first_token"]["download_seconds"] == source / 50e6
    assert (roomy["first_token"]["disk_bytes"], roomy["prepare_command"]) == (source + pack, None)
    assert pack < short["first_token"]["disk_bytes"] < 200e9
    *words, folder = shlex.split(short["prepare_command"])
    assert " ".join(words[1:]) == f"prepare {QWEN} --no-calibration --recipe {short['recipe']} -o"
    assert shlex.split(short["command"])[2] == folder
    assert "are needed" in " ".join(plan(QWEN, free_disk="100GB")["advice"])


def test_modelscope_gives_only_whole_files(plan, monkeypatch):
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "1")
    figures = plan(QWEN, free_disk="200GB")
    assert figures["prepare_command"] is None and "are needed" in " ".join(figures["advice"])


def test_this_machine_is_measured_and_its_speeds_are_called_simulated(plan, capsys, monkeypatch):
    monkeypatch.setattr("vllm_hybrid_moe.capacity.probing.PROBED_BYTES", 2**25)
    main(["plan", str(QWEN), "--gpu-memory", "0"])
    text = capsys.readouterr().out
    assert "Simulated" in text and "no GPU" in text and "\nvllm serve" in text


@pytest.mark.parametrize(("kind", "recipe"), [(Type.Q8_0, "6bit"), (Type.Q4_0, "exact")])
def test_a_gguf_file_is_planned_as_it_will_be_served(tmp_path, plan, kind, recipe):
    build("qwen3_moe").save_pretrained(original := tmp_path / "original")
    file = save_gguf(original, tmp_path / "m.gguf", kind=kind, keys={"tokenizer.ggml.model": "new"})
    (original / "config.json").write_text(
        json.dumps(
            config_of(original)
            | {"dtype": "bfloat16", "quantization_config": {"quant_method": "fp8"}}
        )
    )
    figures, checkpoint = plan(file, "--config", original), Checkpoint(file, config=original)
    pack = open_pack(checkpoint, Settings())
    assert figures["recipe"] == pack.origin.recipe == recipe
    assert figures["pack_bytes"] == pack.nbytes
    assert figures["source_bytes"] == file.stat().st_size
    dense = describe(str(file), config=str(original)).dense
    assert dense.nbytes == pytest.approx(checkpoint.dense_bytes, rel=0.02)
    assert f"{file} --moe-backend hybrid --hf-config-path {original}" in figures["command"]
    with pytest.raises(SystemExit, match=r"tokenizer cannot be taken.*--config"):
        plan(file)
