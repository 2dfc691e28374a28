import json

import pytest

from support.hub import played_hub
from support.models import tiny_model
from support.text import byte_tokenizer
from vllm_hybrid_moe.cli import main


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """Read only: a Qwen3-MoE in float32, with a tensor for each expert, and a tokenizer."""
    folder = tmp_path_factory.mktemp("sources") / "plain"
    tiny_model(folder, "qwen3_moe", num_experts=3, num_key_value_heads=2)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with played_hub(tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture
def prepare(capsys, tmp_path):
    """Runs the command into `tmp_path / "out"`, and returns its figures."""

    def run(*words, output=tmp_path / "out"):
        capsys.readouterr()
        main(["prepare", *map(str, words), "-o", str(output), "--json"])
        return json.loads(capsys.readouterr().out)

    return run
