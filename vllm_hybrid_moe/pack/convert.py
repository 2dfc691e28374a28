"""From a stock checkpoint to a pack, an expert at a time."""

import math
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
from vllm_hybrid_moe.config import EXACT, SOURCE, Recipe, RowRecipe
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats import TRELLIS, FourBit, QuantFormat, in_rows, named_recipes
from vllm_hybrid_moe.formats.base import RowTables
from vllm_hybrid_moe.formats.expert import Expert, Importance
from vllm_hybrid_moe.formats.trellis import even_cover
from vllm_hybrid_moe.layout import MAX_DEPTH, PLANE_BITS
from vllm_hybrid_moe.machine import total_memory, usable_cores
from vllm_hybrid_moe.pack.layer import LayerShape, Plane, bits_for_each_weight
from vllm_hybrid_moe.pack.origin import origin_of
from vllm_hybrid_moe.pack.writer import PackWriter

_WORKING_BYTES_FOR_EACH_WEIGHT = 20

# The nested format's bits, the trellis's, EXACT, SOURCE, or another format's name.
AnyRecipe = Recipe | RowRecipe | str


class Source(Protocol):
    """A checkpoint, or what its configuration says of it."""

    @property
    def family(self) -> Family: ...

    @property
    def four_bit(self) -> FourBit | None: ...

    @property
    def inexact(self) -> str: ...


def uniform_shape(source: Source, recipe: AnyRecipe) -> LayerShape:
    family = source.family
    stored: Recipe | QuantFormat
    if isinstance(recipe, Recipe | RowRecipe):
        stored = recipe if isinstance(recipe, Recipe) else TRELLIS
    elif recipe not in (EXACT, SOURCE):
        stored = named_recipes()[recipe]
    elif source.four_bit:
        stored = in_rows(source.four_bit) if recipe == EXACT else source.four_bit
    else:
        raise HybridMoEError(
            f'Recipe "{recipe}" keeps MXFP4 or int4 experts as they are, but {family.name} has '
            f"{source.inexact or 'neither'}. Leave `recipe` out."
        )
    shape = LayerShape.uniform(
        family.experts, family.hidden, family.intermediate, stored, family.activation_spec
    )
    if isinstance(recipe, RowRecipe):
        shape.bits[:] = even_cover(family.experts, recipe.bits)
    return shape


def recipe_of_size(source: Source, stored_bits: float) -> RowRecipe | str:
    """The best whose pack takes at most so many bits a weight, scales and padding included."""

    def size(recipe: AnyRecipe) -> float:
        return bits_for_each_weight([uniform_shape(source, recipe)], *Plane)

    if source.four_bit and size(EXACT) <= stored_bits:
        return EXACT
    fewest, most = PLANE_BITS, PLANE_BITS * MAX_DEPTH
    least, largest = size(RowRecipe(fewest)), size(RowRecipe(most))
    if stored_bits < least:
        raise HybridMoEError(
            f"The bases of {source.family.name} alone take {math.ceil(least * 100) / 100} bits a "
            "weight. Raise --stored-bits."
        )
    bits = fewest + (most - fewest) * min((stored_bits - least) / (largest - least), 1)
    return RowRecipe(math.floor(bits * 1000) / 1000)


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
    calibrated: Callable[[int, RowTables], RowTables] = lambda _, plain: plain,
) -> None:
    """Both functions take a layer's number, and `importance` then an expert's and its weights."""
    shape = uniform_shape(checkpoint, recipe)
    format = shape.format
    format.require_encoder()  # before the disk is claimed
    input_scale, codebook = format.input_scale(shape.hidden), format.codebook()
    plain_tables = format.row_tables(shape.hidden)
    origin = origin_of(checkpoint, recipe)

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
                    tables = plain_tables and calibrated(layer, plain_tables)
                    writer.finish_layer(layer, input_scale, codebook, tables)
