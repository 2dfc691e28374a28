"""Sharing out base and residual bits among matrices, under a mean budget for each."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from vllm_hybrid_moe.calibrate.rounding import BASE_WEIGHT
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import (
    BASE_BITS,
    COVER_STEP,
    GROUP,
    PLANE_BITS,
    RESIDUAL_BITS,
    TRELLIS_ERRORS,
)

# Roughly an expert's relative squared error after error-compensated rounding, on Granite: by base
# bits, then by residual bits. One scale serves both readings, so 2+3 is worse than 3+2.
ERRORS = {
    2: (0.21, 0.047, 0.015, 0.0054),
    3: (0.065, 0.014, 0.0041, 0.0013),
    4: (0.018, 0.0038, 0.0011, 0.0004),
}
# An expert's own sensitivity is believed in full by no amount of text, since other text would give
# another, and by half of that with this many traced tokens.
MAX_TRUST, HALF_TRUST_TOKENS = 0.8, 100
_PROJECTION_SIZES = np.array([2, 1]) / 3
_BISECTIONS = 24
# Other text uses the experts differently, so each counts as used this share of the mean more.
PRIOR_USE = 0.5


class MeanRecipe(NamedTuple):
    """The most bits for each weight, on average and scales aside."""

    base: float
    residual: float

    def __str__(self) -> str:
        return f"{self.base:g}+{self.residual:g}"

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            base, residual = map(float, text.split("+"))
        except ValueError:
            base = residual = -1
        if not (BASE_BITS[0] <= base <= BASE_BITS[-1] and 0 <= residual <= RESIDUAL_BITS[-1]):
            raise HybridMoEError(
                f"The recipe cannot be {text!r}. Give mean base bits (2 to 4) plus mean residual "
                'bits (0 to 3), such as "2.4+2.1", or a size from "2bit" to "6bit".'
            )
        return cls(base, residual)


def expert_sensitivities(surveys: Sequence[Tensor]) -> np.ndarray:
    """[expert, projection], from one layer's surveys: the KL at stake each time an expert is used.

    Use counts for nothing: a busy expert gains more from a bit, and has to read it as much more.
    """
    counts = np.array([[len(survey)] for survey in surveys])
    sums = np.stack([survey.double().sum(0).numpy() for survey in surveys])
    layer_mean = sums.sum(0) / counts.sum() + 1e-30
    own = np.clip(sums / np.maximum(counts, 1) / layer_mean, 1e-2, 1e2)
    return layer_mean * own ** (MAX_TRUST * counts / (counts + HALF_TRUST_TOKENS))


def depth_factors(layers: int) -> np.ndarray:
    """[layer, 1, 1]. A gradient cannot see an error change the choices of the routers above it.

    On Granite, a layer's measured KL is three times the predicted at the bottom and equals it at
    the top.
    """
    return 1 + 2 * np.linspace(1, 0, layers)[:, None, None] ** 2


def _least_price(affordable: Callable[[float], bool]) -> float:
    low, high = -30.0, 30.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (low, middle) if affordable(np.exp(middle)) else (middle, high)
    return np.exp(high)


def allocate(sensitivity: np.ndarray, recipe: MeanRecipe) -> np.ndarray:
    """uint8 [..., projection, (base, residual)], for `sensitivity` [..., projection].

    Each matrix takes the bits that are best for it at a price for a base bit and one for any bit.
    The prices are the lowest that keep to the budget.
    """
    choices = np.array([(base, residual) for base in BASE_BITS for residual in RESIDUAL_BITS])
    errors = np.array([BASE_WEIGHT * ERRORS[b][0] + ERRORS[b][r] for b, r in choices])
    worth = sensitivity / _PROJECTION_SIZES
    harm = np.clip(worth / np.median(worth), 1e-6, 1e6)[..., None] * errors

    def choose(base_price: float, price: float) -> np.ndarray:
        return choices[(harm + base_price * choices[:, 0] + price * choices.sum(1)).argmin(-1)]

    def within(bits: np.ndarray, budget: float) -> bool:
        return bool((bits @ _PROJECTION_SIZES).mean() <= budget + 1e-9)

    def spend(base_price: float) -> np.ndarray:
        price = _least_price(lambda price: within(choose(base_price, price).sum(-1), sum(recipe)))
        return choose(base_price, price)

    return spend(_least_price(lambda price: within(spend(price)[..., 0], recipe.base))).astype("u1")


def step_shares(worth: Tensor, uses: np.ndarray) -> np.ndarray:
    """[expert, step]: of a layer's output, about what each COVER_STEP rows of every block carry.

    `worth` is [expert, neuron], in falling order.
    """
    steps = np.array_split(worth.double().numpy() + 1e-30, GROUP // COVER_STEP, 1)
    sums = np.stack([step.sum(1) for step in steps], 1)
    return sums / sums.sum(1, keepdims=True) * (uses / uses.mean() + PRIOR_USE)[:, None]


def allocate_rows(stakes: np.ndarray, bits: float, input_matrices: int) -> np.ndarray:
    """uint8 [..., projection, second or third plane], for `stakes` [..., projection, step].

    Planes are dealt to steps of rows by the KL that they save for each byte.
    """
    sizes = np.array([input_matrices, 1])[:, None, None]
    savings = -np.diff(TRELLIS_ERRORS[1:])[:, None]
    gains = np.minimum.accumulate(stakes, -1)[..., None, :] * savings / sizes
    order, costs = np.argsort(-gains, None, "stable"), np.broadcast_to(sizes, gains.shape).ravel()
    budget = (bits / PLANE_BITS - 1) * costs.sum() / len(savings)
    is_kept = np.zeros(gains.size, bool)
    is_kept[order] = costs[order].cumsum() <= budget
    return (is_kept.reshape(gains.shape).sum(-1) * COVER_STEP).astype(np.uint8)
