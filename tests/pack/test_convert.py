"""What converting says about a source that was rounded before."""

import pytest

from support.models import tiny_model
from support.sources import FORMATS, save_quantised
from vllm_hybrid_moe.checkpoint import reader as checkpoint


@pytest.mark.parametrize(("name", "warnings"), [("gptq-reordered", 1), ("fp8-block", 0)])
def test_four_bits_that_cannot_be_kept_get_a_warning(tmp_path, monkeypatch, name, warnings):
    tiny_model(tmp_path / "plain", "qwen3_moe", num_experts=3, num_key_value_heads=2)
    save_quantised(tmp_path / "plain", tmp_path / name, FORMATS[name])
    said = []
    monkeypatch.setattr(
        checkpoint.logger, "warning", lambda text, *values: said.append(text % values)
    )
    assert checkpoint.Checkpoint(tmp_path / name).four_bit is None
    assert len(said) == warnings
    assert all("activation order" in text for text in said)
