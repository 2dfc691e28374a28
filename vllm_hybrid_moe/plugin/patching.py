"""The one way that this package changes vLLM, and the checks that it fits the one installed."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from importlib.metadata import version
from itertools import zip_longest
from pkgutil import resolve_name
from typing import Any

from vllm_hybrid_moe.errors import HybridMoEError

BACKEND = "hybrid"
VLLM_SERIES = ("0.35", "0.36")

# What replaces each "module:function" or "module:Class.method". A replacement's parameters are
# those that vLLM's must have, after `original` if it wants vLLM's own to call.
Patches = dict[str, Callable[..., Any]]

_originals: dict[str, Any] = {}


def is_hybrid(config: Any) -> bool:
    """Of a VllmConfig or EngineArgs, in any vLLM."""
    if (flag := getattr(config, "moe_backend", "auto")) != "auto":
        return flag == BACKEND
    return getattr(getattr(config, "kernel_config", None), "moe_backend", None) == BACKEND


def unsupported_flag(flag: str) -> HybridMoEError:
    return HybridMoEError(f"--moe-backend {BACKEND} does not work with {flag}. Leave it out.")


def refuse_quantisation(method: str | None) -> None:
    """These would change only what the pack replaces."""
    if method in ("experts_int8", "int8_per_channel_weight_only", "nvfp4_per_token", "lut_b_moe"):
        raise unsupported_flag(f"--quantization {method}")


def check_vllm_version() -> None:
    if ".".join((installed := version("vllm")).split(".")[:2]) not in VLLM_SERIES:
        known = " and ".join(f"{series}.x" for series in VLLM_SERIES)
        raise HybridMoEError(
            f"--moe-backend {BACKEND} works with vLLM {known}, and this is {installed}. "
            f"Install vllm=={VLLM_SERIES[-1]}.*, or a release of vllm-hybrid-moe made for yours."
        )


def _moved(cause: str) -> HybridMoEError:
    return HybridMoEError(
        f"vllm-hybrid-moe does not fit this vLLM ({version('vllm')}): {cause}. Install "
        f"vllm=={VLLM_SERIES[-1]}.0 as published, or a release of vllm-hybrid-moe made for yours."
    )


@contextmanager
def importing_vllm() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "vllm":
            raise
        raise _moved(str(error)) from error


def _parameters(function: Any) -> list[str]:
    """With defaults and kinds: ours would override another default, or pass a keyword by place."""
    found = inspect.signature(function).parameters.values()
    return [
        "keyword " * (p.kind is p.KEYWORD_ONLY) + str(p.replace(annotation=p.empty)) for p in found
    ]


def _require(target: str, function: Any, expected: list[str]) -> None:
    if not callable(function):
        raise _moved(f"{target} is gone")
    found = _parameters(function)
    for ours, theirs in zip_longest(expected, found, fillvalue=""):
        if ours.startswith("*"):
            return
        if ours != theirs and theirs != "self":
            raise _moved(f"{target} takes ({', '.join(found)}), not ({', '.join(expected)})")


def _locate(target: str) -> tuple[Any, str]:
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    try:
        return resolve_name(f"{module}:{owner}"), name
    except (ImportError, AttributeError) as error:
        raise _moved(f"{target} is gone") from error


def apply(patches: Patches, *bound: Any) -> None:
    """Each once a process. The replacements get `bound` before their other arguments."""
    for target, replacement in patches.items():
        if target in _originals:
            continue
        owner, name = _locate(target)
        original = getattr(owner, name, None)
        ours = partial(replacement, *bound) if bound else replacement
        _require(target, original, [p for p in _parameters(ours) if p != "original"])
        patched = _wrap(original, ours) if "original" in _parameters(ours) else ours
        _originals[target] = stored = inspect.getattr_static(owner, name, original)
        setattr(owner, name, staticmethod(patched) if isinstance(stored, staticmethod) else patched)


def _wrap(original: Any, wrapper: Any) -> Any:
    return wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))


@contextmanager
def applied(patches: Patches, *bound: Any) -> Iterator[None]:
    try:
        apply(patches, *bound)
        yield
    finally:
        for target in _originals.keys() & patches.keys():
            owner, name = _locate(target)
            setattr(owner, name, _originals.pop(target))


def overriding(*added: str) -> Callable[[Any], Any]:
    """For a subclass of vLLM's: each method but those `added` must be vLLM's, with its parameters.

    Otherwise an override of a method that vLLM has renamed would silently never run.
    """

    def check(ours: Any) -> Any:
        theirs = next(base for base in ours.__mro__ if base.__module__.startswith("vllm."))
        for name in vars(ours):
            if name not in added and inspect.isroutine(method := getattr(ours, name)):
                target = f"{theirs.__module__}:{theirs.__name__}.{name}"
                _require(target, getattr(theirs, name, None), _parameters(method))
        return ours

    return check
