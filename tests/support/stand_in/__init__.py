"""A GPU for machines that have none. docs/gpu.md says what it checks.

pytest -p support.stand_in.plugin --stand-in 89 -m gpu tests/device
"""
