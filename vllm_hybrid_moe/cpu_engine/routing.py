"""The sqrt-softplus top-k that vLLM's CPU router takes from compiled ops. Arguments are vLLM's."""

from torch import Tensor
from torch.nn.functional import softplus
from vllm.model_executor.layers.fused_moe.router import cpu_router


def _sqrt_softplus_top_k(
    router_logits: Tensor,
    top_k: int,
    renormalize: bool,
    e_score_correction_bias: Tensor | None,
    routed_scaling_factor: float,
    input_ids: Tensor | None,
    hash_indices_table: Tensor | None,
) -> tuple[Tensor, Tensor]:
    scores = softplus(router_logits.float()).sqrt()
    if hash_indices_table is None:
        assert e_score_correction_bias is not None
        experts = (scores + e_score_correction_bias).topk(top_k).indices
    else:
        experts = hash_indices_table[input_ids].long()
    gates = scores.gather(1, experts)
    if renormalize:
        gates = gates / gates.sum(-1, keepdim=True)
    return gates * routed_scaling_factor, experts.int()


def supply_routing() -> None:
    cpu_router._sqrtsoftplus_bias_topk = _sqrt_softplus_top_k
