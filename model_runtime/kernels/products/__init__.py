"""Triton kernels that multiply by weights, for linear layers and for experts."""
