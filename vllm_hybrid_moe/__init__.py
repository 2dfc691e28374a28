"""Serve Mixture-of-Experts models that do not fit the GPU."""

__version__ = "0.2.0"
