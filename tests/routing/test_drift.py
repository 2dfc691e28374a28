import numpy as np
import pytest

from vllm_hybrid_moe.routing.drift import HALF_LIFE, MIN_TOKENS, Drift

USUAL, OTHER = np.array([[0.5, 0.5, 0, 0]] * 2), np.array([[0, 0.5, 0.5, 0]] * 2)


def feed(drift, frequencies, *tokens):
    drift.note(frequencies * np.array(tokens)[:, None], np.array(tokens))
    return drift.value


def test_a_step_that_is_half_done_is_no_drift():
    drift = Drift(USUAL)
    assert feed(drift, USUAL, 9 * MIN_TOKENS, 0) is None
    assert feed(drift, USUAL, 0, 9 * MIN_TOKENS) == 0


@pytest.mark.parametrize("steps", [1, 64])
def test_a_long_past_fades_by_tokens_and_not_by_steps(steps):
    drift = Drift(USUAL)
    feed(drift, USUAL, 10**9, 10**9)
    for _ in range(steps):
        feed(drift, OTHER, *[HALF_LIFE // steps] * 2)
    assert drift.value == pytest.approx(0.25)
