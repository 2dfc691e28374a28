"""One model on one machine: what sits where, and the simulator that goes with it."""

from dataclasses import dataclass, replace
from functools import cached_property

from vllm_hybrid_moe.capacity.footprint import (
    OTHERS_BYTES,
    VLLM_BATCH,
    Footprint,
    largest_batch,
    most_requests,
)
from vllm_hybrid_moe.capacity.hardware import Hardware, Split
from vllm_hybrid_moe.capacity.model import Model
from vllm_hybrid_moe.capacity.ram import (
    dense_ram,
    engine_ram,
    host_weight_bytes,
    ram_beside_experts,
    require_ram,
)
from vllm_hybrid_moe.capacity.sharing import USUAL_CONTEXT, Choices, share_gpu
from vllm_hybrid_moe.capacity.simulator import Simulator
from vllm_hybrid_moe.capacity.trace import Trace
from vllm_hybrid_moe.config import Budget, Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import LEVELS
from vllm_hybrid_moe.pack.convert import AnyRecipe, uniform_shape
from vllm_hybrid_moe.pack.layer import LayerShape
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pack.store import Devices, HostFit, fit_host
from vllm_hybrid_moe.routing.plan import Rule
from vllm_hybrid_moe.routing.usage import DECODING_BITS


@dataclass(frozen=True)
class Forecast:
    model: Model
    hardware: Hardware
    settings: Settings
    split: Split
    # None for the usual length, or as much of it as fits.
    wanted_context: int | None = None
    # That of a prepared folder.
    pack: Pack | None = None
    # Not beside vLLM's own --quantization.
    may_round_dense: bool = True

    @cached_property
    def gpu(self) -> Footprint | None:
        if not (memory := self.hardware.gpus.number and self.hardware.gpus.memory):
            return None
        streams = self.settings.stream_from != "never"
        batch = largest_batch(self.model.family, memory) if streams else VLLM_BATCH
        context = self.wanted_context or self.model.attention.longest_context
        requests = most_requests(self.model)
        footprint = Footprint(self.model, memory, self.split, context, batch, requests)
        free = Choices(
            not self.wanted_context, True, self.settings.dense == "auto" and self.may_round_dense
        )
        return share_gpu(footprint, self.settings, free)

    @property
    def context(self) -> int:
        usual = min(USUAL_CONTEXT, self.model.attention.longest_context)
        return self.gpu.context if self.gpu else self.wanted_context or usual

    def with_recipe(self, recipe: AnyRecipe) -> "Forecast":
        return replace(self, settings=replace(self.settings, recipe=recipe))

    def check(self) -> None:
        """Stops, saying what would fit, unless this does."""
        if self.context > (longest := self.model.attention.longest_context):
            raise HybridMoEError(f"{self.model.family.name} reads {longest:,} tokens at most.")
        require_ram(self.model, self.dense_ram + self.engine_ram, self.hardware.ram)
        if self.gpu and self.gpu.spare < max(self.cached_bytes, 0):
            raise HybridMoEError(self.gpu.shortfall(self.cached_bytes))

    @property
    def dense_ram(self) -> int:
        return dense_ram(self.model, self.settings, has_gpu=bool(self.gpu))

    @property
    def engine_ram(self) -> int:
        return engine_ram(self.split.workers, has_gpu=bool(self.gpu))

    @cached_property
    def host(self) -> HostFit:
        settings, near = replace(self.settings, remote_units=0), self.hardware.near
        memory = near.number * near.memory or self.hardware.ram
        dense = self.model.dense.nbytes
        if self.gpu:
            dense = 0 if near.number else ram_beside_experts(self.model, self.split.workers)
        is_four_bit = self.model.four_bit is not None
        return fit_host(self.pack_bytes, settings, memory, dense, is_four_bit, (), self._on_gpus)

    def _on_gpus(self, recipe: AnyRecipe) -> int:
        """What the server counts on them to keep out of RAM."""
        if not self.gpu:
            return 0
        budget = self.settings.device_budget
        assured = max(self.gpu.spare - self.gpu.doubt - OTHERS_BYTES, 0)
        own = Budget(assured) if budget == "auto" else budget
        return Devices(own, *self.split).keep(self._shapes(recipe))

    def pack_bytes(self, recipe: AnyRecipe) -> int:
        return self.pack.nbytes if self.pack else self.model.pack_bytes(recipe)

    @property
    def recipe(self) -> str:
        return self.pack.origin.recipe if self.pack else str(self.host.recipe)

    def _shapes(self, recipe: AnyRecipe) -> list[LayerShape]:
        layers = self.model.layers
        if self.pack:
            return [self.pack.layers[index].shape for index in layers]
        return [uniform_shape(self.model, recipe)] * len(layers)

    @cached_property
    def shapes(self) -> list[LayerShape]:
        """Of the layers that are served, which prediction layers are not."""
        return self._shapes(self.host.recipe)

    @property
    def served_bytes(self) -> int:
        return sum(shape.nbytes for shape in self.shapes)

    @property
    def expert_ram(self) -> int:
        return min(self.host.ram_bytes, self.served_bytes)

    @property
    def cached_bytes(self) -> int:
        """On each GPU."""
        if not self.gpu:
            return 0
        budget, workers = self.settings.device_budget, self.split.workers
        bases = sum(shape.base_bytes for shape in self.shapes) // workers
        most = self.served_bytes // workers if self.shapes[0].format.can_be_held_whole else bases
        return min(most, self.gpu.spare if budget == "auto" else budget.of(bases))

    @property
    def cached_share(self) -> float:
        return self.cached_bytes / (self.served_bytes // self.split.workers)

    @property
    def disk_bytes(self) -> int:
        left = self.served_bytes - self.expert_ram - self._on_gpus(self.host.recipe)
        return max(left, 0) if self.host.streams else 0

    @property
    def conversion_seconds(self) -> float:
        """The disk or the cores, whichever is the slower. The download comes on top."""
        model, hardware = self.model, self.hardware
        moved = model.source_bytes + self.pack_bytes(self.host.recipe)
        weight = self.shapes[0].format.conversion_seconds
        return max(model.expert_weights * weight / hardware.cores, moved / hardware.disk)

    def simulator(
        self, trace: Trace, rules: list[Rule], read_bits: float = DECODING_BITS
    ) -> Simulator:
        layers, model = trace.experts.shape[1], self.gpu.model if self.gpu else self.model
        return Simulator(
            *(model, self.hardware, self.split, trace, self.shapes[:layers], rules[:layers]),
            cached_share=self.cached_share,
            held_share=self.expert_ram / self.served_bytes,
            batch=self.gpu.batch if self.gpu else VLLM_BATCH,
            stream_from=self.settings.stream_from,
            host_weight_bytes=host_weight_bytes(self.settings),
            read_bits=read_bits,
            level=LEVELS[self.settings.quality],
        )
