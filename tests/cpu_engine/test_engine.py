"""Real engines on tiny models, against Transformers."""

import json
import re

import pytest
import torch

from support.engines import PRECISE, PROMPTS, engine, generate, is_replayed, mean_error, tokens
from support.models import GRANITE, tiny_model
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.pool.cluster import start_ray

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="the platform yields to a GPU"),
]

# Mean error of a log-probability. A dense model differs only by its fp16 KV cache.
MOE_ERROR, DENSE_ERROR = 0.04, 0.003


def check_against(model, llm, max_error=MOE_ERROR):
    assert mean_error(model, generate(llm, logprobs=0, prompt_logprobs=0)) < max_error


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    from transformers import AutoTokenizer

    folder, tokenizer = tmp_path_factory.mktemp("qwen"), AutoTokenizer.from_pretrained(GRANITE)
    tokenizer.save_pretrained(folder)
    return folder, tiny_model(folder, "qwen3_moe", vocab_size=len(tokenizer), num_key_value_heads=2)


@pytest.fixture(scope="module")
def llm(qwen):
    with engine(qwen[0], skip_tokenizer_init=False) as llm:
        yield llm


def test_replay_matches_transformers(qwen, llm):
    check_against(qwen[1], llm)
    assert is_replayed(llm)


def test_a_cached_prefix_and_a_smaller_batch_change_no_token(llm):
    llm.reset_prefix_cache()
    together = tokens(llm)
    (again,) = generate(llm, PROMPTS[1:2])
    assert again.num_cached_tokens == 144
    assert list(again.outputs[0].token_ids) == together[1]


def test_each_level_has_its_own_cached_prefixes(llm):
    def cached(level):
        (result,) = generate(llm, PROMPTS[1:2], extra_args={"hybrid_moe_quality": level})
        return result.num_cached_tokens

    llm.reset_prefix_cache()
    assert list(map(cached, ["fast", "balanced", "best", "best"])) == [0, 0, 0, 144]


def test_numbers_that_no_worker_could_hold(llm):
    with pytest.raises(Exception, match="seed must be"):
        tokens(llm, seed=2**63)
    with pytest.raises(Exception, match="Expected `int"):
        tokens(llm, max_tokens=10.0)
    assert tokens(llm, max_tokens=2**40, stop_token_ids=[7], logit_bias={7: 100})[0] == [7]


def test_seeds(llm):
    first = tokens(llm, temperature=1, seed=1)
    assert tokens(llm, PROMPTS[2:], temperature=1, seed=1) == first[2:]
    assert tokens(llm, temperature=1, seed=2) != first
    assert tokens(llm, temperature=1) != tokens(llm, temperature=1)


def test_truncation(llm):
    greedy = tokens(llm)
    for narrow in {"top_p": 1e-9}, {"top_k": 1}, {"min_p": 1.0}:
        assert tokens(llm, temperature=1, **narrow) == greedy
    answer = generate(llm, temperature=2, top_k=3, seed=0, logprobs=0, max_tokens=40)[0].outputs[0]
    assert {next(iter(chances.values())).rank for chances in answer.logprobs} == {1, 2, 3}


def test_bias_and_penalties(llm):
    assert tokens(llm, logit_bias={7: 100})[0] == [7] * 20
    few = {"allowed_token_ids": list(range(600, 620))}
    assert len(set(tokens(llm, **few)[0])) < 20
    answer = tokens(llm, logit_bias={7: 100, 8: 100}, frequency_penalty=2)[0]
    assert set(answer) == {7, 8} and abs(answer.count(7) - 10) <= 2
    repeated = tokens(
        llm, logit_bias=dict.fromkeys(range(600, 620), 50), repetition_penalty=9, **few
    )
    assert sorted(repeated[0]) == list(range(600, 620))


def test_stopping(llm):
    text = generate(llm)[0].outputs[0].text
    stop = text[25:31]
    assert generate(llm, stop=[stop])[0].outputs[0].text == text[: text.index(stop)]
    eager_to_stop = {"logit_bias": {7: 100}, "stop_token_ids": [7]}
    assert [len(answer) for answer in tokens(llm, min_tokens=5, **eager_to_stop)] == [6] * 3


