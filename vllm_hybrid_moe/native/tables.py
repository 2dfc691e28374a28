"""A layer as the native code is told of it: cpu_ext/formats.h."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import SWIGLU, ActivationSpec
from vllm_hybrid_moe.native.library import cpu_ext

if TYPE_CHECKING:
    from vllm_hybrid_moe.layout import Code

EXPERT_PLANES = np.dtype(cpu_ext.EXPERT_PLANES)


class LayerTable(NamedTuple):
    """A layer as plain numbers, which can be sent to another process."""

    experts: np.ndarray  # EXPERT_PLANES, with addresses counted from some origin
    input_scale: np.ndarray  # float32, padded to whole groups
    blocks: int
    # int64 [plane, expert], for whoever moves blocks about. The pass does not read it.
    block_bytes: np.ndarray = np.empty((3, 0), np.int64)
    activation_spec: ActivationSpec = SWIGLU
    code: "Code | None" = None
    biases: np.ndarray | None = None  # as in PackedLayer, and so is the next
    codebook: np.ndarray | None = None


def native_layer(table: LayerTable, origin: int = 0, places: np.ndarray | None = None) -> Any:
    """It keeps alive the arrays that it points to."""
    if table.code is None or table.code.kind not in list(cpu_ext.CodeKind):
        raise HybridMoEError(
            f"The CPU's kernels do not know the weight format {table.code}. Upgrade "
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
        code=cpu_ext.Code(table.code),
    )
