"""The weight formats of a pack, one class each. Nothing else asks which format it has."""

from vllm_hybrid_moe.formats.base import FORMATS, QuantFormat, named_recipes
from vllm_hybrid_moe.formats.four_bit import FourBit
from vllm_hybrid_moe.formats.four_bit_rows import in_rows
from vllm_hybrid_moe.formats.int4 import Int4
from vllm_hybrid_moe.formats.mxfp4 import MXFP4
from vllm_hybrid_moe.formats.nested import NESTED
from vllm_hybrid_moe.formats.nvfp4 import NVFP4
from vllm_hybrid_moe.formats.paper import PAPER
from vllm_hybrid_moe.formats.trellis import TRELLIS

__all__ = [
    "FORMATS",
    "MXFP4",
    "NESTED",
    "NVFP4",
    "PAPER",
    "TRELLIS",
    "FourBit",
    "Int4",
    "QuantFormat",
    "in_rows",
    "named_recipes",
]
