"""Comparing the answers of two servers of one model."""

import numpy as np

from support.servers import client_of

PROMPT = "The river rises in the hills to the north of the town, and flows past the mill to"
# Noise of 1e-7 on each layer's result moves Granite's log-probabilities by about 0.025, since int8
# activations then round the other way. Dropping one of two shards in one layer alone costs 0.26.
ROUNDING = 0.05


def complete(server, prompt=PROMPT, **options):
    client = client_of(server).with_options(timeout=300)
    model = client.models.list().data[0].id
    return client.completions.create(model=model, prompt=prompt, temperature=0, **options)


def log_probabilities(server):
    """Of each of the prompt's tokens, and of the likeliest in its place."""
    (choice,) = complete(server, max_tokens=1, extra_body={"prompt_logprobs": 5}).choices
    places = enumerate(choice.prompt_logprobs[1:])
    return {(n, token): own["logprob"] for n, place in places for token, own in place.items()}


def assert_same_up_to_rounding(server, single):
    ours, theirs = map(log_probabilities, (server, single))
    errors = np.abs([ours[key] - theirs[key] for key in ours.keys() & theirs.keys()])
    print(
        f"{len(errors)} log-probabilities differ by {errors.mean():.4f}, at most {errors.max():.4f}"
    )
    assert len(errors) > 0.9 * len(theirs)
    assert errors.mean() < ROUNDING
