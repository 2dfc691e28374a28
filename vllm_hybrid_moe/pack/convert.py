"""From a stock checkpoint to a pack, an expert at a time."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from tqdm import tqdm

from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.config import Recipe
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats.blocks import ExpertPlanes
from vllm_hybrid_moe.formats.exact import CodedExpert, encode_exactly
from vllm_hybrid_moe.formats.expert import Expert
from vllm_hybrid_moe.formats.nested import quantise_expert
from vllm_hybrid_moe.formats.paper import Importance, codebook, quantise_as_paper
from vllm_hybrid_moe.formats.rotation import random_signs
from vllm_hybrid_moe.layout import GGML, NESTED, Code
from vllm_hybrid_moe.machine import total_memory, usable_cores
from vllm_hybrid_moe.native.ggml import ggml
from vllm_hybrid_moe.pack.container import Origin
from vllm_hybrid_moe.pack.layer import LayerShape
from vllm_hybrid_moe.pack.writer import PackWriter

_WORKING_BYTES_FOR_EACH_WEIGHT = 20

# Base and residual bits of the nested code, or another code by its name.
AnyRecipe = Recipe | Literal["source", "paper"]


def resolve_recipe(
    checkpoint: Checkpoint, recipe: AnyRecipe | Literal["auto"]
) -> AnyRecipe | Literal["auto"]:
    """A source that is 4-bit already is not rounded again, unless that is asked for."""
    return "source" if recipe == "auto" and checkpoint.four_bit else recipe


def _code_for(checkpoint: Checkpoint, recipe: AnyRecipe) -> Recipe | Code:
    if isinstance(recipe, Recipe):
        return recipe
    if code := GGML if recipe == "paper" else checkpoint.four_bit:
        return code
    raise HybridMoEError(
        f'Recipe "source" keeps MXFP4 or int4 experts as they are, but {checkpoint.name} has '
        f"{checkpoint.inexact or 'experts of another type'}. Leave `recipe` out."
    )


def uniform_shape(checkpoint: Checkpoint, recipe: AnyRecipe) -> LayerShape:
    sizes = checkpoint.experts, checkpoint.hidden, checkpoint.intermediate
    return LayerShape.uniform(*sizes, _code_for(checkpoint, recipe), checkpoint.activation_spec)


@contextmanager
def _workers(shape: LayerShape) -> Iterator[ThreadPoolExecutor]:
    """An expert on each core, as far as a quarter of the memory allows."""
    that_fit = total_memory() // 4 // (shape.expert_weights * _WORKING_BYTES_FOR_EACH_WEIGHT)
    threads = torch.get_num_threads()
    try:
        count = max(1, min(usable_cores(), that_fit))
        with ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,)) as workers:
            yield workers
    finally:
        torch.set_num_threads(threads)


def convert(
    checkpoint: Checkpoint,
    path: Path,
    recipe: AnyRecipe,
    importance: Callable[[int, int, Expert], Importance | None] | None = None,
) -> None:
    """`importance`, of a layer's number, an expert's and its weights, guides the paper's recipe."""
    shape = uniform_shape(checkpoint, recipe)
    input_scale = random_signs(shape.hidden) if shape.code == NESTED else torch.ones(shape.hidden)
    origin = Origin(checkpoint.name, checkpoint.identity, str(recipe))
    grid = None
    if shape.code == GGML:
        ggml()  # so that its lack is found before the disk is claimed
        grid = codebook()

    def encode(layer: int, expert: int, weights: Expert | CodedExpert) -> ExpertPlanes:
        if weights.biases and not all(bias.isfinite().all() for bias in weights.biases):
            raise HybridMoEError("a bias is NaN or infinite")
        if isinstance(weights, CodedExpert):
            return encode_exactly(weights, shape.code)
        if shape.code == GGML:
            guide = importance(layer, expert, weights) if importance else None
            return quantise_as_paper(weights, guide)
        return quantise_expert(weights, input_scale, shape.bits[expert])

    def convert_expert(layer: int, expert: int) -> None:
        read = checkpoint.expert_codes if recipe == "source" else checkpoint.expert
        weights = read(layer, expert)
        try:
            planes = encode(layer, expert, weights)
        except HybridMoEError as error:
            raise HybridMoEError(
                f"Cannot convert expert {expert} of layer {layer} in {checkpoint.folder}: {error}. "
                "Fetch the model again."
            ) from None
        writer.write_expert(layer, expert, planes, weights.biases)

    shapes = dict.fromkeys(checkpoint.layers, shape)
    with PackWriter(path, origin, shapes) as writer, _workers(shape) as workers:
        left = dict.fromkeys(writer.missing_layers(), shape.experts)
        total = len(shapes) * shape.experts
        done = total - sum(left.values())
        with tqdm(
            desc="Converting", total=total, initial=done, unit="expert", mininterval=1
        ) as bar:
            for layer, experts in checkpoint.reading_order(list(left)):
                for _ in workers.map(partial(convert_expert, layer), experts):
                    left[layer] -= 1
                    bar.update()
                if not left[layer]:
                    writer.finish_layer(layer, input_scale, grid)
