"""vLLM takes its worker's class by name. Here "a/b/Worker" names ours on top of a.b.Worker, so
that the platform's worker, or the user's, still runs."""

from pkgutil import resolve_name

from vllm_hybrid_moe.plugin.patching import importing_vllm


def on_top_of(worker_cls: str) -> str:
    if worker_cls.startswith(f"{__name__}."):
        return worker_cls
    return f"{__name__}.{worker_cls.replace('.', '/')}"


def __getattr__(name: str) -> type:
    if "/" not in name:
        raise AttributeError(name)
    with importing_vllm():
        from vllm_hybrid_moe.plugin.worker import worker_class

        module, _, base = name.replace("/", ".").rpartition(".")
        return worker_class(resolve_name(f"{module}:{base}"))
