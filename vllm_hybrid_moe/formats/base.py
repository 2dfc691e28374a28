"""What the rest of the package may ask of a weight format."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.formats.blocks import ExpertPlanes
from vllm_hybrid_moe.formats.expert import Expert, Importance
from vllm_hybrid_moe.layout import GROUP, CpuDescriptor, FormatKind, GpuDescriptor, ScaleType, Work

# By number. A subclass that states one enters itself.
FORMATS: dict[int, type["QuantFormat"]] = {}


class StoredMatrix(NamedTuple):
    """One projection of one expert, as its planes hold it."""

    projection: int
    rows: int
    columns: int
    bits: list[int]  # base and residual
    base: Tensor
    residual: Tensor | None  # None to decode the base alone
    scales: Tensor
    # For the formats with a row for each neuron.
    hidden: int  # padded
    blocks: int
    depth: int  # the most planes to read
    base_gain: float


class RowTables(NamedTuple):
    """What a layer with a row for each neuron stores beside its planes, in float32."""

    output_scale: Tensor  # [hidden]: down is stored for y / output_scale
    base_gain: Tensor  # [1]: undoes the shrinkage of a gate/up row that is read at depth 1
    # [1]: of a typical neuron, as moe/selection.py reckons it. 0 if there was no calibration.
    energy: Tensor


@dataclass(frozen=True)
class QuantFormat(ABC):
    """How a layer's bytes stand for weights. A pack stores the number and the three fields."""

    # Weights that share a scale: 16, 32, 64 or 128.
    span: int = GROUP
    scale_type: ScaleType = ScaleType.BYTE
    zero_points: bool = False

    number: ClassVar[int]
    name: ClassVar[str]
    # The value of `recipe` that asks for it by name.
    recipe: ClassVar[str | None] = None
    # [base, residual] or [projection][base, residual], unless each expert has its own.
    bits: ClassVar[tuple]
    # Whether `encode` takes a 4-bit checkpoint's own codes, and not floats.
    keeps_codes: ClassVar[bool] = False
    # Whether it has a row for each neuron, so that a pair may have a price.
    by_neuron: ClassVar[bool] = False
    # Whether the residual can be read without the base, as Work.FINISH does.
    splits: ClassVar[bool] = True
    # For each projection, whether the residual is a precise copy that needs no base.
    residual_is_copy: ClassVar[tuple[bool, bool]] = (False, False)
    # In the scales plane, for each matrix of a block: see layout.py.
    global_scale_bytes: ClassVar[int] = 0
    # Of an int8 table that each layer stores: see `codebook`.
    codebook_shape: ClassVar[tuple[int, int] | None] = None
    # The back ends that can read it.
    cpu_kernels: ClassVar[FormatKind]
    gpu: ClassVar[GpuDescriptor]
    # For `plan`, measured with AVX2: a core's seconds to convert a weight, and how many times as
    # long as in the nested format it takes to unpack and to multiply.
    conversion_seconds: ClassVar[float] = 15e-9
    slowdown: ClassVar[tuple[float, float]] = (1, 1)

    def __init_subclass__(cls) -> None:
        if "number" in vars(cls) and FORMATS.setdefault(cls.number, cls) is not cls:
            raise ValueError(f"{cls.name} has the number of {FORMATS[cls.number].name}")

    @property
    def cpu(self) -> CpuDescriptor:
        return CpuDescriptor(self.cpu_kernels, self.span, self.scale_type, self.zero_points)

    @property
    def can_be_held_whole(self) -> bool:
        """Whether a device decodes with the residual too. If not, it caches only bases."""
        return not any(self.residual_is_copy)

    @property
    def with_base(self) -> tuple[Work, Work]:
        """What a device with only an expert's base slot does of a plain pair and a critical one."""
        return Work.SKIP if self.by_neuron else Work.BASE, Work.FINISH if self.splits else Work.SKIP

    @property
    def scale_bytes(self) -> int:
        """In the scales plane, for one group of one row."""
        return GROUP // self.span * (self.scale_type.nbytes + self.zero_points)

    def row_scale_bytes(self, groups: int) -> int:
        return groups * self.scale_bytes

    def code_bytes(self, bits: np.ndarray) -> np.ndarray:
        """For one group of one row. Both arrays are [expert, projection, base or residual]."""
        return bits.astype(np.int64) * GROUP // 8

    def is_valid(self, bits: np.ndarray) -> bool:
        """Whether `encode` could have written such a layer."""
        return self == type(self)() and bool((bits == self.bits).all())

    def input_scale(self, hidden: int) -> Tensor:
        """PackedLayer.input_scale, where there is no calibration."""
        return torch.ones(hidden)

    def codebook(self) -> Tensor | None:
        return None

    def row_tables(self, hidden: int) -> RowTables | None:
        """Where there is no calibration."""
        return None

    def require_encoder(self) -> None:  # noqa: B027
        """Raises if `encode` needs a library that is missing."""

    def arrange(self, expert: Expert, bits: np.ndarray) -> Expert:
        """The same function, with its neurons in the order in which to encode them."""
        return expert

    @abstractmethod
    def encode(
        self, expert: Expert, bits: np.ndarray, input_scale: Tensor, importance: Importance | None
    ) -> ExpertPlanes:
        """`bits` is [projection, base or residual]."""

    @abstractmethod
    def decode(self, matrix: StoredMatrix) -> Tensor:
        """float32 [rows, columns], with any rotation undone."""


def named_recipes() -> dict[str, QuantFormat]:
    return {kind.recipe: kind() for kind in FORMATS.values() if kind.recipe}
