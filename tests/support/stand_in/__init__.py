"""A GPU for machines that have none.

It stands in for libcuda and torch.cuda, and numpy executes the PTX. Streams run late and out of
step, by a seed. It checks results, alignment, bounds of allocations, order between streams, and
that graphs keep their addresses. It cannot see a stray access within an allocation, a race within
a kernel, ptxas, vLLM's own graphs, or whether a real driver does as native/cuda.py assumes.

pytest -p support.stand_in.plugin --stand-in 89 -m gpu tests/device
"""
