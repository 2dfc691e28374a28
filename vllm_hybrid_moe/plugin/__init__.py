"""How vLLM comes to run our experts.

1. The front process checks the flags, describes the model and sees that it fits. Only then does it
   fetch and convert, so errors come early and no engine waits through a conversion.
2. Our worker goes on top of the platform's, or of the user's `--worker-cls`.
3. Its loader takes only the dense tensors, and binds each MoE layer to the pack.
4. Its runner flags each step's tokens. On a GPU, vLLM's profiling and warm-up are all padding.

patching.py notices a method that has moved. No check can see these change, so read them again for
each release, in the files of vLLM that are named:

- On CUDA the MoE layer is one opaque op, so torch.compile never traces us (moe_runner.py).
- Graphs hold that op, but `Worker.execute_model` runs for every step (gpu/model_runner.py).
- Each size runs eagerly before its capture, and the memory profile's graphs are thrown away
  (cudagraph_utils.py).
- Made-up tokens run only in `determine_available_memory`, `compile_or_warm_up_model` and
  `_dummy_run`. Every real step passes `prepare_inputs` (gpu_worker.py).
- `_maybe_activate_jit_monitor` runs once, after capture and before the KV cache is sized (same).
- A worker's `device_config` is the front's, pickled whole, and in no cache key (config/device.py).
- With `original_max_model_len` at -1 the context is only ever shortened (kv_cache_planning.py).
- Triton's MLA keeps a result for each request, head and 512 tokens of context (triton_mla.py).
- When `get_output` returns, the pass is done and its tokens are still here (async_utils.py).
- An exception in a rank with no output is only logged, but a dead worker stops the engine
  (multiproc_executor.py).
- Shared experts run on another stream, and only read the layer's input (shared_experts.py).
- A quantisation reaches the experts only by `_get_quant_method` (routed_experts.py).
- The drafter calls `on_prefill_begin` and `on_multi_step_decode_begin` outside its graphs, and of
  an MTP layer's first pass uses only `last_token_indices` (speculator.py).
- A draft loads after its target, and by its load format unless it has one (model_loader/utils.py).
"""

from contextlib import suppress

from vllm_hybrid_moe.plugin.patches import PATCHES
from vllm_hybrid_moe.plugin.patching import apply


def register() -> None:
    """vLLM's entry point, called in every process and for every backend, so it never raises."""
    for target, replacement in PATCHES["start"].items():
        # Whoever asks for `hybrid` meets the failure again, in the patches that did fit.
        with suppress(Exception):
            apply({target: replacement})
