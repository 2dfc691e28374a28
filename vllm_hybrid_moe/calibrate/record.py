"""One pass up the unquantised model, and for a few windows one pass down, a layer at a time.

Going up leaves each MoE layer's inputs and routing. Going down leaves the gradient, at the
experts' output, of the log-likelihood of tokens drawn from the model itself. The mean outer
product of that gradient is the Fisher matrix: an output error e costs e·F·e / 2 in KL.
"""

import torch
from torch import Tensor
from tqdm import tqdm

from vllm_hybrid_moe.calibrate.model import StagedModel, batches
from vllm_hybrid_moe.calibrate.work import WorkFolder
from vllm_hybrid_moe.checkpoint.reader import Checkpoint


def recorded_layers(source: Checkpoint) -> list[int]:
    """Transformers' model has no prediction layers, so nothing is known of their inputs."""
    return [layer for layer in source.layers if layer < source.family.depth]


def record_inputs(model: StagedModel, windows: Tensor, traced: int, work: WorkFolder) -> None:
    """`record_gradients` may follow for the first `traced` windows."""
    depth = len(model.layers)
    done = max((index for index in range(depth + 1) if work.has(f"stream-{index}")), default=0)
    stream = work.load(f"stream-{done}")["stream"] if done else model.embed(windows).cpu()
    run = model.hook.run
    seen: list[tuple[Tensor, ...]] = []

    def watched(layer: int, x: Tensor, experts: Tensor, gates: Tensor, flags: Tensor) -> Tensor:
        seen.append((x.bfloat16().cpu(), experts.short().cpu(), gates.cpu(), flags))
        return run(layer, x, experts, gates, flags)

    for index in tqdm(range(done, depth), "Recording", depth, initial=done, unit="layer"):
        work.save(f"traced-{index}", stream=stream[:traced])
        with model.using(watched):
            for batch in batches(stream):
                batch.copy_(model.advance(batch, range(index, index + 1)))
        if seen:
            x, experts, gates, flags = map(torch.cat, zip(*seen, strict=True))
            work.save(f"inputs-{index}", x=x, experts=experts, gates=gates, flags=flags)
            seen.clear()
        work.save(f"stream-{index + 1}", stream=stream)
        work.drop(f"stream-{index}")


def last_stream(model: StagedModel, work: WorkFolder) -> Tensor:
    return work.load(f"stream-{len(model.layers)}")["stream"]


def _last_gradient(model: StagedModel, stream: Tensor) -> Tensor:
    stream = stream.clone().requires_grad_()
    sampler = torch.Generator().manual_seed(0)
    for part in model.log_probabilities(stream):
        log_probabilities = part.flatten(0, 1)
        drawn = torch.multinomial(log_probabilities.detach().exp().cpu(), 1, generator=sampler)
        log_probabilities.gather(1, drawn.to(model.device)).sum().backward()
    assert stream.grad is not None
    return stream.grad


def record_gradients(model: StagedModel, traced: int, work: WorkFolder) -> None:
    depth = len(model.layers)
    done = min((index for index in range(depth) if work.has(f"slope-{index}")), default=depth)
    if done < depth:
        slope = work.load(f"slope-{done}")["slope"]
    else:
        slope = _last_gradient(model, last_stream(model, work)[:traced])
    run = model.hook.run
    seen: list[Tensor] = []

    def watched(layer: int, x: Tensor, experts: Tensor, gates: Tensor, flags: Tensor) -> Tensor:
        y = run(layer, x, experts, gates, flags)
        y.register_hook(lambda gradient: seen.append(gradient.bfloat16().cpu()))
        return y

    left = reversed(range(done))
    for index in tqdm(left, "Sensitivity", depth, initial=depth - done, unit="layer"):
        streams = work.load(f"traced-{index}")["stream"]
        with model.using(watched):
            for stream, above in zip(batches(streams), batches(slope), strict=True):
                stream = stream.clone().requires_grad_()
                model.advance(stream, range(index, index + 1)).backward(above.to(model.device))
                assert stream.grad is not None
                above.copy_(stream.grad)
        if seen:
            work.save(f"gradients-{index}", gradients=torch.cat(seen))
            seen.clear()
        work.save(f"slope-{index}", slope=slope)
        work.drop(f"slope-{index + 1}")
        work.drop(f"traced-{index}")
