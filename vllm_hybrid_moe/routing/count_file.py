"""The file named by `routing_file`: how often each couple of experts was chosen, by layer.

It holds sums over all requests, and no token, order or time.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.pack.reader import Pack

KIND = "hybrid-moe routing counts 1"
LOCK_SECONDS = 10
# More than any server routes, and little enough that no sum overflows.
LARGEST_COUNT = 2**44


def read_counts(path: Path, pack: Pack) -> dict[int, np.ndarray]:
    """int64 [stronger, weaker] for each layer that the file has."""
    sizes = {str(index): layer.shape.experts for index, layer in pack.layers.items()}
    try:
        if not path.is_file():
            raise ValueError("there is no such file")
        with safe_open(path, "numpy") as file:
            facts, counts = file.metadata() or {}, {}
            if facts.get("kind") != KIND:
                raise ValueError("this release's server did not write it")
            if facts.get("pack") != pack.fingerprint:
                raise ValueError(f"they are for another pack than {pack.path}")
            for name in file.offset_keys():
                part = file.get_slice(name)
                if (part.get_dtype(), part.get_shape()) != ("I64", [sizes.get(name)] * 2):
                    raise ValueError(f"the tensor {name[:40]!r} does not fit the pack")
                values = counts[int(name)] = file.get_tensor(name)
                if values.min() < 0 or values.max() > LARGEST_COUNT:
                    raise ValueError(f"layer {name} has an impossible count")
            return counts
    except (OSError, ValueError, SafetensorError) as error:
        cause = "it is damaged, or not such a file" if isinstance(error, SafetensorError) else error
        raise HybridMoEError(
            f"Cannot read routing counts from {path}: {cause}. Name another file: a server makes "
            "a new one with the setting `routing_file`."
        ) from None


def write_counts(path: Path, pack: Pack, counts: Mapping[int, np.ndarray]) -> None:
    tensors = {str(layer): values for layer, values in counts.items()}
    unfinished = path.with_name(path.name + ".part")
    unfinished.write_bytes(save(tensors, {"kind": KIND, "pack": pack.fingerprint}))
    unfinished.replace(path)


def add_counts(path: Path, pack: Pack, counts: Mapping[int, np.ndarray]) -> None:
    """Pipeline stages, replicas and later runs all add to one file. Any other file is kept."""
    try:
        with FileLock(f"{path}.lock", timeout=LOCK_SECONDS):
            old = read_counts(path, pack) if path.exists() and path.stat().st_size else {}
            new = {layer: values + old.get(layer, 0) for layer, values in counts.items()}
            write_counts(path, pack, old | new)
    except OSError as error:
        raise HybridMoEError(
            f"Cannot save routing counts in {path}: {error.strerror or error}. Point "
            "`routing_file` at a folder with room that you may write to."
        ) from None
