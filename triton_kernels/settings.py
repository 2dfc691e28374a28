"""Launch settings by GPU generation, and the override that tuning.py stores.

The table is reasoned from the compiled code, and not timed.
"""

import json
import os
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
import triton

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.triton_kernels.launch import INTERPRETED

TILE_TOKENS = (32, 64, 128)


@dataclass(frozen=True)
class Tiling:
    rows: int  # of weights in a program; gate and up rows both count
    warps: int
    slices: int = 0  # decode: chunks of a row that are read side by side
    stages: int = 1  # grouped: groups in flight

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


@dataclass(frozen=True)
class LaunchSettings:
    decode_gate_up: Tiling = Tiling(rows=32, warps=4, slices=32)
    decode_down: Tiling = Tiling(rows=64, warps=4, slices=16)
    # With a row for each neuron, a program of down takes a whole group of outputs in both forms.
    decode_down_rows: Tiling = Tiling(rows=128, warps=4, slices=64)
    grouped_gate_up: Tiling = Tiling(rows=128, warps=4, stages=3)
    grouped_down: Tiling = Tiling(rows=128, warps=4, stages=3)
    tile_tokens: int = 64
    # Neighbouring columns that one thread holds of a tensor-core operand.
    run: int = 4
    # Dots for each group. Chaining two makes Triton deal the warps by rows, so that no weight is
    # unpacked twice. Asynchronous tensor cores would stall on the chain.
    dots: int = 2
    # Above this many pairs for each expert, reading an expert once for all of them pays.
    grouped_above: float = 2.0

    def __post_init__(self) -> None:
        decode = self.decode_gate_up, self.decode_down, self.decode_down_rows
        grouped = self.grouped_gate_up, self.grouped_down
        if not (
            all(t.rows in (16, 32, 64, 128) for t in (self.decode_down, self.grouped_down))
            and all(t.rows in (16, 32, 64, 128, 256) for t in decode + grouped)
            and all(t.warps in (1, 2, 4, 8, 16) and t.stages > 0 for t in decode + grouped)
            and all(t.slices in (4, 8, 16, 32, 64, 128) for t in decode)
            and self.decode_down_rows.rows == 128
            and self.tile_tokens in TILE_TOKENS
            and self.run in (2, 4, 8)
            and self.dots in (1, 2)
            and self.grouped_above >= 0
        ):
            raise ValueError(f"the kernels cannot be launched with {self}")


# Twice the loads in flight, for the cards with the most bandwidth for each SM.
_DEEP = Tiling(rows=32, warps=8, slices=64)
_WARPGROUPS = Tiling(rows=128, warps=8, stages=3)
_HOPPER = LaunchSettings(
    decode_gate_up=_DEEP,
    grouped_gate_up=_WARPGROUPS,
    grouped_down=_WARPGROUPS,
    tile_tokens=128,
    run=2,
    dots=1,
)
_TWO_WARPS = Tiling(rows=128, warps=2, slices=32)
# Where one departs from its neighbours, 4-bit rows would otherwise spill.
GENERATIONS = {
    80: LaunchSettings(decode_gate_up=_DEEP, decode_down_rows=_TWO_WARPS),
    86: LaunchSettings(),
    89: LaunchSettings(),
    90: _HOPPER,
    100: replace(_HOPPER, decode_down_rows=_TWO_WARPS, tile_tokens=64),
    120: LaunchSettings(grouped_down=_WARPGROUPS),
}
# The interpreter pays for each operation, and little for its size.
INTERPRETER = LaunchSettings(
    decode_gate_up=Tiling(rows=256, warps=4, slices=32),
    decode_down=Tiling(rows=128, warps=4, slices=32),
    grouped_gate_up=Tiling(rows=256, warps=4),
    tile_tokens=32,
    dots=1,
)


def table_settings(capability: tuple[int, int]) -> LaunchSettings:
    """Those of the newest generation that is no newer than the GPU."""
    architecture = capability[0] * 10 + capability[1]
    if architecture < min(GENERATIONS):
        raise HybridMoEError(
            f"The GPU kernels need compute capability 8.0 or later, and this GPU has "
            f"{capability[0]}.{capability[1]}. Hide it with CUDA_VISIBLE_DEVICES to use the CPU."
        )
    return GENERATIONS[max(known for known in GENERATIONS if known <= architecture)]


def override_path(gpu_name: str) -> Path:
    """In Triton's cache: tuned settings hold for one GPU model and one compiler."""
    name = re.sub(r"[^\w.]+", "-", f"{gpu_name} triton {triton.__version__}")
    return Path(triton.knobs.cache.dir, "hybrid-moe", f"{name}.json")


def store_override(gpu_name: str, settings: LaunchSettings) -> Path:
    path = override_path(gpu_name)
    draft = path.with_suffix(f".{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(asdict(settings), indent=2))
        return draft.replace(path)
    except OSError as error:
        raise HybridMoEError(
            f"Cannot store the tuned settings in {path}: {error.strerror}. "
            "Point TRITON_CACHE_DIR at a folder that you may write to."
        ) from None


def load_override(gpu_name: str) -> LaunchSettings | None:
    path = override_path(gpu_name)
    if not path.exists():
        return None
    try:
        fields = json.loads(path.read_text())
        tilings = {key: Tiling(**v) for key, v in fields.items() if isinstance(v, dict)}
        return LaunchSettings(**(fields | tilings))
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise HybridMoEError(
            f"Cannot use the tuned settings in {path}: {error}. Delete the file, or tune again."
        ) from None


def settings_for(device: torch.device | str) -> LaunchSettings:
    if INTERPRETED:
        return INTERPRETER
    if torch.device(device).type != "cuda":
        raise HybridMoEError(
            f"The Triton kernels cannot run on {device}. Use a CUDA device, or set "
            "TRITON_INTERPRET=1 before Triton is imported."
        )
    tuned = load_override(torch.cuda.get_device_name(device))
    return tuned or table_settings(torch.cuda.get_device_capability(device))
