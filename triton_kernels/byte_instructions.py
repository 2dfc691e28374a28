"""The only assembly. The interpreter runs none, and reads its arrays as each instruction would."""

import numpy as np
import triton
import triton.language as tl

from vllm_hybrid_moe.triton_kernels.launch import INTERPRETED

if INTERPRETED:

    def add_dot4(total, codes, values):
        code_bytes = codes.handle.data[..., None].view("uint8").astype("int32")
        result = total.handle.clone()
        result.data += (code_bytes * values.handle.data[..., None].view("int16")).sum(-1)
        return tl.tensor(result, total.type)

    def add_dot2(total, codes, values, half):
        code_bytes = codes.handle.data[..., None].view("uint8").astype("int32")
        products = code_bytes[..., 2 * half : 2 * half + 2] * values.handle.data[..., None].view(
            "int16"
        )
        result = total.handle.clone()
        result.data += products.sum(-1)
        return tl.tensor(result, total.type)

    def permute_bytes(table, selectors):
        table = np.array([int(table)], "int64").view("int8")
        table = np.concatenate([table, table >> 7])
        nibbles = selectors.handle.data[..., None] >> np.arange(0, 16, 4) & 15
        result = selectors.handle.clone()
        result.data = np.ascontiguousarray(table[nibbles]).view("int32")[..., 0]
        return tl.tensor(result, selectors.type)

else:

    @triton.jit
    def add_dot4(total, codes, values):
        """total + the four unsigned bytes of `codes` times the four int16 of `values`."""
        return tl.inline_asm_elementwise(
            """{
            .reg .b32 low, high, half;
            mov.b64 {low, high}, $3;
            dp2a.lo.s32.u32 half, low, $2, $1;
            dp2a.hi.s32.u32 $0, high, $2, half;
            }""",
            "=r,r,r,l",
            [total, codes, values],
            dtype=tl.int32,
            is_pure=True,
            pack=1,
        )

    @triton.jit
    def add_dot2(total, codes, values, HALF: tl.constexpr):
        """total + one half of the unsigned bytes of `codes` times the two int16 of `values`."""
        return tl.inline_asm_elementwise(
            "dp2a.hi.s32.u32 $0, $3, $2, $1;" if HALF else "dp2a.lo.s32.u32 $0, $3, $2, $1;",
            "=r,r,r,r",
            [total, codes, values],
            dtype=tl.int32,
            is_pure=True,
            pack=1,
        )

    @triton.jit
    def permute_bytes(TABLE: tl.constexpr, selectors):
        """Of TABLE's eight bytes, those that the selectors' lowest four nibbles name.

        Nibble 8 + n gives eight copies of the top bit of byte n.
        """
        low = tl.full(selectors.shape, TABLE & 0xFFFFFFFF, tl.int32)
        high = tl.full(selectors.shape, TABLE >> 32, tl.int32)
        # `low` is multiplied by a 1 that ptxas cannot foresee, so that it stays in a register. A
        # constant would be set anew for every prmt.
        return tl.inline_asm_elementwise(
            """{
            .reg .b32 held;
            mov.u32 held, %lanemask_eq;
            popc.b32 held, held;
            mul.lo.s32 held, held, $1;
            prmt.b32 $0, held, $2, $3;
            }""",
            "=r,r,r,r",
            [low, high, selectors],
            dtype=tl.int32,
            is_pure=True,
            pack=1,
        )
