"""Record once, then replay for fewer tokens, against the same function in plain torch."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from vllm_hybrid_moe.cpu_engine.native import ops
from vllm_hybrid_moe.cpu_engine.native.matrices import WeightArena
from vllm_hybrid_moe.cpu_engine.native.processor import NotReplayable
from vllm_hybrid_moe.cpu_engine.native.recording import Recording
from vllm_hybrid_moe.errors import HybridMoEError

# Equal, so that nothing can tell the token dimension by its size.
TOKENS = WIDTH = 32
WEIGHT = torch.linspace(-1, 1, WIDTH)


def in_place(x):
    y = x.clone()
    y *= 3
    y += x
    y[:, :4].zero_()
    return y.sigmoid_().div_(4)


def assemble_heads(x):
    heads = x.view(-1, 4, 8)
    out = torch.empty_like(heads)
    out[..., :5] = heads[..., 3:]
    out[..., 5:] = x[:, None, :3]
    return functional.pad(out, [0, 2], value=7)[..., 1:].reshape(-1, 36)


def accumulate(x):
    total = torch.zeros(x.shape)
    total.add_(x, alpha=0.5)
    return total + torch.zeros_like(x)


FUNCTIONS = {
    "residual": lambda x: x + x * 0.22 - 1,
    "swiglu": lambda x: functional.silu(x[..., :16]) * x[..., 16:],
    "shared expert gate": lambda x: torch.sigmoid(x[:, :1]) * x,
    "constants": lambda x: x * (WEIGHT.double().exp().float() + 1) - torch.tensor(2.0),
    "heads as rows": lambda x: (x.view(-1, 8) * WEIGHT[:8]).view(-1, WIDTH).to(torch.float32),
    "cat": lambda x: torch.cat(x.split([20, 12], -1)[::-1], -1),
    "in place": in_place,
    "assemble heads": assemble_heads,
    "accumulate": accumulate,
}


def record(on, function):
    x = torch.zeros(TOKENS, WIDTH)
    with torch.inference_mode(), Recording(on, TOKENS, [x]) as recording:
        y = function(x)
    return x, y, recording


@pytest.mark.parametrize("name", FUNCTIONS)
def test_replay_matches_torch_for_any_number_of_tokens(on, name):
    x, y, recording = record(on, FUNCTIONS[name])
    program = recording.program()
    for tokens in 1, TOKENS, 5:
        x.normal_(generator=torch.Generator().manual_seed(tokens))
        program.run(tokens)
        assert_close(y[:tokens], FUNCTIONS[name](x[:tokens]))


def test_layers_reuse_memory_and_constants_stay_alive(on):
    def model(x):
        for layer, matrix in enumerate(matrices):
            x = x + ops.linear(on, ops.rms_norm(on, x, WEIGHT + layer, 1e-6), matrix, WIDTH, None)
        return x

    matrices = [WeightArena(on).exact(torch.eye(WIDTH).roll(layer, 0)) for layer in range(20)]
    x, y, recording = record(on, model)
    assert sum(map(len, recording.arena._buffers)) <= 4 * x.nbytes
    program = recording.program()
    del recording
    x.normal_(generator=torch.Generator().manual_seed(0))
    expected = model(x[:7])
    program.run(7)
    assert torch.equal(y[:7], expected)
    assert program.seconds().keys() == {"rms_norm", "panel_linear", "elementwise"}


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (torch.tanh, "aten.tanh"),
        (lambda x: x * x[0, 0].item(), "_local_scalar_dense"),
        (lambda x: x.half(), "_to_copy"),
        (lambda x: x.T + x, "strides"),
        (lambda x: torch.cat([x, x]), "along the tokens"),
        (lambda x: x / x, "division"),
        (lambda x: torch.div(x, 2, rounding_mode="floor"), "aten.div"),
        (lambda x: torch.ones(TOKENS, WIDTH).add_(x), "outlives"),
    ],
)
def test_what_cannot_be_replayed_is_named(on, function, reason):
    with pytest.raises(NotReplayable, match=reason):
        record(on, function)
    assert on.recording is None


def test_a_failing_step_and_too_many_tokens_are_reported(on):
    ids, table = torch.zeros(4, dtype=torch.int64), torch.ones(10, 8)
    with Recording(on, 4, [ids]) as recording:
        ops.embed(on, ids, table)
    ids[2] = 10
    recording.program().run(2)
    with pytest.raises(HybridMoEError, match="embedding"):
        recording.program().run(3)
    with pytest.raises(ValueError, match="5 tokens"):
        recording.program().run(5)
