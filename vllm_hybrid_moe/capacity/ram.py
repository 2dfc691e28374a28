"""What must fit the RAM besides the experts."""

import json

from vllm_hybrid_moe.capacity.model import HALF, Model
from vllm_hybrid_moe.capacity.sizes import shown
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.errors import HybridMoEError

# Measured with a tiny model and no GPU: the API server with all libraries, and each other process.
SERVER_BYTES, WORKER_BYTES = 1_300_000_000, 720_000_000
# Assumed: CUDA's libraries, pinned buffers and the Ray actors of a worker with a GPU.
GPU_WORKER_BYTES = 3_000_000_000
# For vLLM's --engram-config.
TABLES_ON_DISK = {"disk_offload": True}


def host_weight_bytes(settings: Settings) -> int:
    """For a weight of a dense layer, with no GPU."""
    return 1 if settings.dense == "auto" else HALF


def dense_ram(model: Model, settings: Settings, has_gpu: bool) -> int:
    """With no GPU, a tied embedding is held twice: as it came, and as the head."""
    dense = model.dense
    if has_gpu:
        return dense.tables_in_ram.nbytes
    layers = dense.multiplied + dense.towers.weights
    return dense.embedding.weights * HALF + layers * host_weight_bytes(settings)


def engine_ram(workers: int, has_gpu: bool) -> int:
    """Several workers each have a process, beside the engine's."""
    processes = workers + (workers > 1)
    return SERVER_BYTES + processes * WORKER_BYTES + has_gpu * workers * GPU_WORKER_BYTES


def ram_beside_experts(model: Model, workers: int) -> int:
    """With GPUs. The choice of a recipe allows for the smallest engine by itself."""
    return model.dense.tables_in_ram.nbytes + engine_ram(workers, True) - engine_ram(1, False)


def require_ram(model: Model, needed: int, ram: int) -> None:
    """Experts can stream from disk, but dense layers cannot."""
    if needed <= ram:
        return
    tables = model.dense.tables_in_ram.nbytes
    raise HybridMoEError(
        f"{model.family.name} does not fit: there are {shown(ram)} of RAM, and it needs "
        f"{shown(needed)} even with every expert on disk. Add memory, or raise the container's "
        "limit." + (f" {tables_advice(model)}" if tables else "")
    )


def tables_crowd_experts(model: Model, workers: int, ram: int) -> bool:
    """A token reads a few rows of the tables and gigabytes of experts, so experts come first."""
    if not model.can_leave_tables:
        return False
    experts = model.best_shape.nbytes * model.served_layers
    return model.dense.tables_in_ram.nbytes + experts + engine_ram(workers, True) > ram


def tables_advice(model: Model) -> str:
    cure = f", unless --engram-config '{json.dumps(TABLES_ON_DISK)}' leaves them on disk"
    size = shown(model.dense.tables_in_ram.nbytes)
    return f"Its n-gram tables take {size} of RAM{cure if model.can_leave_tables else ''}."
