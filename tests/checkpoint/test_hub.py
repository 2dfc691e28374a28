"""Models from the hub, which a server on loopback plays."""

import shutil

import pytest
from huggingface_hub import constants, snapshot_download
from safetensors.torch import load_file, save_file

from support.gguf_files import Type, save_gguf
from support.hub import NAME
from support.sources import FORMATS, copy_without_weights, save_quantised, save_shards
from vllm_hybrid_moe.checkpoint.reader import PACK_FILE, Checkpoint
from vllm_hybrid_moe.cli import main
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pack.store import open_pack


def assert_as_if_local(prepare, hub, *words):
    local = hub.output.with_name("local")
    prepare(*words, "--no-calibration", output=local)
    ours, theirs = (open_pack(Checkpoint(folder), Settings()) for folder in (hub.output, local))
    ours.verify()
    assert (ours.fingerprint, ours.origin[1:]) == (theirs.fingerprint, theirs.origin[1:])
    names = {path.name for path in local.iterdir()} - {PACK_FILE}
    assert {path.name for path in hub.output.iterdir()} - {PACK_FILE} == names
    assert all((hub.output / name).read_bytes() == (local / name).read_bytes() for name in names)
    assert not list(hub.output.with_name("hub-cache").rglob("*.safetensors"))


@pytest.mark.parametrize(("name", "knows_ranges"), [("fp8-block", True), ("ct-int4", False)])
def test_each_shard_is_fetched_once_and_dropped(plain, hub, prepare, name, knows_ranges):
    save_quantised(plain, hub.root, FORMATS[name], shards=7)
    hub.knows_ranges = knows_ranges
    prepare(NAME, "--no-calibration")
    # Two, since the cuts fall inside experts.
    assert list(hub.fetched.values()) == [1] * 7 and hub.max_held == 2
    assert_as_if_local(prepare, hub, hub.root)


def test_split_gguf_files_in_a_subfolder(plain, hub, prepare):
    (hub.root / "Q8_0").mkdir(parents=True)
    first = save_gguf(plain, hub.root / "Q8_0" / "m.gguf", kind=Type.Q8_0, tensors_a_file=3)
    prepare(f"{NAME}/Q8_0/{first.name}", "--config", plain, "--no-calibration")
    assert list(hub.fetched.values()) == [1] * 9 and hub.max_held == 1
    assert_as_if_local(prepare, hub, first, "--config", plain)


def test_a_broken_run_goes_on_from_its_last_whole_layer(plain, hub, prepare):
    save_quantised(plain, hub.root, FORMATS["fp8-block"], shards=7)
    hub.refused = "model-00006-of-00007.safetensors"
    with pytest.raises(SystemExit, match=f"(?s)could not be fetched.*{hub.refused}"):
        prepare(NAME, "--no-calibration")
    assert not (hub.output / PACK_FILE).exists()
    hub.refused = None
    prepare(NAME, "--no-calibration")
    assert [hub.fetched[f"model-0000{n}-of-00007.safetensors"] for n in (1, 2, 3)] == [1, 1, 1]
    assert_as_if_local(prepare, hub, hub.root)


def test_mistakes_are_found_before_any_shard_is_fetched(plain, hub, prepare):
    with pytest.raises(
        SystemExit, match="'someone/else' is not a folder, and could not be fetched"
    ):
        prepare("someone/else", "--no-calibration")
    copy_without_weights(plain, hub.root)
    tensors = load_file(plain / "model.safetensors")
    del tensors["model.layers.1.mlp.experts.2.up_proj.weight"]
    save_shards(hub.root, tensors, 3)
    with pytest.raises(SystemExit, match="lacks the up weights of expert 2 in layer 1"):
        prepare(NAME, "--no-calibration")
    (hub.root / "model-00003-of-00003.safetensors").unlink()
    with pytest.raises(SystemExit, match=r"00003-of-00003.* is missing"):
        prepare(NAME, "--no-calibration")
    assert not hub.fetched


@pytest.mark.parametrize("fault", ["429", "503", "cut header", "cut listing"])
def test_a_passing_fault_is_waited_out(plain, hub, prepare, fault):
    shutil.copytree(plain, hub.root)
    hub.faults.add(fault)
    prepare(NAME, "--no-calibration")
    assert not hub.faults
    assert_as_if_local(prepare, hub, hub.root)


@pytest.mark.parametrize("fault", ["429", "cut listing"])
def test_a_whole_download_waits_too(plain, hub, fault):
    shutil.copytree(plain, hub.root)
    hub.faults.add(fault)
    assert Checkpoint(NAME).identity == Checkpoint(plain).identity and not hub.faults


@pytest.mark.parametrize(
    "lacking",
    [
        "unused.json",
        "generation_config.json",
        "tokenizer_config.json",
        "chat.jinja",
        "model.safetensors",
    ],
)
def test_offline_only_a_file_that_changes_answers_is_missed(plain, hub, monkeypatch, lacking):
    shutil.copytree(plain, hub.root)
    for name in ("unused.json", "chat.jinja"):
        (hub.root / name).write_text("{}")
    snapshot_download(NAME, ignore_patterns=lacking)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    if lacking == "unused.json":
        assert Checkpoint(NAME).identity == Checkpoint(plain).identity
    else:
        with pytest.raises(HybridMoEError, match=f"missing .{lacking}"):
            Checkpoint(NAME)


def test_a_revision_is_converted_and_is_the_reference_afterwards(plain, hub, prepare, capsys):
    older = shutil.copytree(plain, hub.branch, copy_function=shutil.copyfile)
    shutil.copytree(plain, hub.root)
    tensors = load_file(plain / "model.safetensors")
    save_file({name: values * 2 for name, values in tensors.items()}, older / "model.safetensors")
    Checkpoint(NAME)  # The main branch in the cache must not stand in for it.
    prepare(NAME, "--revision", "refs/pr/1", "--no-calibration")
    origin = Pack(hub.output / PACK_FILE).origin
    assert origin.source == f"{NAME}@refs/pr/1" and origin.identity == Checkpoint(older).identity
    # It refuses any source with another identity.
    main(["eval", str(hub.output), "--text", __file__, "--window", "8", "--windows", "1"])
    hub.asked.clear()
    main(
        [
            "plan",
            NAME,
            "--revision",
            "refs/pr/1",
            "--ram=64GB",
            "--cores=8",
            "--bandwidth=50",
            "--gpu-memory=0",
        ]
    )
    assert "hybrid --revision refs/pr/1" in capsys.readouterr().out
    assert hub.asked and not any(path.endswith((NAME, "main")) for path in hub.asked)
    with pytest.raises(SystemExit, match="Revision Not Found"):
        main(["eval", NAME, "--revision", "none", "--text", __file__])
    with pytest.raises(SystemExit, match="--revision is for the hub"):
        prepare(plain, "--revision", "main")


def test_modelscope_is_asked_in_its_place(plain, hub, prepare, monkeypatch):
    shutil.copytree(plain, hub.root)
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    prepare(NAME, "--no-calibration")
    assert all(path.startswith("/api/v1/") for path in hub.asked)
    assert_as_if_local(prepare, hub, hub.root)
    with pytest.raises(SystemExit, match="could not be fetched"):
        prepare("someone/else", "--no-calibration", output=hub.output.with_name("other"))
    with pytest.raises(SystemExit, match="only whole"):
        main(["plan", f"{NAME}/m.gguf"])
