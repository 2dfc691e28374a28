"""Real engines on tiny models."""

from contextlib import contextmanager

import torch

# Experts as near to their source as a pack holds, so that any other error shows.
PRECISE = {"dense": "source", "recipe": "4+3", "critical": "all", "pool": "local"}
# The second is prefilled in chunks.
PROMPTS = [
    torch.randint(3, 512, (length,), generator=torch.Generator().manual_seed(length)).tolist()
    for length in (1, 150, 33)
]
ENGINE = {"max_num_batched_tokens": 64, "max_num_seqs": 8, "disable_log_stats": False}


@contextmanager
def engine(folder, settings=PRECISE, **options):
    from vllm import LLM

    options = {"skip_tokenizer_init": True, "moe_backend": "hybrid", **ENGINE, **options}
    llm = LLM(str(folder), additional_config={"hybrid_moe": settings}, **options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def generate(llm, prompts=PROMPTS, **sampling):
    from vllm import SamplingParams

    sampling = {"temperature": 0, "max_tokens": 20, "ignore_eos": True, **sampling}
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    return llm.generate(inputs, SamplingParams(**sampling), use_tqdm=False)


def tokens(llm, prompts=PROMPTS, **sampling):
    return [list(result.outputs[0].token_ids) for result in generate(llm, prompts, **sampling)]


@torch.no_grad()
def mean_error(model, results):
    errors = []
    for result in results:
        answer = result.outputs[0]
        ids = [*result.prompt_token_ids, *answer.token_ids]
        exact = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        served = [*(result.prompt_logprobs or [None])[1:], *answer.logprobs]
        for place, chances in enumerate(served, len(ids) - len(served)):
            errors.append(abs(chances[ids[place]].logprob - exact[place - 1, ids[place]]))
    return torch.tensor(errors).mean()


def is_replayed(llm):
    return all(llm.collective_rpc("step_seconds"))
