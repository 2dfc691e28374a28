"""Each kind of quantised source through vLLM, against Transformers on its decoded weights."""

import pytest
import torch

from support.engines import PRECISE, engine, generate, mean_error
from support.sources import FORMATS, copy_without_weights, save_quantised, save_shards

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU does not decode the dense layers"),
]

# Mean error of a log-probability, with the experts at 7 bits or exact.
MAX_ERROR = 0.04


@pytest.mark.parametrize("name", ["fp8-block", "gptq", "awq", "ct-int4-zeros", "mxfp4"])
def test_a_stock_checkpoint_serves(plain, tmp_path, name):
    from transformers import AutoModelForCausalLM

    meant = save_quantised(plain, tmp_path / name, FORMATS[name], shards=2)
    copy_without_weights(plain, tmp_path / "decoded")
    save_shards(tmp_path / "decoded", meant)
    settings = PRECISE if name == "fp8-block" else PRECISE | {"recipe": "auto"}
    with engine(tmp_path / name, settings) as llm:
        results = generate(llm, logprobs=0, prompt_logprobs=0)
    decoded, original = map(AutoModelForCausalLM.from_pretrained, (tmp_path / "decoded", plain))
    assert mean_error(decoded, results) < MAX_ERROR < mean_error(original, results)
