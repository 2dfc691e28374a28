"""From a stock checkpoint to a pack, an expert at a time."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Protocol

import torch
from tqdm import tqdm

from vllm_hybrid_moe.checkpoint.families import Family, MoeSpec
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
# For the layers of a 4-bit source that are not 4-bit themselves.
_BESIDE_ROWS, _BESIDE_TILES = RowRecipe(6), Recipe(3, 2)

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


def _shape(spec: MoeSpec, recipe: AnyRecipe, kept: FourBit | None) -> LayerShape:
    stored: Recipe | QuantFormat
    if isinstance(recipe, Recipe | RowRecipe):
        stored = recipe if isinstance(recipe, Recipe) else TRELLIS
    elif kept and recipe in (EXACT, SOURCE):
        stored = in_rows(kept) if recipe == EXACT else kept
    else:
        stored = named_recipes()[recipe]
    shape = LayerShape.uniform(
        spec.experts, spec.hidden, spec.intermediate, stored, spec.activation_spec
    )
    if isinstance(recipe, RowRecipe):
        shape.bits[:] = even_cover(spec.experts, recipe.bits)
    return shape


def uniform_shape(source: Source, recipe: AnyRecipe) -> LayerShape:
    """Of a typical layer."""
    kept = source.four_bit if recipe in (EXACT, SOURCE) else None
    if recipe in (EXACT, SOURCE) and not kept:
        raise HybridMoEError(
            f'Recipe "{recipe}" keeps MXFP4, NVFP4 or int4 experts as they are, but '
            f"{source.family.name} has {source.inexact or 'none'}. Leave `recipe` out."
        )
    return _shape(source.family.first, recipe, kept)


def layer_shapes(checkpoint: Checkpoint, recipe: AnyRecipe) -> dict[int, LayerShape]:
    usual, shape_of = uniform_shape(checkpoint, recipe).format, cache(_shape)
    formats = checkpoint.kept_formats if recipe in (EXACT, SOURCE) else {}
    other = recipe if not formats else _BESIDE_ROWS if usual.by_neuron else _BESIDE_TILES
    return {
        n: shape_of(checkpoint.spec_of(n), recipe if n in formats else other, formats.get(n))
        for n in checkpoint.layers
    }


def recipe_of_size(source: Checkpoint, stored_bits: float) -> RowRecipe | str:
    """The best whose pack takes at most so many bits a weight, scales and padding included."""

    def size(recipe: AnyRecipe) -> float:
        return bits_for_each_weight(list(layer_shapes(source, recipe).values()), *Plane)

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
    shapes, usual = layer_shapes(checkpoint, recipe), uniform_shape(checkpoint, recipe)
    usual.format.require_encoder()  # before the disk is claimed
    origin, formats = origin_of(checkpoint, recipe), {shape.format for shape in shapes.values()}
    input_scales = {format: format.input_scale(usual.hidden) for format in formats}

    def convert_expert(layer: int, expert: int) -> None:
        weights: Expert
        shape, format = shapes[layer], shapes[layer].format
        if format.keeps_codes:
            weights, guide = checkpoint.expert_codes(layer, expert), None
        else:
            weights = format.arrange(checkpoint.expert(layer, expert), shape.bits[expert])
            guide = importance(layer, expert, weights) if importance else None
        try:
            if weights.biases and not all(bias.isfinite().all() for bias in weights.biases):
                raise HybridMoEError("a bias is NaN or infinite")
            planes = format.encode(weights, shape.bits[expert], input_scales[format], guide)
        except HybridMoEError as error:
            raise HybridMoEError(
                f"Cannot convert expert {expert} of layer {layer} in {checkpoint.folder}: {error}. "
                "Fetch the model again."
            ) from None
        writer.write_expert(layer, expert, planes, weights.biases)

    def finish_layer(layer: int) -> None:
        format = shapes[layer].format
        plain = format.row_tables(usual.hidden)
        tables = plain and calibrated(layer, plain)
        writer.finish_layer(layer, input_scales[format], format.codebook(), tables)

    with PackWriter(path, origin, shapes) as writer, _workers(usual) as workers:
        left = {layer: shapes[layer].experts for layer in writer.missing_layers()}
        total = sum(shape.experts for shape in shapes.values())
        done = total - sum(left.values())
        with tqdm(
            desc="Converting", total=total, initial=done, unit="expert", mininterval=1
        ) as bar:
            for layer, experts in checkpoint.reading_order(list(left)):
                for _ in workers.map(partial(convert_expert, layer), experts):
                    left[layer] -= 1
                    bar.update()
                if not left[layer]:
                    finish_layer(layer)
