"""ggml's own quantisers, from a llama.cpp that the user has. Only the paper's recipe needs them."""

import ctypes
import os
from ctypes import c_int, c_int64, c_size_t, c_void_p
from ctypes.util import find_library
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.paths import expanded

_NAME = "ggml-base"
_CURE = (
    "Install llama-cpp-python, or set HYBRID_MOE_GGML to the build folder of a llama.cpp. "
    "Serving a finished pack needs neither."
)


def _find() -> str | None:
    if given := os.environ.get("HYBRID_MOE_GGML"):
        place = expanded(given)
    elif (package := find_spec("llama_cpp")) and package.origin:
        place = Path(package.origin).parent
    else:
        return find_library(_NAME)
    found = place if place.is_file() else min(place.rglob(f"lib{_NAME}.so*"), default=None)
    return str(found) if found else None


@cache
def ggml() -> ctypes.CDLL:
    if not (path := _find()):
        raise HybridMoEError(
            f'Recipe "paper" is made with lib{_NAME}.so, which was not found. {_CURE}'
        )
    try:
        library = ctypes.CDLL(path)
        library.ggml_row_size.restype = library.ggml_quantize_chunk.restype = c_size_t
    except (OSError, AttributeError) as error:
        raise HybridMoEError(f"Cannot load ggml's quantisers ({error}). {_CURE}") from None
    library.ggml_row_size.argtypes = c_int, c_int64
    library.ggml_quantize_chunk.argtypes = c_int, c_void_p, c_void_p, *[c_int64] * 3, c_void_p
    return library


def quantise_rows(kind: int, rows: Tensor, importance: Tensor) -> Tensor:
    """The flat bytes of `rows` as the ggml type `kind`. `importance` is one for each column."""
    rows, importance = rows.float().contiguous(), importance.float().contiguous()
    data = torch.empty(len(rows) * ggml().ggml_row_size(kind, rows.shape[1]), dtype=torch.uint8)
    addresses = rows.data_ptr(), data.data_ptr()
    ggml().ggml_quantize_chunk(kind, *addresses, 0, *rows.shape, importance.data_ptr())
    return data
