"""From a stock checkpoint to a pack, an expert at a time."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Protocol

import torch
from tqdm import tqdm

from vllm_hybrid_moe.checkpoint.families import Family
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.config import Recipe
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats import QuantFormat, named_recipes
from vllm_hybrid_moe.formats.expert import Expert, Importance
from vllm_hybrid_moe.machine import total_memory, usable_cores
from vllm_hybrid_moe.pack.container import Origin
from vllm_hybrid_moe.pack.layer import LayerShape
from vllm_hybrid_moe.pack.writer import PackWriter

_WORKING_BYTES_FOR_EACH_WEIGHT = 20

# Base and residual bits of the nested format, "source", or another format's name.
AnyRecipe = Recipe | str


class Source(Protocol):
    """A checkpoint, or what its configuration says of it."""

    @property
    def family(self) -> Family: ...

    @property
    def four_bit(self) -> QuantFormat | None: ...

    @property
    def inexact(self) -> str: ...


def resolve_recipe(source: Source, recipe: AnyRecipe) -> AnyRecipe:
    """A source that is 4-bit already is not rounded again, unless that is asked for."""
    return "source" if recipe == "auto" and source.four_bit else recipe


def uniform_shape(source: Source, recipe: AnyRecipe) -> LayerShape:
    family = source.family
    stored: Recipe | QuantFormat | None
    if isinstance(recipe, Recipe):
        stored = recipe
    else:
        stored = source.four_bit if recipe == "source" else named_recipes()[recipe]
    if stored is None:
        raise HybridMoEError(
            f'Recipe "source" keeps MXFP4 or int4 experts as they are, but {family.name} has '
            f"{source.inexact or 'neither'}. Leave `recipe` out."
        )
    return LayerShape.uniform(
        family.experts, family.hidden, family.intermediate, stored, family.activation_spec
    )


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
    """`importance` takes a layer's number, an expert's and its weights."""
    shape = uniform_shape(checkpoint, recipe)
    format = shape.format
    format.require_encoder()  # before the disk is claimed
    input_scale, codebook = format.input_scale(shape.hidden), format.codebook()
    origin = Origin(checkpoint.name, checkpoint.identity, str(recipe))

    def convert_expert(layer: int, expert: int) -> None:
        weights: Expert
        if format.keeps_codes:
            weights, guide = checkpoint.expert_codes(layer, expert), None
        else:
            weights = format.arrange(checkpoint.expert(layer, expert), shape.bits[expert])
            guide = importance(layer, expert, weights) if importance else None
        try:
            if weights.biases and not all(bias.isfinite().all() for bias in weights.biases):
                raise HybridMoEError("a bias is NaN or infinite")
            planes = format.encode(weights, shape.bits[expert], input_scale, guide)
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
                    writer.finish_layer(
                        layer, input_scale, codebook, format.row_tables(shape.hidden)
                    )
