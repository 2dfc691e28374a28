"""Each kind of quantised source through vLLM, against Transformers on its decoded weights."""

import pytest
import torch

from support.engines import PRECISE, engine, generate, mean_error
from support.gguf_files import Type, save_gguf
from support.models import tiny_model
from support.servers import client_of, serve
from support.sources import FORMATS, copy_without_weights, save_quantised, save_shards
from support.text import byte_tokenizer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU does not decode the dense layers"),
]

# Mean error of a log-probability, with the experts at 7 bits or exact.
MAX_ERROR = 0.04


@pytest.mark.parametrize(
    "name",
    [
        "fp8-block",
        "gptq",
        "awq",
        "ct-int4-zeros",
        "mxfp4",
        "nvfp4",
        "modelopt-nvfp4",
        "modelopt-fp8",
    ],
)
def test_a_stock_checkpoint_serves(plain, tmp_path, name):
    from transformers import AutoModelForCausalLM

    meant = save_quantised(plain, tmp_path / name, FORMATS[name], shards=2)
    copy_without_weights(plain, tmp_path / "decoded")
    save_shards(tmp_path / "decoded", meant)
    settings = PRECISE if "fp8" in name else PRECISE | {"recipe": "auto"}
    with engine(tmp_path / name, settings) as llm:
        results = generate(llm, logprobs=0, prompt_logprobs=0)
    decoded, original = map(AutoModelForCausalLM.from_pretrained, (tmp_path / "decoded", plain))
    assert mean_error(decoded, results) < MAX_ERROR < mean_error(original, results)


@pytest.mark.parametrize("has_original", [False, True])
def test_a_gguf_file_serves(tmp_path, has_original):
    sizes = {"num_experts": 3, "num_key_value_heads": 2}
    model = tiny_model(plain := tmp_path / "plain", "qwen3_moe", norm_topk_prob=True, **sizes)
    byte_tokenizer().save_pretrained(plain)
    copy_without_weights(plain, tmp_path / "fp8", quantization_config={"quant_method": "fp8"})
    # With the original, a key that the file's own configuration is refused for does not matter.
    options = {"hf_config_path": str(tmp_path / "fp8")} if has_original else {}
    keys = {"{}.novelty": 1} if has_original else {}
    file = save_gguf(plain, tmp_path / "m.gguf", tensors_a_file=10, keys=keys)
    with engine(file, skip_tokenizer_init=False, **options) as llm:
        results = generate(llm, logprobs=0, prompt_logprobs=0)
        assert llm.get_tokenizer().encode("!</s>") == [3, 2]
    assert mean_error(model, results) < MAX_ERROR


def test_a_server_chats_by_the_template_in_a_gguf_file(plain, tmp_path):
    file = save_gguf(plain, tmp_path / "m.gguf", kind=Type.Q8_0)
    with serve(str(file), tmp_path) as server:
        answer = client_of(server).chat.completions.create(
            model=str(file), messages=[{"role": "user", "content": "Hi"}], max_tokens=4
        )
    assert answer.usage.prompt_tokens == len("<user>Hi\n<assistant>")
