"""Comparing the answers of two servers of one model."""

import numpy as np

from support.servers import client_of

PROMPT = "The river rises in the hills to the north of the town, and flows past the mill to"
# Rounding differs where sums are split, and then int8 activations round to other neighbours.
# Dropping one unit's share would cost whole nats.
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