def structured(llm, **form):
    from vllm.sampling_params import StructuredOutputsParams

    options = {"temperature": 1, "seed": 3, "max_tokens": 200, "ignore_eos": False}
    answers = tokens(llm, structured_outputs=StructuredOutputsParams(**form), **options)
    return llm.get_tokenizer().batch_decode(answers, skip_special_tokens=True)


def test_structured_output(llm):
    for text in structured(llm, regex="[0-9]{3}-[ab]{4}"):
        assert re.fullmatch("[0-9]{3}-[ab]{4}", text)
    for text in structured(llm, json={"enum": [{"x": 1}, [True]]}):
        assert json.loads(text) in ({"x": 1}, [True])


def test_speculation_changes_no_token(qwen, llm):
    ngram = {
        "method": "ngram",
        "num_speculative_tokens": 3,
        "prompt_lookup_min": 1,
        "prompt_lookup_max": 3,
    }
    few = {"allowed_token_ids": [600, 601, 602], "max_tokens": 40}
    samplings = [few, {**few, "temperature": 1, "seed": 5, "frequency_penalty": 0.5}]
    with engine(qwen[0], skip_tokenizer_init=False, speculative_config=ngram) as speculating:
        for sampling in samplings:
            assert tokens(speculating, **sampling) == tokens(llm, **sampling)
        assert structured(speculating, regex="[01]{40}") == structured(llm, regex="[01]{40}")
        # All of this prompt is cached but its last token, so the scheduler pads it with drafts.
        assert (
            mean_error(qwen[1], generate(speculating, PROMPTS[2:], logprobs=0, **few)) < MOE_ERROR
        )
        counts = {m.name: m.value for m in speculating.get_metrics() if hasattr(m, "value")}
    accepted = counts["vllm:spec_decode_num_accepted_tokens"]
    assert 20 < accepted < counts["vllm:spec_decode_num_draft_tokens"]


def test_latent_attention_shared_experts_and_8_bit_layers(tmp_path):
    model = tiny_model(tmp_path, "deepseek_v3")
    with engine(tmp_path, {**PRECISE, "dense": "auto"}) as llm:
        check_against(model, llm, 2 * MOE_ERROR)
        assert is_replayed(llm)


def test_a_model_with_an_unknown_op_runs_eagerly_with_its_window_and_soft_cap(tmp_path):
    model = tiny_model(tmp_path, "gemma2")
    model.set_attn_implementation("eager")  # the others ignore the soft cap
    with engine(tmp_path, moe_backend="auto") as llm:
        check_against(model, llm, DENSE_ERROR)
        assert not is_replayed(llm)


def test_tensor_parallelism(qwen):
    with engine(qwen[0], tensor_parallel_size=2) as llm:
        check_against(qwen[1], llm)


def test_a_pipeline_on_ray_from_a_program_that_has_a_ray_of_its_own(qwen, llm, monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    start_ray()
    with engine(qwen[0], pipeline_parallel_size=2, distributed_executor_backend="ray") as staged:
        assert tokens(staged, temperature=1, seed=1) == tokens(llm, temperature=1, seed=1)
        assert is_replayed(staged)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"moe_backend": "auto"}, "Pass `--moe-backend hybrid`"),
        ({"kv_cache_dtype": "fp8"}, "fp8 KV cache"),
        ({"block_size": 8}, "block size of 8"),
        ({"enable_prompt_embeds": True}, "prompt embeddings"),
    ],
)
def test_what_the_platform_lacks_is_refused_by_name(qwen, options, message):
    with pytest.raises(HybridMoEError, match=message), engine(qwen[0], **options):
        pass


def test_a_gpu_out_of_reach_is_announced(qwen, monkeypatch, caplog):
    from vllm import EngineArgs

    from vllm_hybrid_moe.cpu_engine import platform

    monkeypatch.setattr(platform, "nvidia_gpus", lambda: ["0000:3b:00.0"])
    monkeypatch.setattr(platform.logger, "handlers", [caplog.handler])
    EngineArgs(str(qwen[0]), moe_backend="hybrid").create_engine_config()
    assert "GPU (PCI 0000:3b:00.0) that vLLM cannot reach" in caplog.text
