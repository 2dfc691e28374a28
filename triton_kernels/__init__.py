"""Triton kernels over the planes of a pack. They need sm_80 and Triton 3.6.

No call allocates or waits for the CPU, and grids depend only on the tokens and the layer's shape.
Sums have a fixed order, so within the decode or the grouped form a token's result does not depend
on its batch. The GPU's exp differs from the CPU's in the last bits, which may tip a near tie.

Answers rest on these, which were read in PTX ISA 9.0 or Triton 3.8 and not seen on a GPU:

- `dp2a` and `prmt` do as byte_instructions.py says. The interpreter replaces only these two.
- A tf32x3 dot, which rotates across groups, is about as precise as float32.
- A `.cv` load of host memory fetches it again, so `combine` sees the pool's latest y.
- A CPU tensor in registered memory may be a kernel argument (backends/nvidia/driver.c).
- A block may have 163 KB of shared memory on sm_80, 99 on sm_86, 89 and 120, and 227 on sm_90 and
  100. A grid's second dimension may reach 65,535.
- Float16 subnormals are not flushed. For tensor cores only `test_extreme_scales` can tell.
- vLLM's top-k gives a tie to the lower index. With groups only `test_top_k_is_vllms` can tell.
- A function may be a constant argument (PRODUCT), though Triton 3.6 then raises under a JIT hook.
- A new variant is compiled only if a pointer's 16-byte alignment changes, or an integer becomes 1
  or a multiple of 16. Token counts are exempt here, so one warm-up of each form compiles all.

Only speed rests on these, which tests/gpu_kernels/test_compiled.py mostly checks in the SASS:

- A dot's operand is unpacked in registers only if it derives from loads and constants alone.
- After `tl.join` a thread holds 4 neighbouring columns of an operand, or 2 on sm_90 (`run`).
- Two chained dots make Triton deal warps by rows (`dots`).
- A table that is multiplied by the count of %lanemask_eq, which is 1, stays in a register.
"""
