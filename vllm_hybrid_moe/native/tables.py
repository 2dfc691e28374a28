"""A layer as the native code is told of it: cpu_ext/formats.h."""

from typing import Any, NamedTuple

import numpy as np

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import ActivationSpec, CpuDescriptor
from vllm_hybrid_moe.native.library import cpu_ext

EXPERT_PLANES = np.dtype(cpu_ext.EXPERT_PLANES)


class LayerTable(NamedTuple):
    """A layer as plain numbers, which can be sent to another process."""

    experts: np.ndarray  # EXPERT_PLANES, with addresses counted from some origin
    input_scale: np.ndarray  # float32, padded to whole groups
    blocks: int
    activation_spec: ActivationSpec
    format: CpuDescriptor
    biases: np.ndarray | None  # as in PackedLayer, and so is the next
    codebook: np.ndarray | None
    # int64 [plane, expert], for whoever moves blocks about. The pass does not read it.
    block_bytes: np.ndarray = np.empty((3, 0), np.int64)
    # As in RowTables, and padded.
    output_scale: np.ndarray | None = None
    base_gain: float = 1
    energy: float = 0


def native_layer(table: LayerTable, origin: int = 0, places: np.ndarray | None = None) -> Any:
    """It keeps alive the arrays that it points to."""
    if table.format.kind not in list(cpu_ext.FormatKind):
        raise HybridMoEError(
            f"The CPU's kernels do not know the weight format {table.format}. Upgrade "
            "vllm-hybrid-moe, or convert the model again."
        )
    experts = table.experts.copy()
    experts["planes"] += origin
    return cpu_ext.Layer(
        table,
        experts=experts,
        expert_count=len(experts),
        places=places,
        activation_spec=cpu_ext.ActivationSpec(table.activation_spec),
        format=cpu_ext.Format(table.format),
    )
