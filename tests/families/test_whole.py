"""Each family's published configuration, shrunk, through vLLM's CUDA loader on a pretended GPU."""

import os
import subprocess
import sys
from multiprocessing.connection import Pipe
from pathlib import Path

import pytest

from support.published import CONFIGS, FAMILIES
from support.servers import user_environment

pytestmark = pytest.mark.slow

# Of the worst matrix at 3+2. The best uniform grid of 5 bits leaves 5.9 %.
WEIGHT_ERROR = 0.065
# Of the worst token. Both sides have the pack's weights, so only int8 activations differ.
ERROR = 0.03


@pytest.fixture(scope="module")
def ask(session_cache):
    ours, theirs = Pipe()
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    command = [sys.executable, "-Pm", "support.pretended_gpu.forks", str(theirs.fileno())]
    environment = user_environment(PYTHONPATH=path, CUDA_VISIBLE_DEVICES="")
    with theirs:
        process = subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()])

    def ask(function, name, **arguments):
        if FAMILIES[name].folder and not CONFIGS:
            pytest.skip("needs the published configurations: set HYBRID_MOE_CONFIGS")
        ours.send((f"support.pretended_gpu.whole:{function}", {"name": name, **arguments}))
        report = ours.recv()
        assert "error" not in report, report["error"]
        return report

    yield ask
    process.kill()
    process.wait()


def check_blocks(report):
    assert report["layers"]
    for layer in report["layers"]:
        # Negating the routed experts shows their part of the output, which shared ones dilute.
        assert layer["block"] < ERROR * min(layer["negated"] / 2, 1)


@pytest.mark.parametrize("name", FAMILIES)
def test_it_loads_whole_and_its_blocks_follow_the_reference(ask, tmp_path, name):
    report = ask("whole", name, folder=tmp_path / "model")
    assert report["missing"] == report["left_over"] == []
    assert max(layer["weights"] for layer in report["layers"]) < WEIGHT_ERROR
    check_blocks(report)


@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
@pytest.mark.parametrize("on_disk", [False, True], ids=["ram", "disk"])
def test_qwens_table_of_n_grams(ask, tmp_path, on_disk, fp8):
    flag = {"disk_offload": True} if on_disk else None
    report = ask("with_table", "qwen4_exp", folder=tmp_path / "model", engram_config=flag, fp8=fp8)
    assert ("DiskOffload" if on_disk else "PinnedHost") in report["kind"]
    assert report["rows_agree"]
    assert report["missing"] == []
    # Loading reads no shard of a table that stays on disk.
    assert [".shard_" in name for name in report["left_over"]] == [True] * 4 * on_disk
    assert max(layer["weights"] for layer in report["layers"]) < WEIGHT_ERROR
    check_blocks(report)


@pytest.mark.parametrize("name", ["deepseek_v4", "kimi_k3"])
def test_those_that_are_published_in_mxfp4_load_so(ask, tmp_path, name):
    report = ask("in_mxfp4", name, folder=tmp_path / "model")
    assert report == {"missing": [], "left_over": [], "formats": ["mxfp4"]}


@pytest.mark.parametrize("kind", ["nvfp4", "modelopt-nvfp4", "modelopt-fp8"])
def test_dense_layers_in_nvfp4_or_modelopts_fp8_load(ask, tmp_path, kind):
    report = ask("quantised", "qwen3_moe", folder=tmp_path / "model", kind=kind)
    # Of the scales that vLLM can use in attention, only ModelOpt stores any.
    unstored = ("attn.q_scale", "attn.prob_scale") if "modelopt" in kind else ("self_attn.attn.",)
    assert [n for n in report["missing"] if not any(part in n for part in unstored)] == []
    assert report["left_over"] == []
    assert ("nvfp4" in report["format"]) == ("nvfp4" in kind)


def test_mistrals_own_files_beside_the_usual_ones_are_passed_over(ask, tmp_path):
    index = {"weight_map": {"lm_head.weight": "model.safetensors"}}
    files = {
        "params.json": {},
        "consolidated.safetensors": {},
        "model.safetensors.index.json": index,
    }
    check_blocks(ask("whole", "mixtral", folder=tmp_path / "model", files=files))


def test_a_draft_with_other_experts_a_token_is_refused(ask, tmp_path):
    speculation = {"method": "dspark", "num_speculative_tokens": 5}
    report = ask("with_draft", "deepseek_v41", folder=tmp_path / "model", speculation=speculation)
    assert "draft has 3 experts a token" in report["refusal"]


def test_a_missing_tensor_and_a_stray_one_are_seen(ask, tmp_path):
    """vLLM's own loader for Step notices neither."""
    renamed = {r"0\.self_attn\.o_proj": "0.self_attn.stray"}
    report = ask("whole", "step3p5", folder=tmp_path / "model", renamed=renamed)
    assert report["missing"] == ["model.layers.0.self_attn.o_proj.weight"]
    assert report["left_over"] == ["model.layers.0.self_attn.stray.weight"]
