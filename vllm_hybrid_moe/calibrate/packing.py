"""From the record to a pack, a layer at a time, with the experts spread over workers."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from vllm_hybrid_moe.calibrate.allocation import (
    MeanRecipe,
    allocate,
    allocate_rows,
    depth_factors,
    expert_sensitivities,
    step_shares,
)
from vllm_hybrid_moe.calibrate.quantiser import LayerJob
from vllm_hybrid_moe.calibrate.record import recorded_layers
from vllm_hybrid_moe.calibrate.row_quantiser import RowJob
from vllm_hybrid_moe.calibrate.source import neurons
from vllm_hybrid_moe.calibrate.statistics import LayerRecord, typical_energy
from vllm_hybrid_moe.calibrate.work import WorkFolder
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.config import Recipe, RowRecipe
from vllm_hybrid_moe.formats.base import RowTables
from vllm_hybrid_moe.formats.expert import Expert, Importance
from vllm_hybrid_moe.pack.convert import convert, layer_shapes
from vllm_hybrid_moe.pack.layer import LayerShape
from vllm_hybrid_moe.pack.origin import origin_of
from vllm_hybrid_moe.pack.writer import PackWriter
from vllm_hybrid_moe.pool.tasks import map_tasks

# Of an expert that calibration did not reach, what this many tokens of the others would do in it.
STAND_IN_TOKENS = 256


@dataclass(frozen=True)
class Packer:
    source: Checkpoint
    work: WorkFolder
    # The weights are fitted to this many of the record's first tokens.
    tokens: int
    quick: bool
    workers: int

    def _map(self, function: Callable[[Any], Any], tasks: Iterable[Any]) -> Iterator[Any]:
        if self.workers == 1 and not os.environ.get("RAY_ADDRESS"):
            return map(function, tasks)
        return map_tasks(function, tasks, self.workers)

    def _open(self, layer: int, recipe: MeanRecipe | RowRecipe) -> tuple[LayerRecord, LayerJob]:
        record = LayerRecord(self.work, layer, self.tokens)
        kind = RowJob if isinstance(recipe, RowRecipe) else LayerJob
        return record, kind.of(self.source, layer, record, feedback=not self.quick)

    def survey(self, layer: int, recipe: MeanRecipe | RowRecipe) -> dict[str, Tensor]:
        if not self.work.has(step := f"survey-{layer}"):
            (record, job), experts = self._open(layer, recipe), self.source.spec_of(layer).experts
            tasks = ((n, record.routed_to(n).traced()) for n in range(experts))
            divergences, worth = zip(*self._map(job.survey, tasks), strict=True)
            values = expert_sensitivities(divergences) * job.error_left()
            uses = record.experts.flatten().long().bincount(minlength=experts).numpy()
            shares = step_shares(torch.stack(worth), uses)
            self.work.save(step, values=torch.from_numpy(values), shares=torch.from_numpy(shares))
        return self.work.load(step)

    def shapes(self, recipe: MeanRecipe | RowRecipe) -> dict[int, LayerShape]:
        source = self.source
        if isinstance(recipe, RowRecipe):
            shapes = layer_shapes(source, recipe)
        else:
            shapes = layer_shapes(source, Recipe(math.ceil(recipe.base), int(recipe.residual)))
        recorded = recorded_layers(source)
        if self.quick:
            return shapes
        surveys = [self.survey(n, recipe) for n in tqdm(recorded, "Surveying", unit="layer")]
        values, shares = (
            np.stack([each[name] for each in surveys]) for name in ("values", "shares")
        )
        sensitivity = values * depth_factors(len(values))
        if isinstance(recipe, RowRecipe):
            stakes = sensitivity[..., None] * shares[:, :, None]
            bits = allocate_rows(stakes, recipe.bits, source.family.activation_spec.input_matrices)
        else:
            bits = allocate(sensitivity, recipe)
        for layer, layer_bits in zip(recorded, bits, strict=True):
            shapes[layer] = replace(shapes[layer], bits=layer_bits)
        return shapes

    def write(self, path: Path, recipe: MeanRecipe | RowRecipe) -> None:
        shapes = self.shapes(recipe)
        with PackWriter(path, origin_of(self.source, recipe), shapes) as writer:
            missing = writer.missing_layers()
            total = sum(shape.experts for shape in shapes.values())
            done = total - sum(shapes[layer].experts for layer in missing)
            with tqdm(desc="Quantising", total=total, initial=done, unit="expert") as bar:
                for layer in missing:
                    experts = shapes[layer].experts
                    if layer not in recorded_layers(self.source):
                        self._round_plainly(writer, layer, shapes[layer])
                        bar.update(experts)
                        continue
                    record, job = self._open(layer, recipe)
                    tasks = (
                        (n, record.routed_to(n), shapes[layer].bits[n]) for n in range(experts)
                    )
                    energy = torch.zeros(shapes[layer].blocks)
                    for expert, result in enumerate(self._map(job.quantise, tasks)):
                        writer.write_expert(layer, expert, result.planes, result.biases)
                        energy += result.block_energy
                        bar.update()
                    self.work.save(f"blocks-{layer}", energy=energy)
                    tables = job.row_tables and self._with_energy(layer, record, job.row_tables)
                    writer.finish_layer(layer, job.input_scale, row_tables=tables)

    def _with_energy(self, layer: int, record: LayerRecord, tables: RowTables) -> RowTables:
        return tables._replace(
            energy=typical_energy(self.source, layer, record, tables.output_scale)
        )

    def _round_plainly(self, writer: PackWriter, layer: int, shape: LayerShape) -> None:
        signs = shape.format.input_scale(shape.hidden)
        for index, bits in enumerate(shape.bits):
            expert = shape.format.arrange(self.source.expert(layer, index), bits)
            planes = shape.format.encode(expert, bits, signs, importance=None)
            writer.write_expert(layer, index, planes, expert.biases)
        writer.finish_layer(layer, signs, row_tables=shape.format.row_tables(shape.hidden))

    def write_named(self, path: Path, recipe: str) -> None:
        """A format that rounds for itself, given the importance matrix as llama.cpp defines it."""
        record_of = lru_cache(1)(partial(LayerRecord, self.work, tokens=self.tokens))
        loading = Lock()

        def importance(layer: int, index: int, expert: Expert) -> Importance | None:
            # A prediction layer is not run in calibration.
            if not self.work.has(f"inputs-{layer}"):
                return None
            with loading:
                record = record_of(layer)
            x, gates, _ = record.routed_to(index)
            if not len(x):
                x, gates = record.x[:STAND_IN_TOKENS], torch.ones(1)
            activation_spec = self.source.family.spec_of(layer).activation_spec
            x = x.float() * gates[:, None] if activation_spec.gate_on_input else x.float()
            activations = neurons(expert, x, activation_spec)
            return Importance(x.square().mean(0), activations.square().mean(0))

        def with_energy(layer: int, plain: RowTables) -> RowTables:
            if layer not in recorded_layers(self.source):
                return plain
            return self._with_energy(layer, record_of(layer), plain)

        convert(self.source, path, recipe, importance, with_energy)

    def block_energy(self) -> Tensor:
        layers = recorded_layers(self.source)
        return torch.stack([self.work.load(f"blocks-{layer}")["energy"] for layer in layers])
