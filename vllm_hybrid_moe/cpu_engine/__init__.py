"""The platform that serves with no GPU, on vLLM's CUDA wheel, which has no CPU ops of its own."""

import logging
from contextlib import suppress
from importlib import import_module
from importlib.metadata import entry_points

PLATFORM = f"{__name__}.platform.CpuEnginePlatform"


def _is_needed() -> bool:
    from vllm.platforms import builtin_platform_plugins

    plugins = entry_points(group="vllm.platform_plugins")
    others = [plugin.load for plugin in plugins if plugin.module != __name__]
    others += [lambda probe=probe: probe for probe in builtin_platform_plugins.values()]
    for load in others:
        with suppress(Exception):  # vLLM runs the same probe, and reports its failure.
            if load()():
                return False
    return True


def detect() -> str | None:
    """vLLM's entry point: this platform, unless any other can run here. It never raises."""
    try:
        if _is_needed():
            import_module(f"{__name__}.platform")
            return PLATFORM
    except Exception as error:
        logging.getLogger(f"vllm.{__name__}").warning(
            "Serving with no GPU is off (%s). It needs a vLLM that vllm-hybrid-moe supports.", error
        )
    return None
