import json
import shutil
from types import SimpleNamespace

import pytest

from support.models import tiny_model
from support.text import byte_tokenizer, made_up_lines
from vllm_hybrid_moe.calibrate.allocation import MeanRecipe
from vllm_hybrid_moe.calibrate.prepare import prepare
from vllm_hybrid_moe.cli import main


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A checkpoint with a tokenizer, the same model in Transformers, and two texts."""
    root = tmp_path_factory.mktemp("calibrate")
    model = tiny_model(root / "source", "qwen3_moe", num_experts_per_tok=4, norm_topk_prob=True)
    byte_tokenizer().save_pretrained(root / "source")
    for seed, name in enumerate(("calibration", "fresh")):
        (root / name).write_text("\n".join(made_up_lines(80, seed)), encoding="utf-8")
    return SimpleNamespace(
        folder=root / "source", model=model, calibration=root / "calibration", fresh=root / "fresh"
    )


@pytest.fixture(scope="session")
def prepared(tiny):
    """In the nested format, and read only."""
    folder = tiny.folder.with_name("prepared")
    prepare(str(tiny.folder), folder, tiny.calibration, MeanRecipe(2.4, 2.1), windows=8, workers=1)
    return folder


@pytest.fixture
def own_copy(prepared, tmp_path):
    return shutil.copytree(prepared, tmp_path / "prepared")


@pytest.fixture
def command(capsys):
    def run(*words):
        capsys.readouterr()
        main([*map(str, words), "--json"])
        return json.loads(capsys.readouterr().out)

    return run
