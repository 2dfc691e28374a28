"""Running a model's whole forward pass, for any batch, as one native call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from vllm.forward_context import set_forward_context
from vllm.logger import init_logger
from vllm.sequence import IntermediateTensors

from vllm_hybrid_moe.cpu_engine.attention import CpuEngineAttentionBackend
from vllm_hybrid_moe.cpu_engine.layers import processor_for
from vllm_hybrid_moe.cpu_engine.native import ops
from vllm_hybrid_moe.cpu_engine.native.processor import NotReplayable, Processor
from vllm_hybrid_moe.cpu_engine.native.recording import Recording
from vllm_hybrid_moe.cpu_engine.runner import CpuEngineRunner
from vllm_hybrid_moe.plugin.method import HybridMethod

logger = init_logger(f"vllm.{__name__}")

TRIAL_TOKENS = 3

Output: TypeAlias = Tensor | IntermediateTensors


def _tensors(output: Output | None) -> list[Tensor]:
    if output is None:
        return []
    return [output] if isinstance(output, Tensor) else list(output.tensors.values())


@contextmanager
def _experts_as_ops(model: torch.nn.Module, on: Processor) -> Iterator[None]:
    """A recording would not see a layer's own call to the pool."""
    methods = (getattr(module, "quant_method", None) for module in model.modules())
    layers = {m: m.moe_layer for m in methods if isinstance(m, HybridMethod) and m.is_monolithic}
    for method, layer in layers.items():
        method.moe_layer = partial(ops.run_experts, on, layer.address)
    try:
        yield
    finally:
        for method, layer in layers.items():
            method.moe_layer = layer


class Replay:
    """Stands in for the model's `forward`. Its inputs are the runner's own buffers."""

    def __init__(self, runner: CpuEngineRunner) -> None:
        self._runner, self._on = runner, processor_for(runner.vllm_config)
        self._forward: Callable[..., Output] = runner.model.forward
        self._ids = torch.zeros(runner.max_num_tokens, dtype=torch.int64)
        recording, self._output = self._trace(runner.max_num_tokens, execute=False)
        self.program = recording.program()
        self._try_out()

    def __call__(self, input_ids: Tensor | None, positions: Tensor, **_: Any) -> Output:
        tokens = len(positions)
        if input_ids is not None:
            self._ids[:tokens] = input_ids
        self.program.run(tokens)
        return self._output[:tokens]

    def _trace(self, tokens: int, execute: bool) -> tuple[Recording, Output]:
        runner, on = self._runner, self._on
        buffers = runner.input_buffers
        sequences = runner.sequences(buffers.query_start_loc, buffers.seq_lens)
        received = runner.intermediate_tensors
        inputs = {
            "input_ids": self._ids[:tokens] if runner.is_first_pp_rank else None,
            "positions": buffers.positions[:tokens],
            "intermediate_tensors": None if received is None else received[:tokens],
            "inputs_embeds": None,
        }
        varying = [self._ids, buffers.positions, *_tensors(received)]
        if served := getattr(runner.model, "hybrid_moe", None):
            varying.append(served.flags)

        with (
            set_forward_context(sequences, runner.vllm_config, num_tokens=tokens),
            _experts_as_ops(runner.model, on),
            Recording(on, tokens, varying, execute) as recording,
        ):
            return recording, self._forward(**inputs)

    def _try_out(self) -> None:
        """Catches what a recording cannot see: Python that reads a tensor, or the batch's size."""
        runner, tokens = self._runner, min(TRIAL_TOKENS, self.program.max_num_tokens)
        buffers, generator = runner.input_buffers, torch.Generator().manual_seed(0)
        # One request, in the null block, to which the block tables point until the first step.
        buffers.query_start_loc[1] = buffers.seq_lens[0] = tokens
        buffers.positions[:tokens] = torch.arange(tokens)

        def outputs_of(run: Callable[[], Output]) -> list[Tensor]:
            generator.manual_seed(0)
            self._ids[:tokens].random_(runner.vocab_size, generator=generator)
            for received in _tensors(runner.intermediate_tensors):
                received[:tokens].normal_(generator=generator)
            return [tensor.clone() for tensor in _tensors(run())]

        direct = outputs_of(lambda: self._trace(tokens, execute=True)[1])
        replayed = outputs_of(lambda: self(None, buffers.positions[:tokens]))
        if not all(map(torch.equal, direct, replayed)):
            raise NotReplayable("work that a recording does not capture")


def _obstacle(runner: CpuEngineRunner) -> str | None:
    backends = {group.backend for groups in runner.attn_groups for group in groups}
    obstacles = {
        "--enforce-eager": runner.model_config.enforce_eager,
        "tensor or data parallelism": runner.parallel_config.tensor_parallel_size > 1
        or runner.dp_size > 1,
        "device_budget": hasattr(runner.model, "hybrid_moe")
        and runner.model.hybrid_moe.experts.workspace,
        "LoRA": runner.lora_config,
        "pooling": runner.is_pooling_model,
        "multimodal input": runner.uses_inputs_embeds or runner.model_config.uses_mrope,
        "a variant of attention": backends != {CpuEngineAttentionBackend},
    }
    return next((name for name, is_present in obstacles.items() if is_present), None)


@torch.inference_mode()
def install_replay(runner: CpuEngineRunner) -> Replay | None:
    try:
        if obstacle := _obstacle(runner):
            raise NotReplayable(obstacle)
        replay = Replay(runner)
    except NotReplayable as reason:
        logger.warning("Each step runs op by op from Python, which is slower, due to %s.", reason)
        return None
    runner.model.forward = replay
    # The recorded steps read the runner's buffers, and need no description of them.
    runner.model_state.prepare_attn = lambda *_: None
    logger.info("Each step replays %d native ops in one call.", len(replay.program))
    return replay
