"""How vLLM comes to run our experts. docs/vllm.md has the whole of it."""

from contextlib import suppress

from vllm_hybrid_moe.plugin.patches import PATCHES
from vllm_hybrid_moe.plugin.patching import apply


def register() -> None:
    """vLLM's entry point, called in every process and for every backend, so it never raises."""
    for target, replacement in PATCHES["start"].items():
        # Whoever asks for `hybrid` meets the failure again, in the patches that did fit.
        with suppress(Exception):
            apply({target: replacement})
