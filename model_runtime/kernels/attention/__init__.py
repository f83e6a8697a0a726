"""Triton kernels of causal attention over the paged KV cache."""
