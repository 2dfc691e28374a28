"""The platform that serves with no GPU, on vLLM's CUDA wheel, which has no CPU ops of its own."""

from importlib.metadata import entry_points

PLATFORM = "vllm_hybrid_moe.cpu_engine.platform.CpuEnginePlatform"


def detect() -> str | None:
    """vLLM's entry point: this platform, unless any other can run here."""
    from vllm.platforms import builtin_platform_plugins

    plugins = entry_points(group="vllm.platform_plugins")
    others = [plugin.load for plugin in plugins if plugin.module != __name__]
    others += [lambda probe=probe: probe for probe in builtin_platform_plugins.values()]
    for load in others:
        try:
            if load()():
                return None
        except Exception:  # vLLM runs the same probe, and reports its failure.
            continue
    return PLATFORM
