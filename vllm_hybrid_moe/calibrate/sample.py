"""What is kept of a calibration, so that `tune` needs no source model."""

from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from vllm_hybrid_moe.calibrate.model import StagedModel
from vllm_hybrid_moe.calibrate.record import last_stream
from vllm_hybrid_moe.calibrate.work import WorkFolder

FOLDER = "calibration"
WINDOW = 512
# The last windows of a record. No weight is fitted to them.
HELD_OUT = 4
ROUTED_WINDOWS = 16


class Sample(NamedTuple):
    windows: Tensor  # [HELD_OUT, WINDOW]
    reference: Tensor  # their last stream in the unquantised model
    experts: Tensor  # [layer, tokens, top_k], on up to ROUTED_WINDOWS windows
    gates: Tensor
    block_energy: Tensor  # [layer, block]

    @classmethod
    def from_record(
        cls,
        model: StagedModel,
        windows: Tensor,
        work: WorkFolder,
        layers: list[int],
        block_energy: Tensor,
    ) -> Self:
        def routing(name: str) -> Tensor:
            recorded = (work.load(f"inputs-{layer}")[name] for layer in layers)
            return torch.stack([values[-ROUTED_WINDOWS * WINDOW :] for values in recorded])

        reference = last_stream(model, work)[-HELD_OUT:]
        return cls(
            windows[-HELD_OUT:], reference, routing("experts"), routing("gates"), block_energy
        )

    def save(self, folder: Path) -> None:
        WorkFolder(folder / FOLDER).save("sample", **self._asdict())

    @staticmethod
    def is_in(folder: Path) -> bool:
        return WorkFolder(folder / FOLDER).has("sample")

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(**WorkFolder(folder / FOLDER).load("sample"))
